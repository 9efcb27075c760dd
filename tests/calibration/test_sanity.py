"""Mistakes that would give a bundle as wrong as its inputs are found, and named."""

import shlex

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image
from torch import nn

from rac_calibration.calibrate import calibrate
from rac_calibration.prepare.class_order import better_outputs
from rac_runtime import Preprocessing, RacError
from rac_training.models.weights import load_weights, read_record
from tests.models import SmallNet
from tests.support import labelled_files


class Passed(Exception):
    pass


class Stop:
    def design(self, job):
        raise Passed


def complaint(model, training, validation, **options):
    with pytest.raises((Passed, RacError)) as raised:
        calibrate(model, training, validation, policy=Stop(), **options)
    return str(raised.value)


@pytest.fixture(scope="module")
def check(weights, data):
    record, model = read_record(weights), SmallNet()
    load_weights(model, weights)

    def check(classes=record.classes, expected_accuracy=None, **changes):
        sets = (labelled_files(data / split, classes)[::2] for split in ("train", "test"))
        pixels = replace(record.preprocessing, **changes)
        return complaint(
            model, *sets, classes=classes, preprocessing=pixels, expected_accuracy=expected_accuracy
        )

    check.classes = list(record.classes)
    return check


def test_the_right_settings_pass(check):
    assert check() == ""


def test_two_classes_in_each_other_s_place_give_the_right_order(check):
    swapped = [*check.classes[:-2], check.classes[-1], check.classes[-2]]
    message = check(swapped)
    assert "class order is probably wrong" in message
    assert f"--classes {shlex.quote(','.join(check.classes))}" in message


def test_a_wrong_normalisation_is_named_with_one_that_works(check):
    message = check(mean=(0.0,) * 3, std=(1.0,) * 3)
    assert "with --mean 0.2" in message
    assert "normalisation is probably wrong" in message


def test_a_wrong_normalisation_and_class_order_are_named_together(check):
    message = check(check.classes[::-1], mean=(0.0,) * 3, std=(1.0,) * 3)
    assert "with --mean 0.2" in message
    assert f"--classes {','.join(check.classes)}: its normalisation and class order are" in message


def test_a_wrong_size_is_named_and_may_be_insisted_on(check):
    message = check(height=64, width=64)
    assert "with --size 28: its size is probably wrong" in message
    stated = float(message.rpartition("--expect-accuracy ")[2].rstrip(")"))
    assert check(height=64, width=64, expected_accuracy=stated) == ""


def test_a_model_under_its_stated_accuracy_is_stopped(check):
    assert "and you expect 95%" in check(expected_accuracy=95)


class BlueOrRed(nn.Module):
    """Trained on OpenCV's order: class 0 is blue, class 1 is red and class 2 is green."""

    def forward(self, x):
        return x.mean((2, 3))[:, [0, 2, 1]]


def test_a_model_that_takes_bgr_is_found_out_and_then_works():
    random, colours = np.random.default_rng(0), np.array([[0, 0, 99], [99, 60, 0], [30, 99, 0]])
    samples = [
        ((colours[n % 3] + random.integers(0, 99, (8, 8, 3))).astype(np.uint8), n % 3) for n in range(120)
    ]
    samples = [sample for sample in samples if sample[1]] + samples[:1]
    pixels = Preprocessing(8, 8, (0.5,) * 3, (0.5,) * 3)
    message = complaint(BlueOrRed(), samples[40:], samples[:40], preprocessing=pixels)
    assert "100% with --bgr: its channel order" in message
    assert complaint(BlueOrRed(), samples[40:], samples[:40], preprocessing=replace(pixels, bgr=True)) == ""


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return self.read(x)


HALVES = Preprocessing(8, 8, (0.5,) * 3, (0.5,) * 3)


def advice_on_tints(read, classes="a,b,c", noise=6, **changes):
    """Each class has a tint of its own, and a bright pixel at its own place in the first row."""
    random, labels = np.random.default_rng(0), np.arange(300) % len(classes.split(","))
    tints, row = (128 + 20 * np.eye(3)[labels] + random.normal(0, noise, (300, 3)) for _ in range(2))
    pixels = tints[:, None, None] + random.normal(0, 20, (300, 8, 8, 3))
    pixels[:, 0, :3] = row[..., None]
    names = np.array(["a", "b", "c"])[labels].tolist()
    samples = list(zip(pixels.clip(0, 255).astype(np.uint8), names, strict=True))
    options = {"classes": classes.split(","), "preprocessing": replace(HALVES, **changes)}
    return complaint(Reader(read), samples[:6], samples[6:], **options)


def mostly_by_bgr_tint(x):
    return x.mean((2, 3)).flip(1) + 0.6 * x[:, :, 0, :3].mean(1)


@pytest.mark.parametrize(
    ("classes", "advice"),
    [
        ("a,b,c", "% with --bgr: its channel order is probably wrong (if"),
        ("c,b,a", "% with --bgr --classes a,b,c: its channel order and class order are"),
        ("b,a,c", "% with --bgr --classes a,b,c: its channel order and class order are"),
    ],
)
def test_swapped_channels_are_not_taken_for_swapped_classes(classes, advice):
    assert advice in advice_on_tints(mostly_by_bgr_tint, classes)
    assert advice_on_tints(mostly_by_bgr_tint, bgr=True) == ""


def test_two_explanations_that_do_equally_well_are_both_given():
    message = advice_on_tints(lambda x: x.mean((2, 3)).flip(1), noise=0)
    assert "100% with --bgr" in message
    assert "100% with --classes c,b,a" in message


@pytest.mark.parametrize("squash", [nn.Identity(), torch.sigmoid])
def test_a_reversed_one_output_model_is_given_the_class_order_though_it_is_weak(squash):
    message = advice_on_tints(lambda x: squash(x[:, 0, 0, :1] - x[:, 0, 0, 1:2]), "a,b", noise=24)
    assert "% with --classes b,a: its class order is probably wrong" in message


def test_classes_are_found_among_spare_outputs():
    def scores(x):
        return torch.cat([x[:, 0, 0, :1] - 9, x[:, 0, 0, :3], x[:, 0, 0, :2] - 9], 1)

    assert "100% with --classes _,a,b,c" in advice_on_tints(scores, noise=1)


def test_a_model_that_always_names_the_commonest_class_is_stopped():
    random = np.random.default_rng(0)
    samples = [
        (random.integers(0, 99, (8, 8, 3), np.uint8) + np.uint8([0, 0, 150]), n % 10 == 0) for n in range(200)
    ]
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].weight.data[:], model[1].bias.data[:] = 0, torch.tensor([3, -3])
    message = complaint(
        model, samples[:100], samples[100:], preprocessing=Preprocessing(8, 8, (0.5,) * 3, (0.5,) * 3)
    )
    assert "gets 90% of the validation images right, and guessing gets 90%" in message


def test_a_model_with_a_built_in_size_says_which():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 2))
    samples = [(np.zeros((8, 8, 3), np.uint8), 0)] * 20
    message = complaint(model, samples, samples, preprocessing=Preprocessing(32, 32, (0.5,) * 3, (0.5,) * 3))
    assert "It runs at size 28, with one value in mean and std" in message


@given(st.sampled_from([2, 10, 100, 1000]), st.floats(0.1, 0.95), st.integers(0, 999))
def test_a_weak_or_biased_model_is_not_taken_for_a_misordered_one(classes, accuracy, seed):
    torch.manual_seed(seed)
    labels = torch.multinomial(torch.rand(classes) ** 3, 1000, replacement=True)
    guesses = torch.multinomial(torch.rand(classes) ** 8, 1000, replacement=True)
    guesses = torch.where(torch.rand(1000) < accuracy, labels, guesses)
    assert better_outputs(labels.numpy(), guesses.numpy(), list(range(classes))) is None


def test_a_model_that_was_trained_with_alpha_dropped_is_told_its_background(weights, data):
    def cut_out(path):
        grey = np.asarray(Image.open(path).convert("L"))
        return Image.fromarray(np.dstack([grey, np.uint8(255) * (grey > 0)]))

    record, model = read_record(weights), SmallNet()
    load_weights(model, weights)
    sets = ([(cut_out(p), y) for p, y in labelled_files(data / s)[::5]] for s in ("train", "test"))
    message = complaint(model, *sets, classes=record.classes, preprocessing=record.preprocessing)
    assert "with --background 0,0,0: its background is probably wrong" in message


def test_a_class_that_is_missing_from_the_data_is_not_taken_for_a_spare_output(weights, data):
    record, model = read_record(weights), SmallNet()
    load_weights(model, weights)
    sets = ([(p, y) for p, y in labelled_files(data / s)[::5] if y < 9] for s in ("train", "test"))
    message = complaint(model, *sets, classes=record.classes[:9], preprocessing=record.preprocessing)
    assert "has 10 outputs, and there are 9 classes" in message
