"""The description that runs and bundles share."""

from typing import Annotated, Literal

import msgspec

from rac_runtime.errors import RacError
from rac_runtime.format.plan import IMAGES, OperatingPoint, Part, Plan, TensorSpec
from rac_runtime.format.record import Record
from rac_runtime.pixels.images import Preprocessing

MAX_CLASSES = 10_000
Precision = Literal["fp32", "fp16", "int8"]


class Gpu(msgspec.Struct, frozen=True):
    name: str
    compute_capability: str
    multiprocessors: int | None = None
    """All Orin boards have one name and capability. None where the build did not record it."""

    def __str__(self) -> str:
        size = f", {self.multiprocessors} multiprocessors" if self.multiprocessors else ""
        return f"{self.name} (compute capability {self.compute_capability}{size})"

    def describes(self, gpu: "Gpu") -> bool:
        return self in (gpu, Gpu(gpu.name, gpu.compute_capability))


class TensorRtBuild(msgspec.Struct, frozen=True):
    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    max_batch: Annotated[int, msgspec.Meta(ge=1)]
    system: str | None = None
    gpu: Gpu | None = None
    """None for TensorRT-RTX, whose engines suit many GPUs."""


class Certificate(msgspec.Struct, frozen=True):
    """Where the points that are marked as certified are so. All engines agree in FP32, so it names none."""

    precision: Precision
    engine: str | None = None
    on_gpu: bool = False

    def __str__(self) -> str:
        place = f"the {self.engine} engine on {'a GPU' if self.on_gpu else 'the CPU'}"
        return f"{place if self.engine else 'every engine'}, in {self.precision}"


class Manifest(msgspec.Struct, frozen=True):
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=2, max_length=MAX_CLASSES)]
    preprocessing: Preprocessing
    plan: Plan
    whole: Plan
    """The unsplit model as a plan of one part, to measure against."""
    calibration: Record
    precision: Precision = "fp32"
    engine: str = "onnx"
    """The default engine, on the kind of device that it runs on."""
    tensorrt: TensorRtBuild | None = None
    original: Plan | None = None
    """The unsplit model in FP32, where `whole` is not: accuracy is judged against it."""
    certificate: Certificate | None = Certificate("fp32")

    def __post_init__(self) -> None:
        images = TensorSpec(self.preprocessing.shape, "uint8")
        if any(plan.tensors[IMAGES] != images for plan in self.plans):
            raise ValueError("the plan's input is not the preprocessed image")
        if self.plan.tensors.get("logits", scores := TensorSpec((len(self.classes),))) != scores:
            raise ValueError("the model does not give scores for each class")
        if len({part.name for part in self.parts}) != len(self.parts):
            raise ValueError("two parts have the same name")

    def certificate_holds(self, engine: str, on_gpu: bool) -> bool:
        return self.certificate in (Certificate(self.precision), Certificate(self.precision, engine, on_gpu))

    def points_on(self, engine: str, on_gpu: bool) -> dict[str, OperatingPoint]:
        """The operating points, none of them certified where the certificate does not hold."""
        holds = self.certificate_holds(engine, on_gpu)
        return {
            name: OperatingPoint(p.thresholds, p.certified and holds) for name, p in self.plan.points.items()
        }

    @property
    def plans(self) -> list[Plan]:
        return [self.plan, self.whole, *([self.original] if self.original else [])]

    @property
    def parts(self) -> list[Part]:
        return [part for plan in self.plans for part in plan.parts]


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise RacError(f"there are {count:,} classes, and the limit is {MAX_CLASSES:,}")
