"""Fits a bundle's thresholds again on what its own engines make of labelled images. Needs no torch."""

import math
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from rac_calibration.proof.abstention import within_budget, within_error
from rac_calibration.proof.bounds import RISK, drop_p, keeps_classes, rate_p
from rac_runtime import RacError, Result
from rac_runtime.errors import log
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import DEFAULT_POINT, OperatingPoint
from rac_runtime.labelled.folders import class_label
from rac_runtime.quality import Labels, exit_shares, measure

Thresholds = Mapping[str, float]
# The share of each threshold's distance from its strictest value that is left, from as calibrated to none.
# Calibration leaves a point on the edge of its proof, so the first steps are small.
_LADDER = (*(0.97 ** (rung + rung**2 / 6) for rung in range(28)), 0.0)
_NOT_ABOUT_LEAVING = ("overrule", "abstain")
_LEEWAY = 0.5  # in points, for policies that promise no accuracy
_STANDARD_ERRORS = 2


class _Rung(NamedTuple):
    thresholds: Thresholds
    drop: float
    doubt: float
    """How much of the drop may be put down to chance."""
    early: float
    proven: bool
    keeps_classes: bool


def as_calibrated(manifest: Manifest) -> dict[str, OperatingPoint]:
    """The points before any recheck, so that each starts afresh. A plan with none has its thresholds."""
    if "as_calibrated" in manifest.calibration:
        return msgspec.convert(manifest.calibration["as_calibrated"], dict[str, OperatingPoint])
    return manifest.plan.points or {DEFAULT_POINT: OperatingPoint(manifest.plan.defaults, False)}


class Recheck:
    """`decide` gives the bundle's results at any thresholds; `trunk_labels` are the FP32 model's."""

    def __init__(
        self, manifest: Manifest, decide: Callable[[Thresholds], Result], labels: Labels, trunk_labels: Labels
    ) -> None:
        self._manifest, self._decide, self._labels, self._trunk_labels = (
            manifest,
            decide,
            labels,
            trunk_labels,
        )
        record = manifest.calibration
        self._asked: dict[str, Any] = record.get("guarantees", {})
        lost = max(0, record["validation"]["whole"]["accuracy"] - record["validation"]["ours"]["accuracy"])
        self._limit = self._asked.get("max_accuracy_drop", lost + _LEEWAY) / 100
        names = self._asked.get("protect", ())
        self._protected = [
            class_label(name, manifest.classes, name)
            for name in ([names] if isinstance(names, str) else names)
        ]
        self._exact = manifest.precision == "fp32"
        self._warnings: list[str] = []
        if absent := sorted(set(range(len(manifest.classes))) - set(labels.tolist())):
            if unchecked := set(absent) & set(self._protected):
                raise RacError(f"there is no image of the protected class {manifest.classes[min(unchecked)]}")
            self._warnings.append(
                f"{len(absent)} classes have no image here, such as {manifest.classes[absent[0]]}, "
                "so the recheck holds only for the others"
            )

    def manifest(self, subject: str) -> Manifest:
        """With the thresholds that hold. `subject` names what ran, for the record and for errors."""
        old, plan = self._manifest, self._manifest.plan
        calibrated = as_calibrated(old)
        points = {name: self._refit(name, point, subject) for name, point in calibrated.items()}
        for warning in dict.fromkeys(self._warnings):
            log.warning("%s", warning)
        figures, shares = {}, {}
        for name, point in points.items():
            result = self._decide(point.thresholds)
            figures[name] = measure(
                result, self._labels, self._trunk_labels, plan.exit_ops(old.whole, point.thresholds)
            )
            shares[name] = exit_shares(result, len(plan.stages))
        trunk_accuracy = 100 * float(np.mean(self._trunk_labels == self._labels))
        recheck = {
            "on": subject,
            "images": len(self._labels),
            "trunk_accuracy": trunk_accuracy,
            "points": figures,
            "exit_shares": shares,
        }
        record = old.calibration | msgspec.to_builtins({"as_calibrated": calibrated, "recheck": recheck})
        defaults = points[DEFAULT_POINT].thresholds
        thresholds = {name: replace(known, value=defaults[name]) for name, known in plan.thresholds.items()}
        plan = replace(plan, thresholds=thresholds, points=points if plan.points else {})
        return replace(old, plan=plan, calibration=record)

    def _refit(self, name: str, point: OperatingPoint, subject: str) -> OperatingPoint:
        rungs = [self._rung(point.thresholds, _LADDER[0])]
        # FP32 engines give calibration's own decisions, so its proof stands while they show no harm.
        stands = self._exact and self._measured(rungs, self._limit) is not None
        if not stands:
            rungs += [self._rung(point.thresholds, left) for left in _LADDER[1:]]
        # From the strictest, and stopping at the first failure, so that the risk stays that of one test.
        proven = list(takewhile(lambda rung: rung.proven, reversed(rungs))) if point.certified else []
        chosen = rungs[0] if stands else next((r for r in reversed(proven) if r.keeps_classes), None)
        certified = point.certified and chosen is not None
        if chosen is None:
            trunk_alone = self._rung(point.thresholds, 0.0, kept=["abstain"])
            # With no proof to be had, half the limit is left as a margin.
            aim = self._limit / 2 if point.certified else self._limit
            chosen = self._measured(rungs, aim) or self._measured([trunk_alone], aim)
            if chosen is None:
                raise self._refusal(name, [*rungs, trunk_alone], subject)
        refitted = self._abstaining(dict(chosen.thresholds), certified, stands)
        if point.certified and not refitted.certified:
            self._warnings.append(
                f"The {name} point is within its target on these images, but no longer certified"
            )
        if 2 * chosen.early < rungs[0].early:
            self._warnings.append(
                f"The {name} point is much slower now: {chosen.early:.0%} of images leave early, "
                f"where {rungs[0].early:.0%} did. More images may prove a faster one"
            )
        return refitted

    def _rung(self, calibrated: Thresholds, left: float, kept: Collection[str] = _NOT_ABOUT_LEAVING) -> _Rung:
        known = self._manifest.plan.thresholds
        thresholds = {
            name: value if name in kept else value + (known[name].high - value) * (1 - left)
            for name, value in calibrated.items()
        }
        labels, result = self._labels, self._decide(thresholds)
        right, trunk_right = result.label == labels, self._trunk_labels == labels
        lost, gained = labels[trunk_right & ~right], labels[right & ~trunk_right]
        promised = bool(self._asked)
        return _Rung(
            {name: min(value, known[name].high) for name, value in thresholds.items()},
            (len(lost) - len(gained)) / len(labels),
            0.0 if promised else _STANDARD_ERRORS * math.sqrt(len(lost) + len(gained)) / len(labels),
            float(np.mean(result.exit < len(self._manifest.plan.stages) - 1)),
            promised and drop_p(len(lost), len(gained), len(labels), self._limit) <= RISK,
            not promised or keeps_classes(lost, gained, len(self._manifest.classes), self._protected),
        )

    def _measured(self, rungs: list[_Rung], aim: float) -> _Rung | None:
        allowed = [rung for rung in rungs if rung.keeps_classes and rung.drop - rung.doubt <= self._limit]
        return min(allowed, key=lambda rung: max(aim, rung.drop - rung.doubt), default=None)

    def _refusal(self, name: str, rungs: list[_Rung], subject: str) -> RacError:
        trunk, drop = np.mean(self._trunk_labels == self._labels), min(rung.drop for rung in rungs)
        cause = (
            f"at best {trunk - drop:.2%} against the model's {trunk:.2%}, "
            f"and the limit is {100 * self._limit:.3g} points"
            if drop > self._limit
            else "a class loses recall at every threshold"
        )
        advice = "Calibrate on images like these" if self._exact else "Choose a wider precision"
        return RacError(
            f"{subject} breaks the {name} point's target on {len(self._labels):,} images: {cause}. "
            f"{advice}{', or set a looser target with rac-calibrate --from' if self._asked else ''}"
        )

    def _abstaining(self, thresholds: dict[str, float], certified: bool, stands: bool) -> OperatingPoint:
        if not self._asked:
            return OperatingPoint(thresholds, certified)
        result, risk = self._decide(thresholds), RISK / len(_LADDER)  # any rung might have been taken
        if self._asked["max_error"] is None:
            budget, count = self._manifest.calibration["no_decision_budget"] / 100, len(self._labels)
            cutoff = within_budget(result.confidence, budget, risk)
            over = rate_p(int(result.decided.sum()), count, 1 - budget) <= RISK
            harmless = thresholds["abstain"] > 0 and not over
        else:
            wrong, limit = result.label != self._labels, self._asked["max_error"] / 100
            cutoff = within_error(result.confidence, result.confidence, wrong, limit, risk)
            harmless = stands and wrong[result.decided].sum() <= limit * result.decided.sum()
        if cutoff.shortfall and harmless:  # too few images to improve on calibration's threshold
            return OperatingPoint(thresholds, certified and stands)
        if cutoff.shortfall:
            self._warnings.append(cutoff.shortfall)
        return OperatingPoint(thresholds | {"abstain": cutoff.threshold}, certified and cutoff.certified)
