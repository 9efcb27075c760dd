"""A plan: the parts of a classifier, the tensors between them, and the order they run in."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from rac_runtime.costs import Work

Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_]{1,100}\Z")]
Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]

IMAGES = "images"
DEFAULT_POINT = "balanced"


class TensorSpec(Struct, frozen=True):
    """One image's share of a tensor: the batch dimension comes first and is left out."""

    shape: tuple[Positive, ...]
    dtype: Literal["uint8", "int8", "float16", "float32"] = "float32"


class Threshold(Struct, frozen=True):
    """A gate input of shape [1] that may change at run time."""

    value: float
    low: float
    high: float


class Part(Struct, frozen=True, omit_defaults=True):
    name: Name
    inputs: tuple[Name, ...]
    outputs: tuple[Name, ...]
    macs: Count
    weights: Count = 0
    """How many constants it reads. At batch 1, fetching them can cost more than the arithmetic."""
    enabled_by: Name | None = None
    """A tensor with one value per image. The part runs where it is above 0, and leaves other rows unset."""
    share: Annotated[float, Meta(ge=0, le=1)] = 1.0
    """The share of validation images that enabled it."""

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.inputs, self.enabled_by) if self.enabled_by else self.inputs


class Stage(Struct, frozen=True):
    """Parts in dependency order. The last holds the gate, and its only output is the verdict."""

    parts: Annotated[tuple[Part, ...], Meta(min_length=1)]

    @property
    def verdict(self) -> str:
        return self.parts[-1].outputs[0]

    @property
    def work(self) -> Work:
        """The mean for an image that reaches this stage."""
        return Work(*np.sum([np.multiply(p.share, (1, p.macs, p.weights)) for p in self.parts], 0).tolist())


class OperatingPoint(Struct, frozen=True):
    """A named, calibrated setting of the thresholds."""

    thresholds: dict[Name, float]
    certified: bool
    """Whether the validation images prove that it meets the targets."""


class Shortcut(Struct, frozen=True):
    """At these thresholds no image leaves early and the last gate reads only these parts: no other runs."""

    thresholds: dict[Name, float]
    parts: tuple[Name, ...]


class Plan(Struct, frozen=True):
    tensors: dict[Name, TensorSpec]
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1)]
    thresholds: dict[Name, Threshold] = {}
    points: dict[Name, OperatingPoint] = {}
    """From the fastest to the most careful."""
    shortcut: Shortcut | None = None
    unset: tuple[Name, ...] = ()
    """Tensors that no part makes, and whose values do not matter."""

    def __post_init__(self) -> None:
        known = {IMAGES, *self.thresholds, *self.unset}
        for part in self.parts:
            if missing := set(part.needs) - known:
                raise ValueError(f"nothing before part {part.name} makes {', '.join(sorted(missing))}")
            if not part.outputs or known & set(part.outputs):
                raise ValueError(f"part {part.name} needs outputs of its own")
            known.update(part.outputs)
        if known - self.thresholds.keys() != self.tensors.keys():
            raise ValueError("the tensors listed are not those that the parts use")
        if any(self.tensors[stage.verdict] != TensorSpec((3,)) for stage in self.stages):
            raise ValueError("a stage does not end in a gate")
        if any(
            part.enabled_by and self.tensors.get(part.enabled_by) != TensorSpec((1,)) for part in self.parts
        ):
            raise ValueError("a part is not enabled by one value per image")
        if any(point.thresholds.keys() != self.thresholds.keys() for point in self.points.values()):
            raise ValueError("an operating point does not set every threshold")
        if self.shortcut and self.parts[-1].name not in self.shortcut.parts:
            raise ValueError("the shortcut does not end in the last gate")

    @property
    def parts(self) -> list[Part]:
        return [part for stage in self.stages for part in stage.parts]

    @property
    def defaults(self) -> dict[str, float]:
        return {name: threshold.value for name, threshold in self.thresholds.items()}

    def point_at(self, thresholds: Mapping[str, float], preferred: str | None = None) -> str:
        """The name of the operating point with these thresholds, or none. Several points may be the same."""
        names = (name for name in (preferred or DEFAULT_POINT, *self.points) if name in self.points)
        return next((name for name in names if self.points[name].thresholds == thresholds), "")

    def reads_maps(self, part: Part) -> bool:
        """True of nets, which take images or a layer's maps, and not of gates."""
        return any(len(self.layout(name, 1)[0]) > 2 for name in part.inputs)

    def as_one_part(self, stage: int) -> Part:
        parts, verdict = self.stages[stage].parts, self.stages[stage].verdict
        made = [name for part in parts for name in part.outputs]
        return Part(
            f"{parts[-1].name}_stage",
            tuple(dict.fromkeys(name for part in parts for name in part.inputs if name not in made)),
            tuple(name for name in made if name in (verdict, *self.carried(stage))),
            sum(part.macs for part in parts),
            sum(part.weights for part in parts),
        )

    def layout(self, name: str, batch: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and type of a tensor or threshold at this batch size."""
        if name in self.thresholds:
            return (1,), np.dtype(np.float32)
        return (batch, *self.tensors[name].shape), np.dtype(self.tensors[name].dtype)

    def size(self, name: str, batch: int) -> int:
        """In bytes."""
        shape, dtype = self.layout(name, batch)
        return math.prod(shape) * dtype.itemsize

    def carried(self, stage: int) -> list[str]:
        """The tensors that images going on from this stage take with them."""
        made = {IMAGES} | {n for s in self.stages[: stage + 1] for part in s.parts for n in part.outputs}
        needed = {n for s in self.stages[stage + 1 :] for part in s.parts for n in part.needs}
        return sorted(made & needed)

    def takes_shortcut(self, thresholds: Mapping[str, float]) -> bool:
        return self.shortcut is not None and self.shortcut.thresholds.items() <= thresholds.items()

    def shortened(self) -> "Plan":
        """The shortcut as a plan of one stage."""
        parts = tuple(part for part in self.parts if self.shortcut and part.name in self.shortcut.parts)
        made = {IMAGES, *(name for part in parts for name in part.outputs)}
        unset = {name for part in parts for name in part.needs} - made - self.thresholds.keys()
        tensors = {name: spec for name, spec in self.tensors.items() if name in made | unset}
        return Plan(tensors, (Stage(parts),), self.thresholds, unset=tuple(sorted(unset)))

    def exit_ops(self, whole: "Plan", thresholds: Mapping[str, float] = {}) -> list[float]:
        """What an image has cost by the end of each stage, as a share of the whole model's MACs."""
        spent = list(accumulate(stage.work.macs for stage in self.stages))
        if self.takes_shortcut(thresholds):
            spent[-1] = self.shortened().stages[0].work.macs
        return [macs / whole.stages[0].work.macs for macs in spent]
