"""What calibration chose and measured, by policy. Reports and rechecks read it. No plan runs on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta, Struct

from rac_runtime.costs import CostProfile
from rac_runtime.format.figures import Comparison, Quality
from rac_runtime.format.plan import OperatingPoint


@dataclass(frozen=True)
class Limits:
    """Shares are in percent of all images, but for `max_error`, which is in percent of the answers."""

    max_accuracy_drop: float = 0.5
    abstain: float | None = None
    """The no-decision budget: by default the trunk's error rate, and at most 10."""
    max_error: float | None = None
    protect: Sequence[str] = ()
    """Names of classes whose recall must not fall at all."""
    max_latency: float | None = None
    """For the slowest image, as a multiple of the whole model's time, by the cost profile."""


class Rung(Struct, frozen=True, array_like=True):
    """A setting of the thresholds that decide where an image ends, and with which label."""

    delta: float
    overrule: float
    by_agreement: bool = False
    """Where there are unlabelled images, bound its loss by how often it disagrees with the model."""

    def thresholds(self, abstain: float = 0.0) -> dict[str, float]:
        return {"delta": self.delta, "overrule": self.overrule, "abstain": abstain}


class Ladder(Struct, frozen=True):
    """All that a proof needs to have been chosen before it looks at the images that certify."""

    rungs: tuple[Rung, ...]
    """In the order of their tests, from the most careful."""
    careful_delta: float
    bold: tuple[Rung, ...]
    """What the uncertified point may take, from the fastest."""
    exit_costs: Annotated[tuple[float, ...], Meta(min_length=1)]
    """The time spent by the end of each stage, as a share of the whole model's."""
    alone_cost: float = 1.0
    """Likewise where nothing leaves early. It is more in a plan with no shortcut, which runs every part."""


class Recheck(Struct, frozen=True):
    """The figures behind a bundle's thresholds, where those were fitted again on its own engine."""

    on: str
    images: int
    trunk_accuracy: float
    points: dict[str, Quality]
    exit_shares: dict[str, list[float]] = {}


class _Record(Struct, frozen=True, kw_only=True, tag_field="policy"):
    training_images: int
    validation: Comparison
    """At the default thresholds."""
    layers: tuple[int, ...] = ()
    """The trunk's layers that banks read."""
    parts: dict[str, str] = {}
    """Descriptions, by part."""
    points: dict[str, Quality] = {}
    exit_shares: dict[str, list[float]] = {}
    """By operating point."""
    shortfalls: tuple[str, ...] = ()
    """What the images could not support."""
    as_calibrated: dict[str, OperatingPoint] = {}
    """The points before any recheck, so that each starts afresh."""
    recheck: Recheck | None = None

    def __post_init__(self) -> None:
        if any(own.exit_shares.keys() - own.points.keys() for own in (self, self.recheck or self)):
            raise ValueError("a point has exit shares but no figures")

    @property
    def policy(self) -> str:
        return str(self.__struct_config__.tag)


class AutoRecord(_Record, frozen=True, kw_only=True, tag="auto"):
    guarantees: Limits
    no_decision_budget: float
    allowed_parts: tuple[str, ...]
    certifying_images: int
    unlabelled_images: int
    cost_profile: CostProfile
    expected_worst_latency: float
    expected_speed_up: dict[str, float]
    ladder: Ladder


class RacRecord(_Record, frozen=True, kw_only=True, tag="rac"):
    k: int
    delta: float


class CompoundRecord(_Record, frozen=True, kw_only=True, tag="compound"):
    theta: float
    unguarded: bool
    anchors: tuple[int, ...]
    pairs: tuple[Annotated[tuple[int, ...], Meta(min_length=1)], ...]
    """For each anchor that was kept: its label, then those of its supporting classes."""


Record = AutoRecord | RacRecord | CompoundRecord
