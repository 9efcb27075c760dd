"""The same model and images, brought in different forms, give the same run."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from rac_calibration.auto import AutoPolicy
from rac_calibration.calibrate import calibrate
from rac_calibration.cli import main
from rac_calibration.prepare.inputs import read_inputs
from rac_calibration.rac import RacPolicy
from rac_calibration.run import Run
from rac_calibration.targets import Guarantees
from rac_export.export import export
from rac_runtime import Classifier, Preprocessing, RacError
from rac_runtime.costs import CostProfile
from rac_training.cli import main as train
from rac_training.data.datasets import Labelled
from rac_training.data.stored_images import StoredImages
from rac_training.models.normalise import Normalise
from rac_training.models.scores import Scores
from rac_training.models.weights import load_weights, read_record
from tests.conftest import MODEL
from tests.models import PIXELS, SmallNet
from tests.support import error_of, labelled_files, succeeds

QUICK = ["--policy", "rac", "--layers", "3,5", "-k", 8, "--delta", 0.6]


@pytest.fixture(scope="module")
def splits(data):
    """Unbalanced, and with no validation image of the first class."""
    training = [s for i, s in enumerate(labelled_files(data / "train")) if i % 150 < 3 + 4 * s[1]]
    return {"train": training, "val": [sample for sample in labelled_files(data / "test")[::8] if sample[1]]}


def as_folders(splits, root):
    for split, samples in splits.items():
        for path, _ in samples:
            (root / split / path.parent.name).mkdir(parents=True, exist_ok=True)
            (root / split / path.parent.name / path.name).symlink_to(path)
    return root


def as_table(splits, root):
    rows = [f"{path};{path.parent.name.title()};{split}" for split in splits for path, _ in splits[split]]
    (root / "labels.csv").write_text("\n".join(["File;Class;Set", *rows]), "utf-8-sig")
    return root / "labels.csv"


def as_arrays(splits, root):
    arrays = {f"x_{split}": [np.asarray(Image.open(path)) for path, _ in splits[split]] for split in splits}
    np.savez(root / "images.npz", **arrays, **{f"y_{s}": [label for _, label in splits[s]] for s in splits})
    return root / "images.npz"


def test_folders_a_table_arrays_and_a_pt2_file_give_one_run(splits, weights, tmp_path):
    record, model = read_record(weights), SmallNet().eval()
    load_weights(model, weights)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.ckpt")
    torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 16, 16),)), tmp_path / "model.pt2")
    (tmp_path / "classes.txt").write_text("\n".join(record.classes) + "\n\n")
    options = ["--mean", record.preprocessing.mean, "--std", record.preprocessing.std, *QUICK]
    options += ["--classes", tmp_path / "classes.txt", "-o", tmp_path / "run"]
    checkpoint = ["--model", MODEL, "--weights", tmp_path / "model.ckpt", "--size", 16]
    runs = []
    for form, source in (
        (as_folders, checkpoint),
        (as_table, checkpoint),
        (as_arrays, ["--model", tmp_path / "model.pt2"]),
    ):
        succeeds(main, *source, "--data", form(splits, tmp_path), *options)
        runs.append(Run.load(tmp_path / "run"))
    assert runs[0].comparison.images == len(splits["val"])
    assert runs[0].comparison == runs[1].comparison == runs[2].comparison


def test_outputs_that_are_no_class_never_reach_the_bundle(splits, weights, tmp_path):
    record, model = read_record(weights), SmallNet().eval()
    load_weights(model, weights)
    padded = nn.Sequential(model, nn.ConstantPad1d((2, 5), -99.0))
    torch.export.save(torch.export.export(padded, (torch.zeros(1, 3, 16, 16),)), tmp_path / "model.pt2")
    options = ["--mean", record.preprocessing.mean, "--std", record.preprocessing.std, *QUICK]
    options += [
        "--model",
        tmp_path / "model.pt2",
        "--data",
        as_folders(splits, tmp_path),
        "-o",
        tmp_path / "run",
    ]
    classes = ",".join([".ipynb_checkpoints", "_", *record.classes])
    assert "never an answer: .ipynb_checkpoints" in succeeds(main, *options, "--classes", classes).stderr
    export(Run.load(tmp_path / "run"), tmp_path / "bundle")
    images = np.stack([record.preprocessing.prepare(path) for path, _ in splits["val"]])
    with Classifier(tmp_path / "bundle", whole=True) as whole:
        assert tuple(whole.classes) == record.classes
        labels = whole.classify(images).label
    assert labels.tolist() == model(Normalise(record.preprocessing)(torch.tensor(images))).argmax(1).tolist()


@pytest.mark.parametrize(
    ("classes", "names", "outputs", "labels"),
    [
        (None, ["1", "2"], [0, 1], [0, 1]),
        ("_,2,1", ["2", "1"], [1, 2], [1, 0]),
        ("nothing,cat,dog,_", ["cat", "dog"], [1, 2], [0, 1]),
    ],
)
def test_a_zoo_s_wide_head_is_kept_and_numbered_labels_find_their_outputs(
    tmp_path, classes, names, outputs, labels
):
    torch.save(timm.create_model("test_resnet", num_classes=1000).state_dict(), tmp_path / "w.pt")
    np.savez(data := tmp_path / "images.npz", images=np.zeros((2, 8, 8, 3), np.uint8), labels=[1, 2])
    inputs = read_inputs(
        data=data, val=data, model="timm:test_resnet", weights=tmp_path / "w.pt", classes=classes
    )
    network = Scores(inputs.model, inputs.preprocessing, 2)
    assert (inputs.classes, network.class_outputs, network.checked_width()) == (names, outputs, 1000)
    assert [label for _, label in inputs.validation] == labels


def test_a_slice_that_the_user_s_own_weights_may_have_seen_is_used_only_when_vouched_for(
    weights, data, tmp_path
):
    source, tuned = ["--model", MODEL, "--data", data / "test"], tmp_path / "tuned.safetensors"
    succeeds(train, *source, "--weights", weights, "--epochs", 1, "-o", tuned)
    source += ["--weights", tuned, *QUICK, "-o", tmp_path / "run"]
    assert "may have seen" in error_of(main, *source)
    assert "On the 300 validation images" in succeeds(main, *source, "--val", "held-out").stdout


def test_an_image_folder_that_lacks_a_class_is_matched_by_name(splits, tmp_path):
    training, validation = (ImageFolder(as_folders({s: splits[s]}, tmp_path) / s) for s in splits)
    assert validation[0][1] == 0
    assert Labelled(Subset(validation, [0]), training.classes)[0][1] == splits["val"][0][1] == 1


def test_a_photo_that_an_image_folder_cannot_read_is_left_out(splits, tmp_path, caplog):
    (as_folders(splits, tmp_path) / "val" / "bag" / "empty.jpg").touch()
    folder = ImageFolder(tmp_path / "val")
    stored = StoredImages.decode(Labelled(folder, folder.classes), PIXELS, tmp_path / "pixels")
    assert len(stored) == len(folder) - 1
    assert "empty.jpg" in caplog.text


@pytest.mark.parametrize(
    ("sample", "cause"),
    [({"image": 0, "label": 0}, "pair of image and label"), ((0, 0.5), "not 0.5"), ((0, "c"), "names none")],
)
def test_samples_that_are_not_an_image_and_a_label_are_refused(sample, cause):
    with pytest.raises(RacError, match=cause):
        Labelled([sample], ["a", "b"])[0]


def test_a_zoo_s_model_needs_no_options_after_training_and_may_have_one_logit(data, tmp_path):
    two = {
        s: [x for x in labelled_files(data / f) if x[1] in (1, 9)]
        for s, f in (("train", "train"), ("val", "test"))
    }
    photos, weights = as_folders(two, tmp_path / "photos"), tmp_path / "w.safetensors"
    recipe = ["--from-scratch", "--size", 32, "--epochs", 4, "--batch", 16, "--learning-rate", 0.02]
    succeeds(train, "--model", "timm:test_resnet", *recipe, "--data", photos, "-o", weights)
    succeeds(main, "--weights", weights, "--data", photos, *QUICK, "-o", tmp_path / "run")
    run = Run.load(tmp_path / "run")
    assert (run.manifest.classes, run.comparison.images) == (("bag", "trouser"), 230)
    assert run.manifest.preprocessing.crop == timm.get_pretrained_cfg("test_resnet").crop_pct < 1

    load_weights(model := timm.create_model("test_resnet", num_classes=2), weights)
    state = model.state_dict()
    torch.save(
        state | {name: state[name].diff(dim=0) for name in ("fc.weight", "fc.bias")}, tmp_path / "one.pt"
    )
    source = ["--model", "timm:test_resnet", "--weights", tmp_path / "one.pt", "--size", 32]
    succeeds(main, *source, "--data", photos, *QUICK, "-o", tmp_path / "run")
    assert Run.load(tmp_path / "run").comparison.whole.accuracy > 90


@pytest.mark.parametrize(
    "policy",
    [RacPolicy(k=4), AutoPolicy(Guarantees(max_accuracy_drop=5), CostProfile("MACs", 0, 1, 0), 0.05)],
)
def test_a_thousand_classes(policy, tmp_path):
    """Each class is a pattern with noise, and the model's head holds each pattern's features."""
    torch.manual_seed(0)
    patterns = torch.randint(40, 215, (1000, 8, 8, 3))
    body = nn.Sequential(
        nn.Conv2d(3, 96, 3, padding=1), nn.ReLU(), nn.Conv2d(96, 4, 3, padding=1), nn.Flatten()
    )
    head = nn.Linear(256, 1000)
    with torch.no_grad():
        features = body((patterns.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
        head.weight[:], head.bias[:] = 4 * features, -2 * features.square().sum(1)

    def noisy(labels):
        return [((patterns[label] + torch.randint(-40, 40, (8, 8, 3))).byte(), label) for label in labels]

    pixels, validation = Preprocessing(8, 8, (0.5,) * 3, (0.25,) * 3), noisy(range(0, 1000, 5))
    training = noisy([*range(1000)] * 2)
    run = calibrate(nn.Sequential(body, head), training, validation, preprocessing=pixels, policy=policy)
    assert max(part.weights for part in run.manifest.plan.parts) < 4_100_000
    export(run, tmp_path / "bundle")
    with Classifier(tmp_path / "bundle") as classifier:
        result = classifier.classify([image.numpy() for image, _ in validation])
    assert (result.label == np.arange(0, 1000, 5)).mean() > 0.9
