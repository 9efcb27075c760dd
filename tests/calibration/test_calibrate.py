import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from msgspec.structs import replace
from PIL import Image
from torch import nn

from rac_calibration.calibrate import calibrate
from rac_calibration.cli import main
from rac_calibration.prepare.saved_steps import locked
from rac_calibration.rac import RacPolicy
from rac_calibration.run import Run
from rac_export.export import export
from rac_runtime import Classifier, Preprocessing, RacError
from rac_runtime.quality import measure
from rac_training.data.datasets import Labelled
from rac_training.models.weights import load_weights, read_record
from tests.conftest import MODEL
from tests.models import PIXELS, SmallNet
from tests.support import contents, error_of, labelled_files, succeeds


@pytest.fixture
def foreign(weights, data, tmp_path):
    """The options for the same weights as another tool would save them."""
    torch.save({"state_dict": safetensors.torch.load_file(weights)}, tmp_path / "model.pt")
    pixels = read_record(weights).preprocessing
    return {
        "--model": MODEL,
        "--weights": tmp_path / "model.pt",
        "--data": data / "train",
        "--val": data / "test",
        "--size": "16x16",
        "--mean": str(list(pixels.mean)),
        "--std": ",".join(map(str, pixels.std)),
        "-o": tmp_path / "run",
    }


def flags(options):
    return [word for pair in options.items() if pair[1] is not None for word in pair]


def test_automatic_settings_end_in_the_table(foreign, tmp_path):
    output = succeeds(main, *flags(foreign), "--policy", "rac").stdout
    for heading in ("correct", "no decision", "wrong", "FNR", "TNR", "early", "OPS", "added parameters"):
        assert heading in output
    quality = Run.load(foreign["-o"]).comparison
    assert f"{quality.max_softmax.tnr:.2f}%" in output.partition("max-softmax")[2]
    assert quality.ours.ops < 1
    assert quality.ours.wrong < quality.whole.wrong
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "run"]


def test_given_settings_are_kept_and_the_held_out_slice_is_used(run):
    record = run.manifest.calibration
    assert (record.layers, record.k, record.delta) == ((3, 4, 6), 8, 0.6)
    assert (record.training_images, run.comparison.images) == (1200, 300)
    assert run.comparison.added_parameters == 10 * 8 * (64 + 16 + 16) + 30
    assert run.evidence["relevance_4"].shape == (10, 16)


def test_the_table_describes_the_stored_plan(run):
    whole = run.manifest.whole
    trunk_labels = run.values(whole, run.images)["verdict"][:, 1].numpy()
    exit_ops = run.manifest.plan.exit_ops(whole)
    actual, reported = (
        measure(run.decide(run.images), run.labels, trunk_labels, exit_ops),
        run.comparison.ours,
    )
    for name in ("accuracy", "wrong", "fnr", "early"):
        assert getattr(actual, name) == pytest.approx(getattr(reported, name), abs=0.5)
    assert actual.ops == pytest.approx(reported.ops, abs=0.005)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"--val": None}, "--val is required, with images that the model never trained on"),
        ({"--model": None}, "--model is required"),
        ({"--model": "vgg16"}, "do not fit the model"),
        ({"--model": "nowhere.py:net"}, "no model file"),
        ({"--model": "tests.models:Absent"}, "has no attribute 'Absent'"),
        ({"--weights": "nowhere.pt"}, "no weights file"),
        ({"--data": "nowhere"}, "no file or folder nowhere"),
        ({"--std": None}, "give --std"),
        ({"--mean": "120,120,120"}, "divide them by 255"),
        ({"--mean": "red"}, "not a list of floats"),
        ({"--layers": "3"}, "at least two validation layers"),
        ({"--layers": "3,99"}, "layer 99"),
        (
            {"--classes": "trouser,t-shirt,sneaker,shirt,sandal,pullover,dress,coat,bag,ankle-boot"},
            "class order",
        ),
    ],
)
def test_bad_input_names_its_cause_and_keeps_the_earlier_run(foreign, run_folder, change, cause):
    shutil.copytree(run_folder, foreign["-o"])
    assert cause in error_of(main, *flags(foreign | change))
    assert contents(foreign["-o"]) == contents(run_folder)


def test_validation_images_that_are_training_images_are_refused(foreign):
    assert "training images too" in error_of(main, *flags(foreign | {"--val": foreign["--data"]}))


def test_weights_never_name_code_to_run(weights, data, tmp_path):
    assert "--model is required" in error_of(
        main, "--weights", weights, "--data", data / "train", "-o", tmp_path
    )


class Pictures(torch.utils.data.Dataset):
    def __init__(self, samples, convert):
        self.samples, self.convert = samples, convert

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with Image.open(path) as image:
            return self.convert(image), torch.tensor(label)


class Grey(SmallNet):
    def forward(self, x):
        return nn.functional.log_softmax(super().forward(x.expand(-1, 3, -1, -1)), 1)


def test_a_grey_module_and_datasets_go_to_a_bundle_through_python(weights, data, images, expected, tmp_path):
    record, model = read_record(weights), Grey()
    load_weights(model, weights)
    grey = Preprocessing(16, 16, record.preprocessing.mean[:1], record.preprocessing.std[:1])
    sets = [
        Pictures(labelled_files(data / s, record.classes)[::2], Image.Image.copy) for s in ("train", "test")
    ]
    run = calibrate(
        model, *sets, classes=record.classes, preprocessing=grey, policy=RacPolicy((5, 6), 64, 1.0)
    )
    export(run, tmp_path / "bundle")
    with Classifier(tmp_path / "bundle") as classifier:
        assert (classifier.classify(images).label == expected.label).mean() > 0.7


def test_a_dataset_of_float_tensors_is_refused(run, data):
    floats = Pictures(labelled_files(data / "test", run.manifest.classes), lambda _: torch.rand(3, 16, 16))
    with pytest.raises(RacError, match="must be uint8"):
        calibrate(
            SmallNet(), floats, floats, classes=run.manifest.classes, preprocessing=run.manifest.preprocessing
        )


def test_a_folder_to_resume_from_is_locked_before_anything_in_it_is_touched(run, tmp_path):
    samples, pixels = (
        list(zip(run.images, run.labels, strict=True)),
        tmp_path / "rac-calibrate-pixels/training",
    )
    pixels.parent.mkdir()
    pixels.write_text("in use")
    with locked(tmp_path), pytest.raises(RacError, match="another calibration"):
        calibrate(SmallNet(), samples, samples, preprocessing=run.manifest.preprocessing, resume=tmp_path)
    assert pixels.read_text() == "in use"


def test_a_run_records_the_depth_found_and_any_class_name_and_exports_with_a_crop(weights, data, tmp_path):
    def deep(image):
        return Image.fromarray(np.asarray(image.convert("L"), np.uint16) << 2)

    record, model = read_record(weights), SmallNet()
    load_weights(model, weights)
    pixels, classes = replace(record.preprocessing, crop=0.98), ["caf\udce9", *record.classes[1:]]
    files = [labelled_files(data / split, record.classes)[::10] for split in ("train", "test")]
    sets = (Pictures(samples, deep) for samples in files)
    run = calibrate(model, *sets, classes=classes, preprocessing=pixels, policy=RacPolicy((5, 6), 8, 1.0))
    assert {image.tobytes() for image in run.images} <= {pixels.prepare(p).tobytes() for p, _ in files[1]}
    export(run, tmp_path / "bundle")
    with Classifier(tmp_path / "bundle") as classifier:
        assert (classifier.preprocessing.depth, classifier.classes[0]) == (10, r"caf\xe9")


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, Image.fromarray])
def test_a_dataset_s_images_of_the_model_s_size_are_never_cropped_twice_unasked(convert):
    class Transformed(list):
        transform = "Resize, CenterCrop"

    def read(preprocessing, prepared):
        return preprocessing.prepare(Labelled(samples, "ab", pixels, prepared)[0][0])

    photo = np.random.default_rng(0).integers(0, 256, PIXELS.shape, np.uint8)
    pixels, samples = replace(PIXELS, crop=0.5), Transformed([(convert(photo), 0)])
    with pytest.raises(RacError, match="prepared=True"):
        read(pixels, None)
    for side in (8, 12):  # calibration tries other sizes
        other = replace(pixels, height=side, width=side)
        np.testing.assert_array_equal(read(other, False), other.prepare(photo, False))
        np.testing.assert_array_equal(read(other, True), replace(other, crop=1.0).prepare(photo))
