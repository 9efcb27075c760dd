import numpy as np
import pytest

from rac_runtime import Result
from rac_runtime.format.figures import Quality
from rac_runtime.quality import compare, quality_table


def result(label, decided, confidence, exits):
    return Result(np.array(label), np.array(decided, bool), np.array(confidence), np.array(exits))


def test_figures_by_hand():
    # The trunk is right on the first three. We decline one of those and one of its two errors.
    whole = result([0, 0, 0, 1, 1], [1] * 5, [0.9, 0.8, 0.6, 0.7, 0.5], [0] * 5)
    ours = result([0, 1, 0, 1, 0], [1, 1, 0, 0, 1], [0.5] * 5, [0, 0, 0, 1, 0])
    comparison = compare(ours, whole, np.zeros(5, int), [0.5, 1.0], 7)
    third = pytest.approx(100 / 3)
    assert comparison.ours == Quality(60, 40, 40, 20, third, 50, 80, pytest.approx(0.6))
    assert comparison.max_softmax == Quality(60, 40, 60, 0, third, 100, 0, 1)
    assert comparison.whole == Quality(60, 60, 0, 40, 0, 0, 0, 1)
    assert comparison.exit_shares == [80, 20]


def test_a_trunk_with_no_errors_has_no_tnr():
    perfect = result([0, 0], [1, 1], [0.9, 0.9], [0, 0])
    comparison = compare(perfect, perfect, np.zeros(2, int), [1.0], 0)
    assert comparison.ours.tnr is None
    assert "-" in quality_table(comparison).splitlines()[1].split()
