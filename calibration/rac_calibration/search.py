"""Choosing validation layers, k and delta on validation images (RAC, section 4.1)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from scipy import stats

from rac_calibration.graph.trunk import Layer, Trunk
from rac_runtime import RacError
from rac_runtime.format.figures import Quality

PAPER_DELTAS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
# Earlier maps are not class-specific, and later ones save nothing and repeat the trunk's mistakes.
_COST_RANGE = (1 / 3, 0.95)
_MAX_CANDIDATES = 16
_MAX_PAIR_GAP = 3
_SMALLEST_K = 4
_RISK = 0.05
_AS_CHEAP = 1.02  # too small a saving to give up right answers for
_CACHED_BOUNDS = 1 << 15  # thousands of settings share far fewer counts


@dataclass(frozen=True)
class BankSetting:
    layers: tuple[int, ...]
    k: int
    delta: float
    quality: Quality


@dataclass(frozen=True)
class Targets:
    """In percent. `max_wrong` is a share of the whole model's wrong answers."""

    max_fnr: float = 10.0
    min_tnr: float = 43.0
    max_wrong: float = 67.0

    def __post_init__(self) -> None:
        if not (0 <= self.max_fnr <= 100 and 0 <= self.min_tnr <= 100 and self.max_wrong >= 0):
            raise RacError("the FNR and TNR targets must be from 0 to 100, and wrong answers at least 0")

    def missed_images(self, quality: Quality, right: int, wrong: int, z: float) -> float:
        """How far a setting misses, given the trunk's counts, with FNR and TNR `z` errors to the bad side."""
        misses = [quality.wrong * (right + wrong) - self.max_wrong * wrong]
        if quality.fnr is not None:
            misses.append((_bound(quality.fnr, right, z) - self.max_fnr) * right)
        if quality.tnr is not None:
            misses.append((self.min_tnr - _bound(quality.tnr, wrong, -z)) * wrong)
        return round(sum(miss for miss in misses if miss > 0) / 100, 6)


def choose(
    settings: Sequence[BankSetting], targets: Targets, right: int, wrong: int
) -> tuple[BankSetting, str]:
    """The most correct of the cheapest settings that meet the targets, and how firmly they meet them.

    Each looser standard applies only if no setting passes the one before.
    """
    # Among many settings some pass by luck, and the cheapest is likely one: so they share the risk.
    alone, together = (float(stats.norm.isf(_RISK / count)) for count in (1, len(settings)))
    standards = {"met": together, "probably met": alone, "met without a margin": 0.0, "missed": -alone}
    for standing, z in standards.items():  # noqa: B007
        misses = [targets.missed_images(setting.quality, right, wrong, z) for setting in settings]
        if not (least := min(misses)):
            break
    nearest = [setting for setting, miss in zip(settings, misses, strict=True) if miss == least]
    budget = _AS_CHEAP * min(setting.quality.ops for setting in nearest)
    cheapest = [setting for setting in nearest if setting.quality.ops <= budget]
    return max(cheapest, key=lambda s: (s.quality.correct, -s.quality.wrong, -s.quality.ops)), standing


def candidate_pairs(layers: Sequence[int]) -> list[tuple[int, ...]]:
    """Layers far apart cost as much as the deeper one and disagree as often as the shallower is wrong."""
    return [(a, b) for i, a in enumerate(layers) for b in layers[i + 1 : i + 1 + _MAX_PAIR_GAP]]


def candidate_layers(trunk: Trunk) -> list[Layer]:
    """A few layers spread over the later part of the trunk, where the fewest tensors cross."""
    layers = list(trunk.layers.values())
    if len(layers) < 2:
        raise RacError("the rac policy needs a model with at least two convolutional layers")
    middle = [layer for layer in layers if _COST_RANGE[0] <= layer.cost <= _COST_RANGE[1]]
    narrow = [layer for layer in middle if layer.live == 1]
    if len(middle) > _MAX_CANDIDATES and len(narrow) >= _MAX_CANDIDATES // 3:
        middle = narrow
    if len(middle) < 2:
        return layers[-3:]
    count = min(len(middle), _MAX_CANDIDATES)
    return [middle[round(i * (len(middle) - 1) / (count - 1))] for i in range(count)]


def given_layers(trunk: Trunk, numbers: Sequence[int]) -> list[Layer]:
    if len(set(numbers)) < max(2, len(numbers)):
        raise RacError("give at least two validation layers, each once")
    if unknown := set(numbers) - trunk.layers.keys():
        known = ", ".join(map(str, trunk.layers))
        raise RacError(f"layer {min(unknown)} cannot be a validation layer: this model's are {known}")
    return [trunk.layers[number] for number in sorted(numbers)]


def candidate_ks(layers: Sequence[Layer]) -> list[int]:
    """Powers of two, up to the first that covers the widest layer."""
    ks = [_SMALLEST_K]
    while ks[-1] < max(layer.shape[0] for layer in layers):
        ks.append(2 * ks[-1])
    return ks


def _bound(percent: float, images: int, z: float) -> float:
    """One end of the Wilson score interval, in percent: the upper for positive z."""
    return 100 * _bound_of_count(round(percent * images / 100), images, z)


@lru_cache(_CACHED_BOUNDS)
def _bound_of_count(count: int, images: int, z: float) -> float:
    # One-sided, since SciPy also works out a p-value, and a two-sided one is slow.
    test = stats.binomtest(count, images, alternative="less" if z > 0 else "greater")
    interval = test.proportion_ci(stats.norm.cdf(abs(z)), method="wilson")
    return float(interval.high if z > 0 else interval.low)
