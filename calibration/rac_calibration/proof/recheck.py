"""Fits a bundle's thresholds again on what its own engine makes of labelled images."""

from dataclasses import asdict

import numpy as np
from msgspec.structs import replace

from rac_calibration.proof.outcomes import BrokenTarget, Outcomes
from rac_calibration.proof.points import Points, Proof
from rac_calibration.targets import Guarantees
from rac_runtime import RacError
from rac_runtime.errors import log
from rac_runtime.format.manifest import Certificate, Manifest
from rac_runtime.format.plan import DEFAULT_POINT, OperatingPoint, Plan
from rac_runtime.format.record import AutoRecord, Recheck, Record
from rac_runtime.quality import exit_shares, measure, percent_of

# For policies that promise no accuracy: the share of each threshold's distance from its strictest value that
# is left at each try, and how much more they may lose than in calibration, in points and beyond chance.
_TIGHTENING = (*(0.97 ** (step + step**2 / 6) for step in range(28)), 0.0)
_LEEWAY, _STANDARD_ERRORS = 0.5, 2


def rechecked(manifest: Manifest, outcomes: Outcomes, subject: str, scope: Certificate | None) -> Manifest:
    """With the thresholds that hold. `subject` names what ran. With no `scope`, nothing is certified."""
    plan, record = manifest.plan, manifest.calibration
    calibrated = record.as_calibrated or plan.points or {DEFAULT_POINT: OperatingPoint(plan.defaults, False)}
    try:
        if isinstance(record, AutoRecord):
            points = _proven(record, manifest.classes, outcomes, calibrated)
        else:
            points = {DEFAULT_POINT: _tightened(plan, record, outcomes, calibrated[DEFAULT_POINT])}
    except BrokenTarget as cause:
        advice = "Calibrate on images like these" if outcomes.exact else "Choose a wider precision"
        looser = ", or set a looser target with rac-calibrate --from" * isinstance(record, AutoRecord)
        raise RacError(
            f"{subject} breaks the target on {len(outcomes.labels):,} images: {cause}. {advice}{looser}"
        ) from cause
    if scope is None:
        points = {name: replace(point, certified=False) for name, point in points.items()}
    elif calibrated[DEFAULT_POINT].certified and not points[DEFAULT_POINT].certified:
        log.warning("The default point is within its target on these images, but no longer certified")
    _warn_of_changes(manifest, outcomes, calibrated, points)
    defaults = points[DEFAULT_POINT].thresholds
    return replace(
        manifest,
        plan=replace(
            plan,
            thresholds={
                name: replace(known, value=defaults[name]) for name, known in plan.thresholds.items()
            },
            points=points if plan.points else {},
        ),
        calibration=replace(
            record, as_calibrated=calibrated, recheck=_figures(manifest, outcomes, points, subject)
        ),
        certificate=scope,
    )


def _proven(
    record: AutoRecord, classes: tuple[str, ...], outcomes: Outcomes, calibrated: Points
) -> dict[str, OperatingPoint]:
    asked = Guarantees(**asdict(record.guarantees))
    protected = asked.protected(classes, outcomes.labels)
    proven = Proof(
        record.ladder, outcomes, asked, record.no_decision_budget / 100, protected, calibrated
    ).run()
    if proven.shortfall:
        log.warning("%s", proven.shortfall)
    return proven.points


def _tightened(plan: Plan, record: Record, outcomes: Outcomes, point: OperatingPoint) -> OperatingPoint:
    limit = (max(0, record.validation.whole.accuracy - record.validation.ours.accuracy) + _LEEWAY) / 100
    highs = {name: threshold.high for name, threshold in plan.thresholds.items()}
    tries = [
        {
            name: min(highs[name], value + (highs[name] - value) * (1 - left))
            for name, value in point.thresholds.items()
        }
        for left in _TIGHTENING
    ]
    for thresholds in tries:
        if outcomes.drop(thresholds, _STANDARD_ERRORS) <= limit:
            return OperatingPoint(thresholds, False)
    raise outcomes.broken(tries, limit)


def _warn_of_changes(manifest: Manifest, outcomes: Outcomes, calibrated: Points, points: Points) -> None:
    if absent := sorted(set(range(outcomes.classes)) - set(outcomes.labels.tolist())):
        log.warning(
            "%d classes have no image here, such as %s, so the recheck holds only for the others",
            len(absent),
            manifest.classes[absent[0]],
        )
    before, now = (
        np.mean(outcomes.result(side[DEFAULT_POINT].thresholds).exit < len(manifest.plan.stages) - 1)
        for side in (calibrated, points)
    )
    if 2 * now < before:
        log.warning(
            "The default point is much slower now: %.0f%% of images leave early, where %.0f%% did. "
            "More images may prove a faster one",
            100 * now,
            100 * before,
        )


def _figures(manifest: Manifest, outcomes: Outcomes, points: Points, subject: str) -> Recheck:
    plan, recheck = (
        manifest.plan,
        Recheck(subject, len(outcomes.labels), percent_of(outcomes.model_right), {}),
    )
    for name, point in points.items():
        result, exit_ops = outcomes.result(point.thresholds), plan.exit_ops(manifest.whole, point.thresholds)
        recheck.points[name] = measure(result, outcomes.labels, outcomes.model.label, exit_ops)
        recheck.exit_shares[name] = exit_shares(result, len(plan.stages))
    return recheck
