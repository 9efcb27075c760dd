"""Narrow members of each family, built by torchvision's and timm's own code, go to verified bundles."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models
from torchvision.models import convnext, mobilenetv3, regnet

from rac_calibration.auto import AutoPolicy
from rac_calibration.auto.pool import Pool
from rac_calibration.calibrate import calibrate
from rac_calibration.parts.relevance import propagate
from rac_calibration.parts.small_nets import low_resolution_net
from rac_calibration.rac import RacPolicy
from rac_calibration.targets import Guarantees
from rac_export.export import export
from rac_runtime import Classifier, Preprocessing
from rac_runtime.costs import CostProfile
from rac_training.models.normalise import Normalise
from tests.support import labelled_files

CLASSES = ["bag", "sneaker", "trouser"]
PIXELS = Preprocessing(32, 32, (0.3,) * 3, (0.35,) * 3)
from_timm = partial(timm.create_model, num_classes=len(CLASSES))


def vgg():
    model = models.VGG(models.vgg.make_layers([8, "M", 16, "M", 16, 16, "M"], True), init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(16 * 49, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, 3))
    return model


def mobilenet_v3():
    blocks = [(16, 3, 16, 16, True, "RE", 2), (16, 5, 48, 24, True, "HS", 2), (24, 3, 48, 24, True, "HS", 1)]
    settings = [mobilenetv3.InvertedResidualConfig(*block, 1, 1.0) for block in blocks]
    return models.MobileNetV3(settings, 32, 3, norm_layer=nn.BatchNorm2d)


FAMILIES = {
    "ResNet": lambda: from_timm("test_resnet"),
    "VGG": vgg,
    "MobileNetV2": lambda: models.MobileNetV2(3, inverted_residual_setting=[[1, 16, 1, 2], [3, 24, 2, 2]]),
    "MobileNetV3": mobilenet_v3,
    "EfficientNet": lambda: from_timm("test_efficientnet"),
    "RegNet": lambda: models.RegNet(regnet.BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25), 3),
    "DenseNet": lambda: models.DenseNet(8, (2, 2), 16, num_classes=3),
    "ConvNeXt": lambda: models.ConvNeXt(
        [convnext.CNBlockConfig(16, 24, 1), convnext.CNBlockConfig(24, None, 2)], 0.1, 0.5, 3
    ),
    "ViT": lambda: from_timm("test_vit", img_size=32, patch_size=8, depth=4),
}


@pytest.fixture(scope="module")
def sets(data):
    def samples(split):
        files = [path for path, _ in labelled_files(data / split) if path.parent.name in CLASSES]
        return [(PIXELS.prepare(path), CLASSES.index(path.parent.name)) for path in files]

    return samples("train"), samples("test")


def tensors(samples):
    return torch.tensor(np.stack([image for image, _ in samples])), torch.tensor(
        [label for _, label in samples]
    )


def trained(family, samples):
    torch.manual_seed(0)
    model, (images, labels) = FAMILIES[family](), tensors(samples)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for rows in torch.randint(len(labels), (60, 16)):
        optimiser.zero_grad()
        F.cross_entropy(model(Normalise(PIXELS)(images[rows])), labels[rows]).backward()
        optimiser.step()
    return model.eval()


def assert_bundle_matches(run, model, samples, folder):
    export(run, folder)
    images, labels = tensors(samples)
    with Classifier(folder) as ours, Classifier(folder, whole=True) as whole:
        result = ours.classify(images.numpy())
        assert (
            whole.classify(images.numpy()).label == model(Normalise(PIXELS)(images)).argmax(1).numpy()
        ).all()
    assert (result.label == labels.numpy()).mean() > 0.85
    assert (result.exit == 0).mean() > 0.3


class LateBanks:
    def design(self, job):
        layers = [number for number, layer in job.trunk.layers.items() if layer.shape[1] > 1]
        return RacPolicy(layers[-3:-1], 8, 0.6).design(job)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "ViT"])
def test_a_family_has_relevance_cuts_and_a_bundle(family, sets, tmp_path):
    model = trained(family, sets[0])
    options = {"classes": CLASSES, "preprocessing": PIXELS, "expected_accuracy": 80}
    run = calibrate(model, *sets, policy=LateBanks(), **options)
    assert_bundle_matches(run, model, sets[1], tmp_path / "bundle")

    trunk, (images, labels) = run.trunk, tensors(sets[1][::40])
    stem = trunk.layers[1].tensor
    relevance = propagate(trunk.graph, images, F.one_hot(labels, 3).float(), [stem])[stem]
    assert relevance.isfinite().all()
    assert relevance.flatten(1).any(1).all()
    assert low_resolution_net(trunk, 16, 3).eval()(images).shape == (len(images), 3)


def test_a_vision_transformer_gets_a_front_net(sets, tmp_path):
    model = trained("ViT", sets[0])
    model.pretrained_cfg = {"input_size": (3, 32, 32), "mean": PIXELS.mean, "std": PIXELS.std}
    policy = AutoPolicy(Guarantees(max_accuracy_drop=5), CostProfile("MACs", 0, 1, 0), parts=["front"])
    run = calibrate(model, *sets, policy=policy, expected_accuracy=80)
    assert (run.manifest.classes, run.manifest.preprocessing) == (("0", "1", "2"), PIXELS)
    assert not any(
        "trunk's layers" in candidate.description for candidate in Pool.from_files(run.files).candidates
    )
    assert_bundle_matches(run, model, sets[1], tmp_path / "bundle")
