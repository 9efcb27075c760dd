"""What a report is made from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rac_runtime.format.figures import Comparison, Quality
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.verdicts import Result
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels
from rac_runtime.report.ranking import Floats


class TradeOff(NamedTuple):
    name: str
    speed_up: float
    quality: Quality
    certified: bool | None = None


class Latencies(NamedTuple):
    ours: Floats
    whole: Floats
    unit: str


@dataclass(frozen=True)
class Findings:
    manifest: Manifest
    setting: str
    """Which images these are, and where the times come from."""
    timed: bool
    """False where times are forecast."""
    thresholds: Mapping[str, float]
    ours: Result
    whole: Result
    labels: Labels
    comparison: Comparison
    shown: TradeOff
    """The setting that the results are for."""
    others: Sequence[TradeOff]
    curve: Sequence[tuple[float, float]]
    """Speed-up and accuracy as delta moves."""
    latencies: Latencies
    evidence: Mapping[str, NDArray[Any]]
    picture: Callable[[int], tuple[Pixels, str]]
    """An image and its file's name, if it has one."""
    first_picture: int = 0
    """Earlier images are not at hand."""
    notes: Sequence[str] = ()
    """Tables that the command prints too."""
