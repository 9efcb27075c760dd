"""From a trained model and labelled images to a run."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from rac_calibration.auto import AutoPolicy
from rac_calibration.auto.pool import Pool
from rac_calibration.graph.capture import capture
from rac_calibration.graph.operations import Graph
from rac_calibration.graph.trunk import float_copy
from rac_calibration.parts.gates import SoftmaxGate
from rac_calibration.policy import Design, Policy
from rac_calibration.prepare.inputs import Inputs
from rac_calibration.prepare.job import prepared_job
from rac_calibration.prepare.sanity import check_size
from rac_calibration.report import report_page
from rac_calibration.run import Run, plan_of
from rac_runtime import Preprocessing, RacError
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import IMAGES
from rac_runtime.format.record import AutoRecord
from rac_runtime.format.storage import REPORT
from rac_runtime.labelled.folders import as_text
from rac_runtime.pixels.images import ImageSource
from rac_runtime.quality import compare
from rac_training.data.datasets import Samples, own_classes
from rac_training.data.hashes import short
from rac_training.loop import check_device
from rac_training.models.zoos import carried_preprocessing
from rac_training.options import complete

_KEPT_IMAGES = 5000
_KEPT_BYTES = 512 << 20
_FEWEST_SAMPLES, _MOST_SAMPLES = 128, 512
_SAMPLED_PIXELS = 128 * 224 * 224


def calibrate(
    model: nn.Module,
    training: Samples,
    validation: Samples,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    prepared: bool | None = None,
    policy: Policy | None = None,
    unlabelled: Sequence[ImageSource] = (),
    expected_accuracy: float | None = None,
    scratch: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    device: str = "cpu",
) -> Run:
    """Fits on `training` and chooses on `validation`, which the model must never have trained on.

    The model is left as it is. `preprocessing` is by default the one that a timm model carries, and `classes`
    those of `training`, or else the numbers of the model's outputs. Pixels and activations are cached under
    `scratch`, by default the temporary folder. Finished steps are kept in the folder `resume`, if one is
    given, where a later call with the same model and images finds them. One call at a time may use it.
    `prepared` says whether images in memory are the model's input already, as for `Classifier.classify`.
    The added parts train on `device`, "cpu" or "cuda". Thresholds are always chosen and certified on the CPU.
    """
    check_device(device)
    if expected_accuracy and not 1 <= expected_accuracy <= 100:  # a fraction would turn the checks off
        raise RacError(f"the expected accuracy is in percent, from 1 to 100, or 0: not {expected_accuracy}")
    preprocessing = preprocessing or complete(carried_preprocessing(model))
    classes = list(map(as_text, classes)) if classes is not None else own_classes(training)
    if classes is None:
        classes = list(map(str, range(max(2, check_size(float_copy(model), preprocessing, None)))))
    with (
        tempfile.TemporaryDirectory(prefix="rac-calibrate-", dir=scratch) as folder,
        torch.random.fork_rng([]),
        prepared_job(
            model,
            training,
            validation,
            unlabelled,
            classes,
            preprocessing,
            expected_accuracy,
            Path(resume or folder),
            prepared,
            device,
        ) as job,
    ):
        torch.default_generator.manual_seed(0)
        design = (policy or AutoPolicy()).design(job)
        room = min(_KEPT_IMAGES, _KEPT_BYTES // math.prod(preprocessing.shape))
        skipped = max(0, len(job.validation) - room)  # the first, since gates are fitted on those
        kept = job.validation[skipped:]
        images, samples = kept.pixels().numpy(), job.training[: _sample_count(preprocessing)].pixels().numpy()
    whole = capture(_Whole(job.trunk.graph), {IMAGES: job.trunk.images}, ["verdict"])
    manifest, graphs = _describe(design, whole, classes, job.preprocessing, len(job.training))
    tuning = max(0, design.tuning - skipped)
    seen = np.unique(short(np.concatenate([job.training.hashes, job.validation.hashes[: design.tuning]])))
    run = Run(
        manifest,
        graphs,
        images,
        kept.labels.numpy(),
        design.evidence,
        design.files,
        samples,
        seen,
        skipped,
        tuning,
    )
    # Only from a list: a Dataset would decode each image again, and gives no name with it.
    sources = [validation[row][0] for row in kept.origins.tolist()] if isinstance(validation, list) else []
    return _with_report(
        run, design, [Path(s).name if isinstance(s, str | os.PathLike) else "" for s in sources]
    )


def _sample_count(preprocessing: Preprocessing) -> int:
    """Small images give few values each, so it takes more of them to show a layer's range."""
    count = _SAMPLED_PIXELS // (preprocessing.height * preprocessing.width)
    return min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES)


def calibrate_inputs(inputs: Inputs, policy: Policy, workspace: Path, device: str = "cpu") -> Run:
    return calibrate(
        inputs.model,
        inputs.training,
        inputs.validation,
        classes=inputs.classes,
        preprocessing=inputs.preprocessing,
        policy=policy,
        unlabelled=inputs.unlabelled,
        expected_accuracy=inputs.expected_accuracy,
        resume=workspace,
        device=device,
    )


def retarget(run: Run, policy: AutoPolicy) -> Run:
    """Searches an auto run's cached outputs again, with no training. Costs stay the run's unless given."""
    old, record = run.manifest, auto_record(run)
    costs = policy.costs or record.cost_profile
    design = policy.search(Pool.from_files(run.files), run.trunk, old.classes, costs)
    manifest, graphs = _describe(
        design, run.graphs["whole"], old.classes, old.preprocessing, record.training_images
    )
    return _with_report(replace(run, manifest=manifest, graphs=graphs, files=design.files), design, [])


def auto_record(run: Run) -> AutoRecord:
    record = run.manifest.calibration
    if not isinstance(record, AutoRecord):
        raise RacError(f"only a run of the auto policy can be searched again, not {record.policy}")
    return record


def _with_report(run: Run, design: Design, file_names: Sequence[str]) -> Run:
    return replace(run, files={**run.files, REPORT: report_page(run, design, file_names)})


def _describe(
    design: Design, whole: Graph, classes: Sequence[str], preprocessing: Preprocessing, training_images: int
) -> tuple[Manifest, dict[str, Graph]]:
    points = {name: point for name, (point, _) in design.points.items()}
    plan = plan_of(design.stages, design.thresholds, points, design.switches, design.shortcut)
    whole_plan = plan_of([{"whole": whole}], {}, {}, {})
    baseline, labels = design.baseline, design.labels.numpy()
    settings = [
        (plan.defaults, design.result),
        *((p.thresholds, result) for p, result in design.points.values()),
    ]
    default, *others = (
        compare(result, baseline, labels, plan.exit_ops(whole_plan, thresholds), design.added_parameters)
        for thresholds, result in settings
    )
    record = design.record(
        training_images=training_images,
        validation=default,
        points={name: other.ours for name, other in zip(points, others, strict=True)},
        exit_shares={name: other.exit_shares for name, other in zip(points, others, strict=True)},
    )
    manifest = Manifest(tuple(classes), preprocessing, plan, whole_plan, record)
    return manifest, {name: graph for stage in design.stages for name, graph in stage.items()} | {
        "whole": whole
    }


class _Whole(nn.Module):
    def __init__(self, trunk: Graph) -> None:
        super().__init__()
        self.trunk, self.gate = trunk, SoftmaxGate()

    def forward(self, images: Tensor) -> Tensor:
        verdict: Tensor = self.gate(*self.trunk(images))
        return verdict
