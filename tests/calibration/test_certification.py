"""The search and its guarantees, on simulated logits whose true rates are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rac_calibration.auto import AutoPolicy
from rac_calibration.auto.cascade import Trial
from rac_calibration.auto.pool import TRUNK, Candidate, Pool
from rac_calibration.parts.gates import SoftmaxGate, first_verdict
from rac_calibration.proof.points import ALONE, rung_of
from rac_calibration.targets import Guarantees
from rac_runtime import RacError
from rac_runtime.costs import CostProfile
from rac_runtime.format.record import Rung
from rac_runtime.quality import compare
from tests.models import SmallNet, trunk_of

MACS_ONLY = CostProfile("test", 0, 1, 0)


@pytest.fixture(scope="module")
def trunk():
    return trunk_of(SmallNet())


def simulated(trunk, images, seed=0, unlabelled=0, blind_to=None):
    """A front net of about 88% at a tenth of the cost, a useless one, and a trunk of about 93%."""
    torch.manual_seed(seed)
    shares = torch.tensor([1.0] * 9 + [1.0 if blind_to is None else 0.05])
    labels = torch.multinomial(shares, images + unlabelled, replacement=True)
    signal = torch.eye(10)[labels] * (4.4 + 1.6 * torch.randn(len(labels), 1)).clamp_min(0.5)
    shared = torch.randn(len(labels), 10)
    front, whole = (2 * (signal + 0.8 * shared + noise * torch.randn_like(shared)) for noise in (0.95, 0.6))
    if blind_to is not None:
        front[:, blind_to] = -8
    logits = {"front": front, "noise": torch.randn_like(front), TRUNK: whole}
    candidates = [Candidate(name, "front", name, 0) for name in ("front", "noise")]
    graphs = {
        name: SimpleNamespace(macs=trunk.macs / n, weights=0) for name, n in (("front", 10), ("noise", 20))
    }
    return Pool(candidates, graphs, logits, labels[:images], (1000 * shares).long())


def search(trunk, pool, costs=MACS_ONLY, **asked):
    cascade, certification = AutoPolicy(Guarantees(**asked)).choose(pool, trunk, list("0123456789"), costs)
    return cascade, certification.points, certification


def truth(cascade, thresholds, population):
    trial = Trial(cascade, population.logits, slice(None))
    result, labels = trial.result(thresholds), population.labels.numpy()
    return result, result.label == labels, trial.trunk_labels == labels


@pytest.mark.parametrize(
    ("images", "asked"), [(300, {"max_accuracy_drop": 2}), (2000, {}), (2000, {"max_error": 3})]
)
def test_certified_points_break_their_limits_no_more_often_than_they_say(trunk, images, asked):
    population, breaks, early = simulated(trunk, 60_000, seed=999), [], []
    for seed in range(30):
        cascade, points, certification = search(trunk, simulated(trunk, images, seed), **asked)
        point = points["balanced"]
        result, right, trunk_right = truth(cascade, point.thresholds, population)
        too_many = (
            (~right[result.decided]).mean() > 0.03
            if "max_error" in asked
            else (~result.decided).mean() > certification.budget
        )
        drop = 100 * (trunk_right.mean() - right.mean())
        breaks.append([drop > asked.get("max_accuracy_drop", 0.5), point.certified and too_many])
        early.append((result.exit == 0).mean() if cascade.members and point.certified else 0)
    assert np.sum(breaks, 0).max() <= 3
    assert np.median(early) > 0.5, "a guarantee that is kept by never leaving early shows nothing"


def test_points_run_from_fastest_to_most_careful_and_a_useless_part_is_left_out(trunk):
    pool = simulated(trunk, 5000)
    cascade, points, certification = search(trunk, pool)
    assert [member.name for member in cascade.members] == ["front"]
    assert [(name, p.certified) for name, p in points.items()] == [
        ("fast", False),
        ("balanced", True),
        ("careful", True),
    ]
    fast, balanced, careful = (point.thresholds["delta"] for point in points.values())
    assert fast < balanced < careful < 1
    assert not certification.shortfalls


@pytest.mark.parametrize("images", [300, 1000, 4000])
@pytest.mark.parametrize("asked", [{}, {"max_accuracy_drop": 2}, {"max_error": 3}, {"max_error": 1.5}])
@pytest.mark.parametrize("costs", [MACS_ONLY, CostProfile("launches", 1, 1e-9, 0)], ids=["macs", "launches"])
def test_points_are_ordered_as_their_names_say(trunk, images, asked, costs):
    for seed in range(3):
        _, points, certification = search(trunk, simulated(trunk, images, seed), costs, **asked)
        fast, balanced, careful = points.values()
        times = [certification.proof.cost(rung_of(point)) for point in (fast, balanced, careful)]
        wrong = [certification.outcomes.wrong_answers(point.thresholds, 0) for point in (balanced, careful)]
        assert times == sorted(times) and times[1] <= 1
        assert wrong[1] <= wrong[0] and balanced.certified == careful.certified


def test_a_part_that_does_not_pay_on_the_target_is_left_out(trunk):
    cascade, points, _ = search(trunk, simulated(trunk, 5000), costs=CostProfile("launches", 1, 1e-9, 0))
    assert cascade.members == ()
    assert points["fast"] == points["balanced"]


def test_few_images_leave_the_trunk_s_labels_and_say_how_many_it_takes(trunk):
    _, points, certification = search(trunk, simulated(trunk, 300))
    assert (rung_of(points["balanced"]), points["balanced"].certified) == (ALONE, True)
    assert (points["fast"].thresholds["delta"] < 1, points["fast"].certified) == (True, False)
    message = certification.shortfalls["accuracy"]
    assert "300 validation images certify no useful early exits" in message
    assert "more unlabelled images" in message


def test_no_images_are_asked_for_where_none_would_help(trunk):
    *_, certification = search(trunk, simulated(trunk, 400), max_accuracy_drop=0.0001)
    assert "unlabelled" not in certification.shortfalls["accuracy"]
    certification._forecast.gains[:] = 0
    assert certification._remedy(30) == "a larger --max-accuracy-drop"


def test_unlabelled_images_certify_what_few_labels_cannot(trunk):
    cascade, points, _ = search(trunk, simulated(trunk, 300, unlabelled=6000))
    result, *_ = truth(
        cascade, points["balanced"].thresholds, population := simulated(trunk, 60_000, seed=999)
    )
    assert (result.exit == 0).mean() > 0.5
    assert (result.label != population.logits[TRUNK].argmax(1).numpy()).mean() <= 0.005


def test_certifying_labels_play_no_part_in_choosing_the_plan(trunk):
    pool = simulated(trunk, 2000)
    labels = torch.cat([pool.labels[pool.tuning], pool.labels[pool.tuning.stop :].roll(1)])
    first, second = (search(trunk, p)[0] for p in (pool, replace(pool, labels=labels)))
    assert first.members == second.members
    assert search(trunk, pool)[2].ladder == search(trunk, replace(pool, labels=labels))[2].ladder
    assert torch.equal(first.last.fusion.fusion.weights, second.last.fusion.fusion.weights)


def test_a_rare_class_that_the_front_never_names_keeps_its_recall(trunk):
    """Losing all of it would cost only half a point of accuracy."""
    pool = simulated(trunk, 5000, blind_to=9)
    cascade, points, _ = search(trunk, pool, max_accuracy_drop=2)
    for point in points.values():
        _, right, trunk_right = truth(cascade, point.thresholds, pool)
        rare = pool.labels.numpy() == 9
        assert trunk_right[rare].sum() - right[rare].sum() < 8 < trunk_right[rare].sum() / 2


def test_a_protected_class_loses_no_recall_where_others_do(trunk):
    pool, population = simulated(trunk, 5000), simulated(trunk, 60_000, seed=999)
    cascade, points, _ = search(trunk, pool, protect=["3"], max_accuracy_drop=3)
    _, right, trunk_right = truth(cascade, points["balanced"].thresholds, population)
    change = np.bincount(population.labels, right * 1.0 - trunk_right) / np.bincount(population.labels)
    assert np.delete(change, 3).mean() < -0.005 < change[3] == change.max()


def test_an_error_limit_beyond_the_data_is_not_certified(trunk):
    _, points, certification = search(trunk, simulated(trunk, 300), max_error=0.1)
    assert not points["balanced"].certified
    assert "validation images" in certification.shortfalls["abstention"]


def test_no_budget_declines_nothing(trunk):
    _, points, _ = search(trunk, simulated(trunk, 2000), abstain=0)
    assert {point.thresholds["abstain"] for point in points.values()} == {0}


@pytest.mark.parametrize("drop", [0, 0.1])
def test_a_limit_too_strict_for_the_images_still_offers_a_faster_point(trunk, drop):
    cascade, points, certification = search(trunk, simulated(trunk, 400), max_accuracy_drop=drop)
    assert cascade.members
    assert "More speed takes" in certification.shortfalls["accuracy"]
    assert points["balanced"].thresholds["delta"] == 1


def test_classes_with_too_few_images_are_named_and_an_absent_one_cannot_be_protected(trunk):
    pool = simulated(trunk, 1000, blind_to=9)
    assert search(trunk, pool)[2].unchecked_classes() == [9]
    with pytest.raises(RacError, match="no validation images"):
        search(trunk, replace(pool, labels=pool.labels.clamp_max(8)), protect=["9"])


@pytest.mark.parametrize("abstain", [0, 1, None])
def test_the_model_alone_is_never_said_to_hide_errors(trunk, abstain):
    for seed in range(10):
        *_, certification = search(trunk, simulated(trunk, 300, seed), abstain=abstain, max_accuracy_drop=0.1)
        assert not certification.outcomes.hides_errors(ALONE.thresholds(), certification.budget, 0.001)


def test_the_default_keeps_close_to_max_softmax_s_wrong_answers(trunk):
    pool = simulated(trunk, 20_000)
    cascade, points, certification = search(trunk, pool)
    assert certification.outcomes.hides_errors(Rung(0.3, 0.6).thresholds(), certification.budget, 0.005)
    result, _, _ = truth(cascade, points["balanced"].thresholds, pool)
    found = compare(
        result, first_verdict([SoftmaxGate()(pool.logits[TRUNK])]), pool.labels.numpy(), [0, 1], 0
    )
    assert found.ours.early > 50 and found.ours.wrong <= found.max_softmax.wrong + 0.55
