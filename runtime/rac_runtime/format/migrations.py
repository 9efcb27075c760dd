"""Brings what earlier releases stored up to today's format, in memory. No other code knows of versions.

A release could export a bundle from an older one and keep its contents under the newer number. So each step
goes by what a folder lacks.
"""

import re
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rac_runtime.costs import CostProfile
from rac_runtime.format.manifest import Certificate, Manifest
from rac_runtime.format.plan import Plan
from rac_runtime.format.record import AutoRecord, Ladder, Rung

Arrays = dict[str, NDArray[Any]]
# A ladder that was not stored is one that no image chose.
_DOUBTS = (*np.geomspace(0.001, 0.01, 7)[:-1], *np.geomspace(0.01, 0.2, 24)[:-1], *np.linspace(0.2, 0.7, 26))
_DELTAS = (1 - np.round(_DOUBTS, 4)).round(4).tolist()
_OVERRULE = 0.7
_FEWEST_SAMPLES, _MOST_SAMPLES = 64, 256


def current_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    record = manifest["calibration"]
    if record["policy"] == "auto":
        _complete_auto_record(record, *(msgspec.convert(manifest[key], Plan) for key in ("plan", "whole")))
    precision = manifest.get("precision", "fp32")
    if precision != "fp32":
        (engine,) = re.findall(r"the (\S+) engine", record.get("recheck", {}).get("on", "")) or [None]
        on_gpu = engine == "trt"
        holds = engine and (on_gpu or precision != "fp16")  # a CPU has no FP16
        manifest["certificate"] = msgspec.to_builtins(
            Certificate(precision, engine, on_gpu) if holds else None
        )
    return manifest


def _complete_auto_record(record: dict[str, Any], plan: Plan, whole: Plan) -> None:
    profile = msgspec.convert(record["cost_profile"], CostProfile)
    spent = accumulate(profile.seconds(stage.work) for stage in plan.stages)
    costs = tuple(seconds / (profile.seconds(whole.stages[0].work) or 1) for seconds in spent)
    careful = record.get("as_calibrated", msgspec.to_builtins(plan.points))["careful"]["thresholds"]["delta"]
    deltas = _DELTAS if len(plan.stages) > 1 else []
    ladder = Ladder(
        tuple(Rung(delta, _OVERRULE) for delta in deltas),
        careful,
        tuple(Rung(delta, 0.5) for delta in reversed(deltas)),
        costs,
        1.0 if plan.shortcut or not deltas else costs[-1],
    )
    record["ladder"] = msgspec.to_builtins(ladder)
    record["unlabelled_images"] = record.pop("unlabelled_frames")
    record.setdefault("expected_worst_latency", costs[-1])
    record.setdefault("allowed_parts", ["front", "specialist", "bank"])
    if isinstance(protected := record["guarantees"]["protect"], str):
        record["guarantees"]["protect"] = [protected]


def current_arrays(name: str, stored: Arrays, manifest: Manifest) -> Arrays:
    """`stored` is empty for a file that the folder lacks."""
    unknown = {"seen": np.empty(0, np.uint32)}
    if name == "validation.npz":
        return _with_samples({"skipped": np.array(0), **unknown, **stored}, manifest)
    if name == "seen.npz":
        return unknown
    if name == "reference.npz":
        return stored | {"made_up": np.array(False)}
    if name == "reference-scores.npz":
        return {key: np.array([value]) for key, value in manifest.plan.defaults.items()} | stored
    if name == "reference-exits.npz":
        return {"thresholds": np.empty(0)}
    return stored


def _with_samples(validation: Arrays, manifest: Manifest) -> Arrays:
    """Runs kept no training images, so the first validation images stand in, and those no longer certify."""
    record, images = manifest.calibration, validation["images"]
    tuning = len(images)
    if isinstance(record, AutoRecord):
        fitted = record.validation.images - record.certifying_images - int(validation["skipped"])
        tuning = min(len(images), max(fitted, min(_FEWEST_SAMPLES, len(images) // 4)))
    return validation | {"tuning": np.array(tuning), "samples": images[: min(tuning, _MOST_SAMPLES)]}
