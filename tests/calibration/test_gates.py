import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rac_calibration.parts.fused_gates import ExitGate, LastGate
from rac_calibration.parts.fusion import Fusion, OpenFusion
from rac_calibration.parts.gates import EarlyGate, FinalGate, first_verdict
from rac_runtime.format.verdicts import Action


def decide(banks, trunk, delta):
    early = EarlyGate(Fusion(torch.linspace(0.2, 1, len(banks))))
    final = FinalGate(Fusion(torch.ones(len(banks) + 1)))
    return first_verdict([early(*banks, torch.tensor([delta])), final(trunk, *banks)])


def algorithm_3(banks, trunk, delta):
    """For one image, as the paper writes it: the class or None, and the exit."""
    classes = {int(bank.argmax()) for bank in banks}
    if len(classes) > 1:
        return None, 0
    (agreed,) = classes
    if all(bank.sigmoid().max() > delta for bank in banks):
        return agreed, 0
    return (agreed if int(trunk.argmax()) == agreed else None), 1


@given(st.integers(0, 10_000), st.integers(2, 4), st.integers(2, 5), st.floats(0, 1))
def test_gates_follow_algorithm_3(seed, bank_count, classes, delta):
    torch.manual_seed(seed)
    *banks, trunk = 2 * torch.randn(40, classes) + torch.randn(bank_count + 1, 40, classes)
    result = decide(banks, trunk, delta)
    actual = [(label if decided else None, stage) for label, decided, _, stage in zip(*result, strict=True)]
    assert actual == [algorithm_3([bank[i] for bank in banks], trunk[i], delta) for i in range(40)]
    assert ((result.confidence >= 0) & (result.confidence <= 1)).all()


@pytest.mark.parametrize(("delta", "stage"), [(0.49, 0), (0.5, 1)])
def test_confidence_must_be_strictly_above_delta(delta, stage):
    even_odds = torch.tensor([[0.0, -5.0]])
    assert decide([even_odds, even_odds], even_odds, delta).exit.tolist() == [stage]


@pytest.mark.parametrize("broken", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 2])
def test_a_score_that_is_no_number_gives_no_decision(broken, place):
    scores = torch.tensor([[[1.0, -5.0]]]).repeat(3, 1, 1)
    scores[place, 0, 0] = broken
    result = decide(list(scores[:2]), scores[2], 0.9)
    assert (result.decided.tolist(), result.confidence.tolist()) == ([False], [0.0])


def test_fusion_finds_the_temperature_and_ignores_noise():
    torch.manual_seed(0)
    true_logits = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(true_logits.softmax(1), 1)[:, 0]
    fusion = Fusion.fitted([4 * true_logits, torch.randn(5000, 4)], labels)
    signal, noise = fusion.weights.flatten().tolist()
    assert signal == pytest.approx(0.25, abs=0.02)
    assert 0 < noise < 0.1  # from 0.5; the pull towards the mean keeps it above zero


def test_small_logits_lower_the_confidence_where_a_softmax_sees_no_difference():
    torch.manual_seed(0)
    labels = torch.arange(500) % 10
    logits = 5 * torch.eye(10)[labels] + 2 * torch.randn(500, 10)
    fusion = OpenFusion.fitted([logits], labels)
    assert 0.01 < 1 - fusion(logits[:, None])[1].mean() < 0.021
    strong, weak = torch.zeros(2, 1, 1, 10)
    strong[..., :2], weak[..., :2] = 9, 2
    assert fusion(weak)[1] < 0.9 < 0.99 < fusion(strong)[1]
    torch.testing.assert_close(fusion(weak + 500)[1], fusion(weak)[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_fused_gates_never_answer_on_scores_that_are_not_numbers(broken):
    fusion, sound = OpenFusion(Fusion(torch.ones(2)), -5.0), 9 * torch.eye(4)[:1]
    faulty, threshold = sound.index_fill(1, torch.tensor([2]), broken), torch.tensor([0.5])
    for gate in (ExitGate(fusion, torch.ones(4)), LastGate(fusion, torch.ones(4))):
        assert gate(sound, sound, threshold, threshold)[0, 0] == Action.ANSWER
        assert gate(sound, faulty, threshold, 0 * threshold)[0, 0] == Action.NO_DECISION
