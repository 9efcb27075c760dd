"""On made-up outcomes: an image leaves early if its sureness passes delta, and the less sure may be lost."""

from dataclasses import replace as with_fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rac_calibration.proof.outcomes import Outcomes
from rac_calibration.proof.points import ALONE
from rac_calibration.proof.recheck import rechecked
from rac_runtime import RacError, Result
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.manifest import Certificate
from rac_runtime.format.plan import OperatingPoint
from tests.support import STORED

DELTA = 0.6


def calibrated(exit_costs=(0.2, 1.1), alone_cost=1.0, **asked):
    stored = Bundle(STORED / "version2" / "bundle").manifest
    record = stored.calibration
    rungs = tuple(rung for rung in record.ladder.rungs if rung.delta >= DELTA)
    record = replace(
        record,
        guarantees=with_fields(record.guarantees, **{"max_accuracy_drop": 0.5} | asked),
        no_decision_budget=5.0,
        ladder=replace(record.ladder, rungs=rungs, bold=(), exit_costs=exit_costs, alone_cost=alone_cost),
    )
    plan = replace(stored.plan, points={"balanced": OperatingPoint(rungs[-1].thresholds(), True)})
    return replace(stored, plan=plan, calibration=record)


def outcomes(count, lost_below=0.0, always_lost=0, exact=False, seed=0):
    random = np.random.default_rng(seed)
    labels, sureness = random.integers(10, size=count), random.uniform(size=count)
    frail = (sureness < lost_below) & (random.uniform(size=count) < 0.1)
    confidence = (0.998 + sureness / 500).astype(np.float32)

    def decide(thresholds):
        early = sureness > thresholds["delta"]
        wrong = (early & frail) | (np.arange(count) < always_lost)
        return Result((labels + wrong) % 10, confidence >= thresholds["abstain"], confidence, 1 - early)

    return Outcomes(decide, Result(labels, labels >= 0, confidence, 0 * labels), labels, 10, exact=exact)


def recheck(count, manifest=None, **world):
    return rechecked(manifest or calibrated(), outcomes(count, **world), "the engine", Certificate("fp32"))


def point_of(manifest):
    return manifest.plan.points["balanced"]


def test_thresholds_that_still_hold_stay_and_the_no_decision_budget_is_refitted():
    manifest = recheck(4000)
    assert point_of(manifest).certified and manifest.plan.defaults == point_of(manifest).thresholds
    assert point_of(manifest).thresholds["delta"] == DELTA
    assert 3.5 < manifest.calibration.recheck.points["balanced"].no_decision < 5


def test_thresholds_tighten_until_the_proof_holds_and_a_later_recheck_starts_afresh():
    tightened = recheck(4000, calibrated((0, 1)), lost_below=0.8)
    assert point_of(tightened).certified and 0.7 < point_of(tightened).thresholds["delta"] < 0.85
    assert point_of(recheck(4000, tightened)).thresholds["delta"] == DELTA


def test_a_default_that_no_longer_pays_gives_way_to_the_model_alone():
    point = point_of(recheck(4000, calibrated((0.2, 1.3)), lost_below=0.8))
    assert (point.certified, point.thresholds["delta"], point.thresholds["overrule"]) == (True, 1, 1)


def test_a_plan_with_no_shortcut_is_never_certified_as_slower_than_the_model(caplog):
    assert Bundle(STORED / "version2" / "bundle").manifest.calibration.ladder.alone_cost > 1
    manifest = calibrated((0.4, 1.3), alone_cost=1.3)
    point = point_of(recheck(4000, manifest, exact=True))
    assert (point.certified, point.thresholds["delta"]) == (True, DELTA)
    assert not point_of(recheck(4000, manifest, lost_below=0.95)).certified
    assert "rac-calibrate --from" in caplog.text


def test_too_few_images_for_the_budget_leave_a_narrow_point_as_it_was_but_uncertified():
    manifest = calibrated(max_accuracy_drop=2)
    point = OperatingPoint(point_of(manifest).thresholds | {"abstain": 0.998}, True)
    record = replace(manifest.calibration, no_decision_budget=1.0, as_calibrated={"balanced": point})
    assert point_of(recheck(500, replace(manifest, calibration=record))) == replace(point, certified=False)


def test_a_point_that_was_never_proven_does_not_inherit_a_certificate():
    manifest = calibrated(max_error=1.0)
    unproven = OperatingPoint(ALONE.thresholds(0.999), False)
    record = replace(
        manifest.calibration, as_calibrated={"balanced": point_of(manifest), "careful": unproven}
    )
    points = recheck(30, replace(manifest, calibration=record), exact=True).plan.points
    assert points["balanced"].certified and points["careful"].thresholds != unproven.thresholds


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.floats(0.6, 1))
def test_a_certified_point_is_within_its_limit_on_new_images(seed, lost_below):
    point = point_of(recheck(2000, calibrated((0, 1)), lost_below=lost_below, seed=seed))
    new = outcomes(200_000, lost_below, seed=seed + 1)
    assert point.certified and new.drop(point.thresholds) <= 0.005
    assert (~new.result(point.thresholds).decided).mean() <= 0.05


@pytest.mark.parametrize("exact", [False, True])
def test_few_images_prove_nothing_new(exact):
    point = point_of(recheck(200, exact=exact))
    assert (point.certified, point.thresholds["delta"]) == (exact, DELTA)


def test_fp32_keeps_its_speed_where_a_narrow_bundle_says_that_it_lost_it(caplog):
    assert point_of(recheck(700, lost_below=0.62, exact=True)).thresholds["delta"] == DELTA
    recheck(4000, lost_below=0.95)
    assert caplog.text.count("much slower now") == 1


def test_few_images_leave_the_no_decision_threshold_as_calibrated(caplog):
    manifest = recheck(4000, calibrated((0, 0.5)), exact=True)
    first = replace(manifest, calibration=replace(manifest.calibration, as_calibrated={}))
    assert point_of(recheck(8, first, exact=True)) == point_of(manifest)
    assert caplog.text.count("classes have no image here") == 1


def test_a_policy_that_promises_nothing_is_not_refused_over_one_image():
    stored = Bundle(STORED / "version1" / "bundle").manifest
    labels = np.arange(20) % 10
    model = Result(labels, labels >= 0, np.ones(20, np.float32), 0 * labels)
    one_lost = Outcomes(lambda _: model._replace(label=np.append(1, labels[1:])), model, labels, 10)
    assert rechecked(stored, one_lost, "it", None).plan == stored.plan


def test_a_loss_that_no_threshold_mends_is_refused():
    with pytest.raises(RacError, match=r"4,000 images: at best 99\.00% against the model's 100\.00%"):
        recheck(4000, always_lost=40)
    with pytest.raises(RacError, match="a class loses recall"):
        recheck(4000, calibrated(protect=calibrated().classes), always_lost=1)


def test_an_error_limit_is_certified_again():
    manifest = recheck(4000, calibrated(max_error=1.0), always_lost=4)
    figures = manifest.calibration.recheck.points["balanced"]
    assert point_of(manifest).certified and figures.wrong < figures.correct / 99
