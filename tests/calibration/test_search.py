from rac_calibration.search import BankSetting, Targets, choose
from rac_runtime.format.figures import Quality


def setting(ops, fnr=5.0, tnr=55.0, wrong=4.0, correct=85.0):
    return BankSetting((1, 2), 16, 0.5, Quality(90.0, correct, 10.0, wrong, fnr, tnr, 90.0, ops))


def chosen(*settings, right=4600, wrong=400):
    best, standing = choose(settings, Targets(), right, wrong)
    return settings.index(best), standing


def test_the_cheapest_that_meets_every_target_wins():
    misses = setting(0.4, fnr=12), setting(0.4, tnr=30), setting(0.4, wrong=6)
    assert chosen(setting(0.8), setting(0.7), *misses) == (1, "met")


def test_a_narrow_pass_loses_to_a_clear_one():
    assert chosen(setting(0.5, tnr=44), setting(0.5, fnr=9.8), setting(0.7)) == (2, "met")


def test_the_margin_widens_with_the_number_of_settings_tried():
    lucky, clear, others = setting(0.5, tnr=49), setting(0.7), [setting(0.4, tnr=30)] * 1000
    assert chosen(lucky, clear) == (0, "met")
    assert chosen(lucky, clear, *others) == (1, "met")
    assert chosen(lucky, *others) == (0, "probably met")


def test_right_answers_outweigh_a_tiny_saving():
    assert chosen(setting(0.700), setting(0.705, correct=87), setting(0.8, correct=90)) == (1, "met")


def test_the_margin_goes_before_the_cost_rises():
    assert chosen(setting(0.9, tnr=45), setting(0.6, tnr=44)) == (1, "met without a margin")


def test_the_nearest_is_taken_and_called_a_miss():
    assert chosen(setting(0.5, fnr=30), setting(0.9, fnr=15)) == (1, "missed")


def test_a_trunk_with_no_errors_has_no_tnr_to_meet():
    assert chosen(setting(0.5, tnr=None, wrong=1), setting(0.7, tnr=None, wrong=0), wrong=0) == (1, "met")
