from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rac_runtime import Result
from rac_runtime.report.ranking import Ranking


def ranking(rows):
    """Each row is a confidence, and whether the guess is right."""
    confidence, right = map(np.array, zip(*rows, strict=True))
    ones = np.ones(len(rows), np.int64)
    return Ranking.of(Result(right.astype(np.int64), ones > 0, confidence.astype(np.float32), 0 * ones), ones)


def test_a_case_worked_by_hand():
    found = ranking([(0.6, False), (0.9, True), (0.7, True), (0.8, False)])
    assert found.coverage.tolist() == [25, 50, 75, 100]
    assert found.risk == pytest.approx([0, 50, 100 / 3, 50])
    assert (found.aurc, found.auroc) == pytest.approx((100 / 3, 75))


@given(st.lists(st.tuples(st.sampled_from([0.1, 0.5, 0.9, 1.0]), st.booleans()), min_size=1), st.randoms())
def test_auroc_counts_pairs_and_the_order_of_ties_does_not_matter(rows, random):
    found, shuffled = ranking(rows), ranking(random.sample(rows, len(rows)))
    pairs = product((c for c, right in rows if right), (c for c, right in rows if not right))
    wins = [50 * (1 + np.sign(a - b)) for a, b in pairs]
    assert found.auroc == (pytest.approx(np.mean(wins)) if wins else None)
    assert found.risk == pytest.approx(shuffled.risk)
    assert found.risk[-1] == pytest.approx(100 * np.mean([not right for _, right in rows]))
