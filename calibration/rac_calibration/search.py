"""Choosing validation layers, k and delta on validation images (RAC, section 4.1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rac_calibration.trunk import Layer, Trunk
from rac_runtime import RacError
from rac_runtime.quality import Quality

DELTAS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
# Earlier maps are not class-specific, and later ones save nothing and repeat the trunk's mistakes.
_COST_RANGE = (0.45, 0.95)
_MAX_CANDIDATES = 8
_SMALLEST_K = 16
_Z_95 = 1.645
_AS_CHEAP = 1.02  # too small a saving to give up right answers for


@dataclass(frozen=True)
class Setting:
    layers: tuple[int, ...]
    k: int
    delta: float
    quality: Quality


@dataclass(frozen=True)
class Targets:
    """In percent. A setting meets them if it does so at 95% confidence, taken by itself."""

    max_fnr: float
    min_tnr: float
    trunk_right: int
    trunk_wrong: int

    def shortfall(self, quality: Quality) -> float:
        """By how many points the setting misses. It may never give more wrong answers than the trunk."""
        trunk_error = 100 * self.trunk_wrong / (self.trunk_right + self.trunk_wrong)
        misses = [quality.wrong - trunk_error]
        if quality.fnr is not None:
            misses.append(_wilson(quality.fnr, self.trunk_right, _Z_95) - self.max_fnr)
        if quality.tnr is not None:
            # Counted in images, as FNR is, so that a few errors cannot outweigh many right answers.
            missed = self.min_tnr - _wilson(quality.tnr, self.trunk_wrong, -_Z_95)
            misses.append(missed * self.trunk_wrong / max(1, self.trunk_right))
        return sum(miss for miss in misses if miss > 1e-9)

    def best(self, settings: Sequence[Setting]) -> Setting:
        """Of those that meet the targets, or else miss them least: the most correct of the cheapest."""
        least = min(self.shortfall(setting.quality) for setting in settings)
        nearest = [setting for setting in settings if self.shortfall(setting.quality) == least]
        budget = _AS_CHEAP * min(setting.quality.ops for setting in nearest)
        cheapest = [setting for setting in nearest if setting.quality.ops <= budget]
        return max(cheapest, key=lambda s: (s.quality.correct, -s.quality.wrong, -s.quality.ops))


def candidate_layers(trunk: Trunk) -> list[Layer]:
    """A few layers spread over the later part of the trunk, where the fewest tensors cross."""
    layers = list(trunk.layers.values())
    if len(layers) < 2:
        raise RacError("the rac policy needs a model with at least two convolutional layers")
    middle = [layer for layer in layers if _COST_RANGE[0] <= layer.cost <= _COST_RANGE[1]]
    narrow = [layer for layer in middle if layer.live == 1]
    if len(middle) > _MAX_CANDIDATES and len(narrow) >= _MAX_CANDIDATES // 2:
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


def _wilson(percent: float, count: int, z: float) -> float:
    """One end of the Wilson score interval: the upper for positive z."""
    share = percent / 100
    margin = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return 100 * (share + z * z / (2 * count) + margin) / (1 + z * z / count)
