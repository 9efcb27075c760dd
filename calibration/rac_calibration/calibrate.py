"""From a trained model and labelled images to a run."""

import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from torch import Tensor, nn

from rac_calibration.capture import capture
from rac_calibration.gates import SoftmaxGate
from rac_calibration.graph import Graph
from rac_calibration.policy import Job, Policy, trunk_batches
from rac_calibration.rac import RacPolicy
from rac_calibration.run import Run, first_verdict, plan_of
from rac_calibration.trunk import Trunk, capture_trunk
from rac_runtime import Preprocessing, RacError
from rac_runtime.bundle import Manifest
from rac_runtime.plan import IMAGES
from rac_runtime.quality import compare
from rac_training.datasets import LabelledImages, Samples, shuffled

MIN_VALIDATION_IMAGES = 20
_KEPT_IMAGES = 5000
_KEPT_BYTES = 256 << 20
_SANITY_IMAGES = 500


def calibrate(
    model: nn.Module,
    training: Samples,
    validation: Samples,
    *,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    policy: Policy | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> Run:
    """Fits on `training` and chooses on `validation`, which the model must never have trained on.

    The model is left as it is. Activations are cached under `scratch`, by default the temporary folder.
    """
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise RacError("there must be at least two classes, each with a name of its own")
    if not len(training):
        raise RacError("there are no training images")
    if len(validation) < MIN_VALIDATION_IMAGES:
        raise RacError(
            f"at least {MIN_VALIDATION_IMAGES} validation images are needed, not {len(validation)}"
        )
    train, val = (LabelledImages(samples, preprocessing, len(classes)) for samples in (training, validation))
    order = shuffled(len(val), 0)
    trunk = capture_trunk(model, preprocessing, len(classes), val.load(order[:4])[0])
    _check_accuracy(trunk, val, order[:_SANITY_IMAGES])
    with tempfile.TemporaryDirectory(prefix="rac-calibrate-", dir=scratch) as folder:
        design = (policy or RacPolicy()).design(Job(trunk, train, val, Path(folder)))

    whole = {
        "whole": capture(_Whole(trunk.graph), {IMAGES: trunk.graph.structure.specs[IMAGES]}, ["verdict"])
    }
    plan, whole_plan = plan_of(design.stages, design.thresholds), plan_of([whole], {})
    comparison = compare(
        design.result,
        first_verdict([SoftmaxGate()(design.trunk_logits)]),
        design.labels.numpy(),
        plan.exit_ops(whole_plan),
        design.added_parameters,
    )
    record = {**design.settings, "training_images": len(train), "validation": msgspec.to_builtins(comparison)}
    manifest = Manifest(tuple(classes), preprocessing, plan, whole_plan, record)
    images, labels = val.load(order[: min(_KEPT_IMAGES, _KEPT_BYTES // math.prod(preprocessing.shape))])
    graphs = {name: graph for stage in (*design.stages, whole) for name, graph in stage.items()}
    return Run(manifest, graphs, images.numpy(), labels.numpy(), design.evidence)


class _Whole(nn.Module):
    def __init__(self, trunk: Graph) -> None:
        super().__init__()
        self.trunk, self.gate = trunk, SoftmaxGate()

    def forward(self, images: Tensor) -> Tensor:
        verdict: Tensor = self.gate(*self.trunk(images))
        return verdict


def _check_accuracy(trunk: Trunk, images: LabelledImages, order: Sequence[int]) -> None:
    """Stops before the long work if the model, its settings and the folders don't belong together."""
    batches = trunk_batches(images, order, "checking the model")
    accuracy = sum(int((trunk.graph(x)[0].argmax(1) == labels).sum()) for x, labels in batches) / len(order)
    chance = 1 / images.class_count
    if accuracy < chance + 0.15 * (1 - chance):
        raise RacError(
            f"the model gets {accuracy:.0%} of the validation images right, and guessing gets {chance:.0%}: "
            "check the weights, the class order, and the size, mean and std"
        )
