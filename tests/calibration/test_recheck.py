"""On made-up outcomes: an image leaves early if its sureness passes delta, and the less sure may be lost."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rac_calibration.proof.recheck import Recheck
from rac_runtime import RacError, Result
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import OperatingPoint
from tests.support import STORED

DELTA = 0.6


def rechecked(count, lost_below=0.0, always_lost=0, precision="int8", seed=0, manifest=None, **asked):
    random = np.random.default_rng(seed)
    labels, sureness = random.integers(10, size=count), random.uniform(size=count)
    frail = (sureness < lost_below) & (random.uniform(size=count) < 0.1)

    def decide(thresholds):
        early = sureness > thresholds["delta"]
        wrong = (early & frail) | (np.arange(count) < always_lost)
        confidence = (0.998 + sureness / 500).astype(np.float32)
        return Result((labels + wrong) % 10, confidence >= thresholds["abstain"], confidence, 1 - early)

    if manifest is None:
        stored = Bundle(STORED / "version2" / "bundle").manifest
        guarantees = stored.calibration["guarantees"] | {"max_accuracy_drop": 0.5} | asked
        point = OperatingPoint({"delta": DELTA, "overrule": 1.0, "abstain": 0.0}, True)
        manifest = replace(
            stored,
            precision=precision,
            plan=replace(stored.plan, points={"balanced": point}),
            calibration=stored.calibration | {"guarantees": guarantees, "no_decision_budget": 5.0},
        )
    return Recheck(manifest, decide, labels, labels).manifest("the engine")


def point_of(manifest):
    return manifest.plan.points["balanced"]


def test_thresholds_that_still_hold_stay_and_the_no_decision_budget_is_refitted():
    manifest = rechecked(4000)
    assert point_of(manifest).certified and manifest.plan.defaults == point_of(manifest).thresholds
    assert point_of(manifest).thresholds["delta"] == DELTA
    assert 3.5 < manifest.calibration["recheck"]["points"]["balanced"]["no_decision"] < 5


def test_thresholds_tighten_until_the_proof_holds_and_a_later_recheck_starts_afresh():
    tightened = rechecked(4000, lost_below=0.8)
    assert point_of(tightened).certified and 0.7 < point_of(tightened).thresholds["delta"] < 0.85
    assert point_of(rechecked(4000, manifest=tightened)).thresholds["delta"] == DELTA


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.floats(0.6, 1))
def test_a_certified_point_is_within_its_limit_on_the_images(seed, lost_below):
    manifest = rechecked(2000, lost_below, seed=seed)
    assert point_of(manifest).certified
    assert manifest.calibration["recheck"]["points"]["balanced"]["accuracy"] >= 99.5


@pytest.mark.parametrize(("precision", "certified"), [("int8", False), ("fp32", True)])
def test_few_images_prove_nothing_new(precision, certified):
    point = point_of(rechecked(200, precision=precision))
    assert (point.certified, point.thresholds["delta"]) == (certified, DELTA)


def test_fp32_keeps_its_speed_where_a_narrow_bundle_says_that_it_lost_it(caplog):
    assert point_of(rechecked(700, lost_below=0.62, precision="fp32")).thresholds["delta"] == DELTA
    rechecked(4000, lost_below=0.95)
    assert caplog.text.count("much slower now") == 1


def test_few_images_leave_the_no_decision_threshold_as_calibrated(caplog):
    manifest = rechecked(4000, precision="fp32")
    first = replace(
        manifest, calibration={k: v for k, v in manifest.calibration.items() if k != "as_calibrated"}
    )
    assert point_of(rechecked(8, manifest=first)) == point_of(manifest)
    assert caplog.text.count("classes have no image here") == 1


def test_a_policy_that_promises_nothing_is_not_refused_over_one_image():
    stored = Bundle(STORED / "version1" / "bundle").manifest
    labels = np.arange(20) % 10
    result = Result(np.append(1, labels[1:]), labels >= 0, np.ones(20, np.float32), 0 * labels)
    assert Recheck(stored, lambda _: result, labels, labels).manifest("it").plan == stored.plan


def test_a_loss_that_no_threshold_mends_is_refused():
    with pytest.raises(RacError, match=r"4,000 images: at best 99\.00% against the model's 100\.00%"):
        rechecked(4000, always_lost=40)
    classes = Bundle(STORED / "version2" / "bundle").manifest.classes
    with pytest.raises(RacError, match="a class loses recall"):
        rechecked(4000, always_lost=1, protect=classes)


def test_an_error_limit_is_certified_again():
    manifest = rechecked(4000, always_lost=4, max_error=1.0)
    figures = manifest.calibration["recheck"]["points"]["balanced"]
    assert point_of(manifest).certified and figures["wrong"] < figures["correct"] / 99
