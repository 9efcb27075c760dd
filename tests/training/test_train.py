import itertools
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rac_benchmarks.demo import write_images
from rac_runtime import Preprocessing
from rac_training import loop
from rac_training import train as trunk
from rac_training.cli import main
from rac_training.data import holdout
from rac_training.data.augmentation import augment
from rac_training.data.datasets import Labelled
from rac_training.data.sensor_depth import with_depth
from rac_training.loop import Checkpoint
from rac_training.models.weights import read_record
from rac_training.options import as_options, colour
from tests.image_files import png, tiff
from tests.models import random_images
from tests.support import error_of, invoke, labelled_files, succeeds


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "data", per_class=6)
    return tmp_path / "data" / "train"


def options(folder, model="vgg16"):
    return ["--model", model, "--width", 2, "--size", 16, "--batch", 16, "--epochs", 2, "--data", folder]


@pytest.mark.parametrize("model", ["vgg16", "ResNet-18", "resnet34"])
def test_training_never_sees_the_recorded_slice_even_as_copies(folder, tmp_path, model, monkeypatch):
    for path in list(folder.rglob("*.png")):
        shutil.copy(path, path.with_name(f"copy of {path.name}"))
    trained_on, train = [], trunk._train
    monkeypatch.setattr(
        trunk,
        "_train",
        lambda *arguments: trained_on.extend(arguments[1].pixels().numpy()) or train(*arguments),
    )
    succeeds(main, *options(folder, model), "-o", tmp_path / "w.safetensors")
    record = read_record(tmp_path / "w.safetensors")
    training, validation = holdout.split(labelled_files(folder, record.classes), record.held_out)
    assert (len(training), len(validation)) == (100, 20)
    expected = [record.preprocessing.prepare(path) for path, _ in training]
    assert sorted(image.tobytes() for image in trained_on) == sorted(image.tobytes() for image in expected)


def test_an_interrupted_job_resumes_to_the_same_weights(folder, tmp_path, monkeypatch):
    succeeds(main, *options(folder), "-o", tmp_path / "unbroken.safetensors")
    save, output, saved = Checkpoint.save, tmp_path / "resumed.safetensors", []

    def save_and_stop(self, model, optimiser, epochs_done):
        save(self, model, optimiser, epochs_done)
        saved.append(epochs_done)
        if epochs_done == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    assert invoke(main, *options(folder), "-o", output).exit_code == 1
    assert not output.exists()
    assert "other settings" in error_of(main, *options(folder), "--seed", 5, "-o", output)
    succeeds(main, *options(folder), "-o", output)
    assert saved == [1, 2]
    assert output.read_bytes() == (tmp_path / "unbroken.safetensors").read_bytes()
    assert not list(tmp_path.glob("*.resume"))


def test_someone_else_s_file_is_not_replaced(folder, tmp_path):
    (tmp_path / "w.safetensors").write_text("mine")
    assert "did not write it" in error_of(main, *options(folder), "-o", tmp_path / "w.safetensors")
    assert (tmp_path / "w.safetensors").read_text() == "mine"


def test_an_empty_class_is_named(folder, tmp_path):
    (folder / "hats").mkdir()
    assert "hats has no images" in error_of(main, *options(folder), "-o", tmp_path / "w.safetensors")


@pytest.mark.no_gpu
def test_no_gpu_is_an_error(folder, tmp_path):
    assert "no CUDA GPU" in error_of(
        main, *options(folder), "--device", "cuda", "-o", tmp_path / "w.safetensors"
    )


@pytest.mark.gpu
def test_training_on_a_gpu_learns(data, tmp_path):
    recipe = ["--model", "resnet18", "--width", 16, "--epochs", 6, "--batch", 32, "--device", "cuda"]
    output = succeeds(main, *recipe, "--data", data / "train", "-o", tmp_path / "w.safetensors").stdout
    assert float(output.rpartition(": ")[2].partition("%")[0]) > 60


@given(st.integers(0, 999), st.booleans())
def test_augmenting_only_shifts_and_mirrors(seed, flip):
    torch.manual_seed(seed)
    (image,) = images = random_images(1, seed)
    windows = [image[top : top + 6, left : left + 6] for top in range(3) for left in range(3)]
    windows += [window.flip(1) for window in windows if flip]
    centre = augment(images, flip)[0, 1:7, 1:7]
    assert any(torch.equal(centre, window) for window in windows)


def test_a_job_that_runs_out_of_time_ends_with_its_rate_near_zero(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(loop.time, "monotonic", lambda: next(clock))
    model, rates = torch.nn.Linear(1, 1), []
    optimiser = torch.optim.SGD(model.parameters(), 1.0)

    def loss_of(batch):
        rates.append(optimiser.param_groups[0]["lr"])
        return model(batch).sum()

    batches = [torch.zeros(1)] * 100
    done = loop.fit(
        model, optimiser, lambda _: batches, loss_of, epochs=10, steps_per_epoch=100, title="", seconds=50
    )
    assert done == len(rates) / 1000 <= 0.05
    assert rates[-1] < 0.05 < 0.9 < max(rates)


def test_a_pretrained_model_s_own_normalisation_is_recorded(data, tmp_path):
    options = ["--model", "resnet18", "--width", 4, "--size", 8, "--epochs", 1, "--data", data / "test"]
    succeeds(main, *options, "--mean", ".5", "--std", ".25", "--crop", 0.9, "-o", tmp_path / "a.safetensors")
    assert read_record(tmp_path / "a.safetensors").preprocessing == Preprocessing(8, 8, (0.5,), (0.25,), 0.9)
    assert "mean and std need" in error_of(main, *options, "--mean", ".5", "-o", tmp_path / "b.safetensors")


def deepen(paths, bits):
    for path in paths:
        path.write_bytes(png(np.asarray(Image.open(path).convert("L"), np.uint16) << (bits - 8), 16))


def test_12_bit_values_in_16_bit_files_train_as_their_8_bit_pictures_do(folder, tmp_path):
    def trained():
        output = tmp_path / "w.safetensors"
        said = succeeds(main, *options(folder), "--epochs", 1, "-o", output).stderr
        pixels = read_record(output).preprocessing
        return pixels, said, [pixels.prepare(path) for path in sorted(folder.rglob("*.png"))]

    plain, _, expected = trained()
    deepen(folder.rglob("*.png"), 12)
    deep, said, seen = trained()
    assert (plain.depth, deep.depth, "--depth 12" in said) == (None, 12, True)
    assert deep.mean == pytest.approx(plain.mean, abs=0.03)
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize(
    ("content", "depth"),
    [
        (png(np.pad([[65535]], 14, constant_values=4000), 16), 12),
        (png(np.full((4, 4, 3), 60000), 16), 16),
        (png(np.full((4, 4, 3), 4000), 16), None),
        (tiff(np.full((4, 4), 4000), 16, most=4095), None),
        (tiff(np.full((4, 4), 4000), 16, signed=True), None),
    ],
    ids=["stuck-pixel", "full-range-colour", "dark-colour", "stated", "signed"],
)
def test_the_depth_is_found_from_the_values_that_tell_it(tmp_path, content, depth):
    (tmp_path / "image").write_bytes(content)
    samples = Labelled([(tmp_path / "image", 0)], ["a"])
    assert with_depth(Preprocessing(4, 4, (0.5,), (0.5,)), samples).depth == depth


def test_files_of_two_depths_are_asked_about(folder, tmp_path):
    first, *others = sorted(folder.rglob("*.png"))
    deepen([first], 16), deepen(others, 12)
    arguments = [*options(folder), "--epochs", 1, "-o", tmp_path / "w.safetensors"]
    assert "59 of 60 files stay under a sixteenth" in error_of(main, *arguments)
    result = invoke(main, *arguments, "--depth", 12)
    assert (result.exit_code, result.stderr.count("Error"), str(first) in result.stderr) == (3, 1, True)
    succeeds(main, *arguments, "--allow-dark", "--background", "black")
    recorded = as_options(read_record(tmp_path / "w.safetensors").preprocessing)
    assert recorded.endswith("--background 0,0,0 --depth 16 --allow-dark")


@pytest.mark.parametrize("text", ["grey", "Gray", "#808080", "128", "128,128,128", "(128, 128, 128)"])
def test_a_background_is_typed_in_any_usual_way(text):
    assert colour(text) == (128, 128, 128)


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("000080", ["'#000080'", "as 80"]),
        ("080", ["'#080'", "as 80"]),
        ("ff0000", ["'#ff0000'"]),
        ("1,1,1", ["255,255,255", "'#010101'"]),
        ("1", ["255,255,255", "'#010101'"]),
        ("(1, 0, 0)", ["255,0,0", "'#010000'"]),
    ],
)
def test_an_ambiguous_background_is_refused_with_its_spellings(folder, tmp_path, text, spellings):
    message = error_of(main, *options(folder), "--background", text, "-o", tmp_path / "w.safetensors")
    assert all(spelling in message for spelling in spellings)


def test_backgrounds_near_black_can_still_be_given():
    assert [colour(text) for text in ("0", "000000", "#010101")] == [(0, 0, 0), (0, 0, 0), (1, 1, 1)]


@pytest.mark.parametrize("text", ["0.5,0.5,0.5", "300", "1,2", "#00000000", "clear", ""])
def test_any_other_background_is_refused(folder, tmp_path, text):
    assert "background" in error_of(
        main, *options(folder), "--background", text, "-o", tmp_path / "w.safetensors"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' names are always Unicode")
def test_class_folders_whose_names_are_not_utf_8_stay_apart(folder, tmp_path):
    for old, new in (("bag", b"caf\xe8"), ("coat", b"caf\xe9")):
        (folder / old).rename(folder / os.fsdecode(new))
    succeeds(main, *options(folder), "--epochs", 1, "-o", tmp_path / "w.safetensors")
    classes = read_record(tmp_path / "w.safetensors").classes
    assert classes[1:3] == (r"caf\xe8", r"caf\xe9")
    assert {label for path, label in labelled_files(folder, classes) if "\udce9" in str(path)} == {2}
