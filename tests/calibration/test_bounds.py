import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rac_calibration.proof.bounds import RISK, allowed_count, classes_that_lose, drop_p, rate_p


@pytest.mark.parametrize(("images", "limit"), [(40, 0.1), (120, 0.03), (60, 0.0)])
def test_the_paired_test_never_passes_too_often_at_any_rate_of_gains(images, limit):
    """Exact: every outcome that passes is summed, with the true drop on the limit."""
    passing = []
    for gains in range(images // 2 + 10):
        losses = 0
        while losses + gains <= images and drop_p(losses, gains, images, limit) <= RISK:
            losses += 1
        passing.append(losses - 1)
    gained = np.arange(len(passing))
    sizes = [
        stats.binom.pmf(gained, images, rate)
        @ stats.binom.cdf(passing, images - gained, (rate + limit) / (1 - rate))
        for rate in np.linspace(0, 0.3, 121)
    ]
    assert 0.03 < max(sizes) <= RISK


def test_the_paired_test_is_nearly_as_tight_as_the_normal_approximation():
    # 160 changes in 4,000 images: the normal bound allows 0.5% - 1.645 * sqrt(160) / 4000, or one net gain.
    assert drop_p(79, 81, 4000, 0.005) <= RISK < drop_p(82, 78, 4000, 0.005)
    assert drop_p(0, 0, 620, 0.005) <= RISK < drop_p(0, 0, 590, 0.005)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(100, 3000))
def test_one_more_loss_is_never_better_evidence(losses, gains, images):
    assert drop_p(losses, gains, images, 0.01) <= drop_p(losses + 1, gains, images, 0.01) + 1e-12


@given(st.integers(20, 5000), st.floats(0.001, 0.5), st.floats(0.001, 0.1))
def test_the_allowed_count_is_the_last_that_passes(images, limit, risk):
    count = allowed_count(images, limit, risk)
    assert rate_p(count, images, limit) <= risk < rate_p(count + 1, images, limit)


@given(st.integers(0, 40), st.integers(200, 3000), st.floats(0.005, 0.1))
def test_rates_are_tested_as_mapie_tests_them(count, images, limit):
    methods = pytest.importorskip("mapie.risk_control.methods")
    expected = methods.compute_hoeffding_bentkus_p_value(
        np.array([(count - 1e-9) / images]).clip(0), images, limit, True
    )
    assert rate_p(count, images, limit) == pytest.approx(float(expected.item()), rel=1e-6)


def test_a_rare_class_that_loses_everything_is_caught_and_noise_is_not():
    assert classes_that_lose(np.array([30, 8, 3]), np.array([22, 0, 0])).tolist() == [False, True, False]
