"""The manifest that runs and bundles share, and the files of a bundle."""

import io
import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import RacError
from rac_runtime.images import Pixels, Preprocessing
from rac_runtime.plan import IMAGES, Part, Plan, Result, TensorSpec
from rac_runtime.storage import MAX_JSON_BYTES, Kind, StoredFolder

MANIFEST = "manifest.json"
REFERENCE = "reference.npz"
REFERENCE_SCORES = "reference-scores.npz"
REFERENCE_EXITS = "reference-exits.npz"
EVIDENCE = "evidence.npz"
ON_CPU = "cpu.onnx"
"""The suffix of a part's form for CPU engines, where it has one."""
KERNEL_SOURCE = "cu"
"""The suffix of a gate's form for GPUs."""
MAX_BATCH = 4096
MAX_CLASSES = 10_000
DEFAULT_BATCH = 64
# How ONNX spells the key of a tensor that lies in another file, which an engine would open.
_EXTERNAL_DATA = b"\n\x08location\x12"
_RELEVANCE = "relevance_"
Precision = Literal["fp32", "fp16", "int8"]


class Gpu(msgspec.Struct, frozen=True):
    name: str
    compute_capability: str
    multiprocessors: int | None = None
    """All Orin boards have one name and capability. Engines from before format 5 did not record this."""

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


class Manifest(msgspec.Struct, frozen=True):
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=2, max_length=MAX_CLASSES)]
    preprocessing: Preprocessing
    plan: Plan
    whole: Plan
    """The unsplit model as a plan of one part, to measure against."""
    calibration: dict[str, Any]
    """What the policy chose and measured. Nothing runs on it."""
    precision: Precision = "fp32"
    engine: str = "onnx"
    """The default engine, on the kind of device that it runs on."""
    tensorrt: TensorRtBuild | None = None
    original: Plan | None = None
    """The unsplit model in FP32, where `whole` is not: accuracy is judged against it."""

    def __post_init__(self) -> None:
        images = TensorSpec(self.preprocessing.shape, "uint8")
        if any(plan.tensors[IMAGES] != images for plan in self.plans):
            raise ValueError("the plan's input is not the preprocessed image")
        if self.plan.tensors.get("logits", scores := TensorSpec((len(self.classes),))) != scores:
            raise ValueError("the model does not give scores for each class")
        if len({part.name for part in self.parts}) != len(self.parts):
            raise ValueError("two parts have the same name")

    @property
    def plans(self) -> list[Plan]:
        return [self.plan, self.whole, *([self.original] if self.original else [])]

    @property
    def parts(self) -> list[Part]:
        return [part for plan in self.plans for part in plan.parts]


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise RacError(f"there are {count:,} classes, and the limit is {MAX_CLASSES:,}")


def part_file(part: Part, suffix: str) -> str:
    return f"parts/{part.name}.{suffix}"


def as_evidence(relevance: Mapping[int, Any]) -> dict[str, NDArray[Any]]:
    return {f"{_RELEVANCE}{layer}": np.asarray(matrix) for layer, matrix in relevance.items()}


def relevance_in(evidence: Mapping[str, NDArray[Any]], manifest: Manifest) -> dict[int, NDArray[Any]]:
    """The matrices of the layers that the plan reads or, if it reads none, of the deepest that was tried."""
    found = {int(key[len(_RELEVANCE) :]): evidence[key] for key in evidence if key.startswith(_RELEVANCE)}
    layers = [layer for layer in manifest.calibration.get("layers", []) if layer in found]
    return {layer: found[layer] for layer in layers or sorted(found)[-1:]}


def pack_arrays(**arrays: Any) -> bytes:
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


class DescribedFolder(StoredFolder):
    """A run or bundle with its manifest read."""

    def __init__(self, path: str | os.PathLike[str], kind: Kind) -> None:
        super().__init__(path, kind)
        content = self.read(MANIFEST, MAX_JSON_BYTES)
        try:
            self.manifest = msgspec.json.decode(content, type=Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, RacError) as error:
            raise self.damaged(f"{MANIFEST}: {error}") from error

    def arrays(self, name: str) -> dict[str, NDArray[Any]]:
        return dict(np.load(io.BytesIO(self.read(name))))


class Bundle(DescribedFolder):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, "bundle")

    def read(self, name: str, limit: float = math.inf) -> bytes:
        content = super().read(name, limit)
        if name.endswith(".onnx") and _EXTERNAL_DATA in content:
            raise self.damaged(f"{name} points outside the folder, for its weights")
        return content

    def read_for_cpu(self, part: Part) -> bytes:
        return self.read(part_file(part, ON_CPU if part_file(part, ON_CPU) in self.checksums else "onnx"))

    def reference(self) -> tuple[Pixels, Result]:
        """A few images, and the decisions on them. They are made up, but were photos before format 5."""
        arrays = self.arrays(REFERENCE)
        return arrays.pop(IMAGES), Result(**arrays)
