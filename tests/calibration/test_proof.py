"""The guarantee, on thousands of simulated validation sets whose true rates lie just past each limit.

Every certificate that these draws earn is therefore false. A sound proof gives few, and a tight one some.
"""

import numpy as np
import pytest
from scipy import stats

from rac_calibration.proof import points
from rac_calibration.proof.bounds import RISK
from rac_calibration.proof.outcomes import BrokenTarget, Outcomes
from rac_calibration.proof.points import ALONE, Proof, rung_of
from rac_runtime import Result
from rac_runtime.format.record import Ladder, Limits, Rung

DRAWS = 2000
# A proof whose risk is RISK stays under this count 999 times in 1,000.
MOST_FALSE = stats.binom.isf(0.001, DRAWS, RISK)
DELTAS = (0.9, 0.8, 0.7, 0.6, 0.5)
LIMIT = 0.02


def ladder(by_agreement=False):
    return Ladder(tuple(Rung(delta, 1.0, by_agreement) for delta in DELTAS), DELTAS[2], (), (0.1, 1.1))


def drawn(seed, images, lost, gained=0.0, unlabelled=0, exact=True, wrong=0.1, lucky=0):
    """Each rung loses and gains images of its own, so each is a fresh chance to pass by luck.

    Confidence is uniform, and says nothing of who is right. The `lucky` tuning images are never lost.
    """
    random, count = np.random.default_rng(seed), lucky + images + unlabelled
    labels = random.integers(2, size=count)
    model_right, chosen_on = random.random(count) >= wrong, np.arange(count) < lucky
    model = Result(labels ^ ~model_right, labels >= 0, random.random(count, np.float32), 0 * labels)

    def decide(thresholds):
        if thresholds["delta"] == 1 and exact:
            return model
        luck = np.random.default_rng([seed, round(10 * thresholds["delta"])])
        changed = luck.random(count) < np.where(model_right, lost / (1 - wrong), gained / wrong)
        return model._replace(
            label=model.label ^ (changed & ~chosen_on), confidence=luck.random(count, np.float32)
        )

    return Outcomes(decide, model, labels[: lucky + images], 2, lucky, exact)


@pytest.fixture(autouse=True)
def only_the_proof(monkeypatch):
    """These checks can only hold a point back, so they would hide a bound that is too loose."""
    monkeypatch.setattr(Outcomes, "keeps_classes", lambda *_: True)
    monkeypatch.setattr(Outcomes, "hides_errors", lambda *_: False)


def false_certificates(by_agreement=False, **world):
    def one(seed):
        outcomes = drawn(seed, **world)
        try:
            found = Proof(ladder(by_agreement), outcomes, Limits(100 * LIMIT), 0.05).run().points.values()
        except BrokenTarget:
            return False
        return any(p.certified and not (outcomes.exact and rung_of(p) == ALONE) for p in found)

    return sum(map(one, range(DRAWS)))


PAST = LIMIT * 1.001
WORLDS = {
    "losses alone": {"images": 500, "lost": PAST},
    "losses and gains": {"images": 500, "lost": 0.03 + PAST, "gained": 0.03},
    "lucky tuning images": {"images": 500, "lost": PAST, "lucky": 200},
    "a narrow trunk": {"images": 500, "lost": 0.01 + PAST, "gained": 0.01, "exact": False},
    "unlabelled images": {"images": 50, "unlabelled": 950, "lost": PAST, "by_agreement": True},
}


@pytest.mark.parametrize("world", WORLDS.values(), ids=WORLDS)
def test_a_drop_past_the_limit_is_certified_within_the_risk(world):
    assert DRAWS * RISK / 3 < false_certificates(**world) <= MOST_FALSE


def test_these_draws_catch_a_proof_that_goes_on_after_a_failure(monkeypatch):
    monkeypatch.setattr(points, "takewhile", filter)
    assert false_certificates(**WORLDS["losses alone"]) > MOST_FALSE


def test_these_draws_catch_a_bound_with_twice_the_risk(monkeypatch):
    monkeypatch.setattr(points, "RISK", 2 * RISK)
    assert false_certificates(**WORLDS["losses and gains"]) > MOST_FALSE


def test_a_drop_well_within_the_limit_is_certified():
    proofs = (Proof(ladder(), drawn(seed, 500, LIMIT / 10), Limits(100 * LIMIT), 0.05) for seed in range(200))
    assert (
        np.mean([proof.run().points["balanced"].thresholds["delta"] == DELTAS[-1] for proof in proofs]) > 0.8
    )


def test_no_rung_that_might_be_taken_breaks_the_budget_beyond_the_risk():
    """With a uniform confidence, a threshold is itself the share of new images that it declines."""
    broken = 0
    for seed in range(DRAWS):
        proof = Proof(ladder(), drawn(seed, 1000, 0), Limits(100 * LIMIT), 0.05)
        broken += max(proof._cutoffs(rung).thresholds[0] for rung in (ALONE, *ladder().rungs)) > 0.05
    assert DRAWS * RISK / 3 < broken <= MOST_FALSE


def test_an_error_past_the_limit_is_certified_within_the_risk():
    limits = Limits(100 * LIMIT, max_error=30)
    proofs = (Proof(ladder(), drawn(seed, 1000, 0, wrong=0.3003), limits, 0) for seed in range(DRAWS))
    false = sum(any(point.certified for point in proof.run().points.values()) for proof in proofs)
    assert DRAWS * RISK / 3 < false <= MOST_FALSE
