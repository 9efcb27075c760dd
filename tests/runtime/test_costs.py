import pytest
from hypothesis import given
from hypothesis import strategies as st

from rac_runtime.costs import CostProfile, Work

WORKS = [Work(2, 4e6, 2e4), Work(2, 2e7, 3e5), Work(3, 1e8, 2e6), Work(1, 3e8, 1.5e7)]


@given(st.floats(0, 1e-4), st.floats(1e-13, 1e-10), st.floats(0, 1e-9))
def test_a_device_s_rates_are_recovered_from_its_times(per_part, per_mac, per_weight):
    device = CostProfile("device", per_part, per_mac, per_weight)
    fitted = CostProfile.fitted("device", WORKS, [device.seconds(work) for work in WORKS])
    unseen = Work(4, 5e7, 1e7)
    assert fitted.seconds(unseen) == pytest.approx(device.seconds(unseen), rel=1e-4)


def test_times_that_fall_with_work_give_no_negative_rate():
    fitted = CostProfile.fitted("device", WORKS, [4e-4, 3e-4, 2e-4, 1e-4])
    assert min(fitted.per_part, fitted.per_mac, fitted.per_weight) >= 0
