"""From the files and names given to rac-calibrate to a model and its images."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rac_calibration.prepare.sanity import NO_CLASS
from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.labelled import LabelledSet, Sample, in_batches, read_labelled, splits_of
from rac_runtime.labelled.folders import image_files
from rac_runtime.labelled.table import text_in
from rac_training.data import holdout
from rac_training.data.datasets import Labelled, shuffled
from rac_training.data.sensor_depth import with_depth
from rac_training.models.building import build_model, is_built_in, is_from_a_zoo, names_no_file
from rac_training.models.normalise import Normalise
from rac_training.models.scores import WithSpareOutputs
from rac_training.models.weights import OtherHead, TrainingRecord, load_weights, read_record
from rac_training.models.zoos import carried_preprocessing, may_rescale_input, settle_input_rescaling
from rac_training.options import MODELS, as_options, complete, given_pixels, known_pixels

_HELD_OUT = Path("held-out")
_IMAGES_FOR_STATISTICS = 32


@dataclass(frozen=True)
class Inputs:
    model: nn.Module
    training: list[Sample]
    validation: list[Sample]
    classes: list[str]
    preprocessing: Preprocessing
    unlabelled: list[Path]
    expected_accuracy: float | None


def read_inputs(
    *,
    data: Path | None,
    model: str | None = None,
    weights: Path | None = None,
    weights_key: str | None = None,
    val: Path | None = None,
    classes: str | None = None,
    unlabelled: Path | None = None,
    expect_accuracy: float | None = None,
    **pixels: Any,
) -> Inputs:
    if data is None:
        raise RacError("--data is required")
    record = read_record(weights) if weights else None
    model = model or (record.model if record and names_no_file(record.model) else None)
    if model is None:
        raise RacError(f"--model is required: {MODELS.removesuffix('.')}")
    labelled = read_labelled(data, ["train"])
    outputs = _names_in(classes) if classes else list(record.classes if record else labelled.classes)
    # Labels that are numbers stand for classes that are named by numbers, and otherwise for outputs.
    named = [name for name in outputs if name != NO_CLASS]
    names = named if classes and all(name.isdecimal() for name in named) else outputs
    training, validation = _split(labelled, data, val, names, record)
    if classes:
        names, training, validation = _without_spare_names(names, labelled, training, validation)
    unlabelled_files = list(image_files(unlabelled)) if unlabelled else []
    if unlabelled and not unlabelled_files:
        raise RacError(f"there are no images in {unlabelled}")

    given, recorded = given_pixels(pixels), record.preprocessing if record else None
    channels = len(given.get("mean", recorded.mean if recorded else "rgb"))
    network = _trained_model(
        model, weights, weights_key, len(outputs), record.width if record else 64, channels
    )
    preprocessing = complete(known_pixels(given, recorded, carried_preprocessing(network)))
    log.info("Preprocessing: %s", as_options(preprocessing))
    if weights and not record and may_rescale_input(model):
        readable_as = with_depth(preprocessing, Labelled(training, names))
        settle_input_rescaling(network, _normalised_sample(training, readable_as))
    if names != outputs:
        network = WithSpareOutputs(network, [name in names for name in outputs])
    return Inputs(network, training, validation, names, preprocessing, unlabelled_files, expect_accuracy)


def _names_in(classes: str) -> list[str]:
    """One name alone is no list of classes, so it is a file's."""
    if "," in classes:
        return [name.strip() for name in classes.split(",")]
    if not Path(classes).is_file():
        raise RacError(f"--classes takes names with commas, or a file with one on each line: not {classes}")
    return [name for line in text_in(Path(classes)).splitlines() if (name := line.strip())]


def _without_spare_names(
    names: list[str], labelled: LabelledSet, training: list[Sample], validation: list[Sample]
) -> tuple[list[str], list[Sample], list[Sample]]:
    """A name that the data does not know only holds an output's place. An empty folder is still a class."""
    used = {names[label] for _, label in (*training, *validation)} | set(labelled.classes)
    kept = [label for label, name in enumerate(names) if name in used]
    if spare := [name for name in names if name not in used and name != NO_CLASS]:
        shown = textwrap.shorten(", ".join(spare), 100, placeholder=" ...")
        log.warning("These names in --classes have no images, so they are never an answer: %s", shown)
    position = {label: new for new, label in enumerate(kept)}
    training, validation = ([(x, position[label]) for x, label in side] for side in (training, validation))
    return [names[label] for label in kept], training, validation


def _normalised_sample(samples: list[Sample], preprocessing: Preprocessing) -> torch.Tensor:
    mixed = (samples[index] for index in shuffled(len(samples), 0))
    pixels, _ = next(in_batches(mixed, preprocessing, _IMAGES_FOR_STATISTICS))
    return Normalise(preprocessing).forward(torch.from_numpy(pixels))


def _trained_model(
    name: str, weights: Path | None, key: str | None, classes: int, width: int, channels: int
) -> nn.Module:
    if weights is None:
        if is_built_in(name):
            raise RacError(f"--weights is required for {name}")
        return build_model(name, None, width, channels, pretrained=True)
    model = build_model(name, classes, width, channels)
    try:
        load_weights(model, weights, key)
    except OtherHead as head:
        serves = head.outputs > classes or (head.outputs, classes) == (1, 2)  # one logit will do for two
        if not (serves and (is_from_a_zoo(name) or is_built_in(name))):
            raise
        model = build_model(name, head.outputs, width, channels)
        load_weights(model, weights, key)
    return model


def _split(
    labelled: LabelledSet, data: Path, val: Path | None, classes: list[str], record: TrainingRecord | None
) -> tuple[list[Sample], list[Sample]]:
    """A test split is never taken unasked, since it should stay fit to report on."""
    samples = labelled.samples(classes)
    training, reserved = holdout.split(samples, record.held_out) if record else (samples, [])
    vouched = record is not None and val == _HELD_OUT and not val.exists()
    if val is not None and not vouched:
        return training, read_labelled(val, ["val", "test"]).samples(classes)
    doubtful = record is not None and record.from_own_weights and not vouched
    if own := splits_of(data).get("val"):
        return training, ([] if doubtful else reserved) + own().samples(classes)
    if doubtful:
        raise RacError(
            "these weights started from your own, which may have seen the images that rac-train held out: "
            "give --val with new images, or `--val held-out` if they were new"
        )
    if record is None:
        raise RacError(
            f"--val is required, with images that the model never trained on: {holdout.WHY_HELD_OUT}"
        )
    if not reserved:
        raise RacError(f"{data} has none of the images that rac-train held out: give its folder, or --val")
    return training, reserved
