"""What a classifier has done, beside what calibration expected, so that a drifting camera shows."""

import math
from bisect import bisect_left
from itertools import accumulate, zip_longest
from typing import NamedTuple

from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import DEFAULT_POINT
from rac_runtime.format.verdicts import Result

_STEPS_PER_DOUBLING = 16
# From a microsecond to over a minute.
_BOUNDS = [1e-6 * 2 ** (step / _STEPS_PER_DOUBLING) for step in range(26 * _STEPS_PER_DOUBLING)]


class Shares(NamedTuple):
    """Of all images, from 0 to 1."""

    exits: tuple[float, ...]
    no_decision: float


class Counters(NamedTuple):
    images: int
    exits: tuple[int, ...]
    """How many images ended at each stage."""
    no_decisions: int
    calibrated: Shares | None
    """On the validation images, weighted by the use of each operating point. None after other thresholds."""
    calls: int
    mean_ms: float
    p50_ms: float
    p99_ms: float
    max_ms: float

    @property
    def shares(self) -> Shares:
        images = max(1, self.images)
        return Shares(tuple(count / images for count in self.exits), self.no_decisions / images)


def calibrated_shares(manifest: Manifest, thresholds: dict[str, float]) -> Shares | None:
    """Of the operating point that has these thresholds, if calibration or a recheck recorded them."""
    plan, record = manifest.plan, manifest.calibration
    settings = {name: point.thresholds for name, point in plan.points.items()} or {
        DEFAULT_POINT: plan.defaults
    }
    latest = record.recheck or record
    for name in (name for name, own in settings.items() if own == thresholds):
        if name in latest.exit_shares:
            exits, quality = latest.exit_shares[name], latest.points[name]
        elif thresholds == plan.defaults and latest is record:
            exits, quality = record.validation.exit_shares, record.validation.ours
        else:
            continue
        return Shares(tuple(share / 100 for share in exits), quality.no_decision / 100)
    return None


class Tally:
    """Takes the same memory however long it runs. The caller holds a lock."""

    def __init__(self, stages: int) -> None:
        self._exits, self._no_decisions = [0] * stages, 0
        self._images_by_shares: dict[Shares | None, int] = {}
        self._calls_by_time, self._seconds, self._longest = [0] * (len(_BOUNDS) + 1), 0.0, 0.0

    def widen(self, stages: int) -> None:
        self._exits += [0] * (stages - len(self._exits))

    def add_images(self, result: Result, expected: Shares | None) -> None:
        exits = result.exit.tolist()
        for stage in exits:
            self._exits[stage] += 1
        self._no_decisions += result.decided.tolist().count(False)
        self._images_by_shares[expected] = self._images_by_shares.get(expected, 0) + len(exits)

    def add_call(self, seconds: float) -> None:
        self._calls_by_time[bisect_left(_BOUNDS, seconds)] += 1
        self._seconds += seconds
        if seconds > self._longest:
            self._longest = seconds

    def read(self, now_expected: Shares | None) -> Counters:
        calls_within = list(accumulate(self._calls_by_time))
        calls = calls_within[-1]

        def quantile_ms(share: float) -> float:
            step = bisect_left(calls_within, math.ceil(share * calls))
            return 1e3 * min([*_BOUNDS[step : step + 1], self._longest])

        weights = {shares: count for shares, count in self._images_by_shares.items() if count}
        return Counters(
            sum(self._exits),
            tuple(self._exits),
            self._no_decisions,
            self._mixed(weights or {now_expected: 1}),
            calls,
            1e3 * self._seconds / max(1, calls),
            quantile_ms(0.5),
            quantile_ms(0.99),
            1e3 * self._longest,
        )

    def _mixed(self, weights: dict[Shares | None, int]) -> Shares | None:
        if None in weights:
            return None
        total = sum(weights.values())
        rows = [
            [value * count / total for value in (shares.no_decision, *shares.exits)]
            for shares, count in weights.items()
            if shares
        ]
        no_decision, *exits = map(sum, zip_longest([0] * (1 + len(self._exits)), *rows, fillvalue=0))
        return Shares(tuple(exits), no_decision)
