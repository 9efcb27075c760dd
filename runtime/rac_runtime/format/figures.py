"""Measured figures, as a manifest records them. `rac_runtime.quality` works them out."""

from msgspec import Struct


class Quality(Struct, frozen=True):
    """Percentages, but for `ops`. FNR or TNR is None where the trunk has no right or no wrong answer."""

    accuracy: float
    correct: float
    no_decision: float
    wrong: float
    fnr: float | None
    tnr: float | None
    early: float
    ops: float


class ClassCounts(Struct, frozen=True, array_like=True):
    label: int
    images: int
    right: int
    trunk_right: int


class Comparison(Struct, frozen=True):
    images: int
    ours: Quality
    max_softmax: Quality
    whole: Quality
    exit_shares: list[float]
    added_parameters: int
    classes: list[ClassCounts] = []
