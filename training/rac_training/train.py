"""Training or fine-tuning a trunk on labelled images."""

import hashlib
import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.format.storage import scratch_beside
from rac_runtime.labelled import LabelledSet, Sample, read_labelled
from rac_runtime.labelled.folders import as_text
from rac_training.data import holdout
from rac_training.data.augmentation import augment
from rac_training.data.datasets import Labelled, shuffled
from rac_training.data.sensor_depth import with_depth
from rac_training.data.stored_images import StoredImages
from rac_training.loop import Checkpoint, check_device, fit, suits_channels_last
from rac_training.models.building import build_model, is_built_in, is_exported, is_from_a_zoo
from rac_training.models.scores import Scores, as_logits
from rac_training.models.weights import (
    TrainingRecord,
    head_of,
    load_weights,
    read_record,
    save_weights,
    tensor_bytes,
)
from rac_training.models.zoos import carried_preprocessing
from rac_training.options import as_options, complete, known_pixels

_IMAGES_FOR_STATISTICS = 1000
_SMALL_SIDE = 32
_ENOUGH_HELD_OUT = 2500
_HEAD_RATE = 20  # times the other layers', since it may start afresh


@dataclass(frozen=True)
class Recipe:
    """Whatever is None depends on whether the model is trained already."""

    model: str
    pixels: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Preprocessing`."""
    weights: Path | None = None
    weights_key: str | None = None
    fine_tune: bool | None = None
    width: int = 64
    epochs: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    val_fraction: float | None = None
    flip: bool = True
    seed: int = 0

    @property
    def fetches(self) -> bool:
        return is_from_a_zoo(self.model) and self.fine_tune is not False and not self.weights

    @property
    def fine_tunes(self) -> bool:
        trained = self.fetches or bool(self.weights) or is_exported(self.model)
        return trained if self.fine_tune is None else self.fine_tune

    def schedule(self) -> "_Schedule":
        usual = _Schedule(5, 32, 2e-4) if self.fine_tunes else _Schedule(30, 128, 0.1)
        return _Schedule(
            self.epochs or usual.epochs, self.batch or usual.batch, self.learning_rate or usual.rate
        )


class _Schedule(NamedTuple):
    epochs: int
    batch: int
    rate: float


def train_trunk(data: Path, output: Path, recipe: Recipe, device: str = "cpu") -> float:
    """Writes the weights and their record, and returns the accuracy on the held-out slice in percent."""
    check_device(device)
    if output.suffix.lower() != ".safetensors":
        raise RacError(f"the output must end in .safetensors, not {output.name}")
    if output.exists() and (output.is_dir() or read_record(output) is None):
        raise RacError(f"{output} exists and rac-train did not write it: choose another output, or remove it")
    labelled = read_labelled(data, ["train"])
    classes = labelled.classes
    *samples, held_out = _split(labelled, recipe)
    torch.manual_seed(recipe.seed)
    model, fields = _starting_point(recipe, len(classes))
    measured = not fields.keys() & {"mean", "std"}
    stand_in = {"mean": (0.0,) * 3, "std": (1.0,) * 3} if measured else {"mean": (), "std": ()}
    preprocessing = complete({"height": _SMALL_SIDE, "width": _SMALL_SIDE, **stand_in, **fields})
    Scores(model, preprocessing, len(classes)).checked_width()
    sides = [Labelled(side, classes) for side in samples]
    preprocessing = with_depth(preprocessing, *sides)

    with scratch_beside(output.resolve()) as scratch:
        training, validation = (
            StoredImages.decode(side, preprocessing, scratch / name)
            for side, name in zip(sides, ("training", "validation"), strict=True)
        )
        if len(training) < 2 or not len(validation):
            raise RacError(f"too few of the images in {data} can be read")
        if measured:
            preprocessing = _with_statistics(preprocessing, training)
        log.info(
            "%d classes: %s", len(classes), textwrap.shorten(", ".join(classes), 200, placeholder=" ...")
        )
        log.info("Preprocessing: %s", as_options(preprocessing))
        work = "Fine-tuning" if recipe.fine_tunes else "Training as from scratch (see --fine-tune)"
        log.info("%s on %d images; %d are held out for calibration", work, len(training), len(validation))
        network = Scores(model, preprocessing, len(classes)).to(device)
        job = repr(recipe).encode() + training.digest() + tensor_bytes(model.state_dict())
        checkpoint = Checkpoint(output.with_name(f"{output.name}.resume"), hashlib.sha256(job).hexdigest())
        probabilities = network.gives_probabilities()
        _train(network, training, recipe, checkpoint, device, probabilities)
        with torch.no_grad():
            batches = validation.batches(recipe.schedule().batch)
            guesses = torch.cat(
                [as_logits(network(images.to(device)), probabilities).argmax(1).cpu() for images in batches]
            )
    save_weights(
        output,
        model,
        TrainingRecord(
            as_text(recipe.model),
            recipe.width,
            tuple(classes),
            preprocessing,
            held_out,
            recipe.fine_tunes and not recipe.fetches,
        ),
    )
    checkpoint.path.unlink()
    return 100 * float((guesses == validation.labels).double().mean())


def _split(labelled: LabelledSet, recipe: Recipe) -> tuple[list[Sample], list[Sample], tuple[str, ...]]:
    """The images to train on, those held out, and their fingerprints."""
    samples = labelled.samples()
    if empty := set(range(len(labelled.classes))) - set(labelled.labels):
        raise RacError(f"in {labelled.origin}, class {labelled.classes[min(empty)]} has no images")
    # A fine-tuned model gains little from more images, and a guarantee much.
    usual = min(0.3, max(0.1, _ENOUGH_HELD_OUT / len(samples))) if recipe.fine_tunes else 0.1
    fingerprints = [holdout.fingerprint(image) for image, _ in samples]
    held_out = holdout.choose_slice(samples, fingerprints, recipe.val_fraction or usual)
    training, validation = holdout.split(samples, held_out, fingerprints)
    if len(labelled.classes) < 2 or len(training) < 2 or not validation:
        raise RacError(
            f"{labelled.origin} needs at least two classes with at least two different images each"
        )
    return training, validation, tuple(held_out)


def _starting_point(recipe: Recipe, class_count: int) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and what is known of its preprocessing."""
    record = read_record(recipe.weights) if recipe.weights else None
    recorded = record.preprocessing if record else None
    channels = len(recipe.pixels.get("mean", recorded.mean if recorded else "rgb"))
    model = build_model(recipe.model, class_count, recipe.width, channels, recipe.fetches)
    if recipe.weights:
        load_weights(model, recipe.weights, recipe.weights_key, new_head=True)
    fields = known_pixels(recipe.pixels, recorded, carried_preprocessing(model))
    if recipe.fine_tunes and not recipe.fetches:
        complete(fields)  # measured statistics would not be those that it was trained with
    return model, fields


def _with_statistics(preprocessing: Preprocessing, images: StoredImages) -> Preprocessing:
    chosen = images[:_IMAGES_FOR_STATISTICS]
    moments = torch.zeros(2, 3, dtype=torch.float64)
    for batch in chosen.batches(32):
        pixels = batch.double() / 255
        moments += torch.stack([pixels, pixels.square()]).mean((2, 3)).sum(1) / len(chosen)
    moments = moments.flip(1) if preprocessing.bgr else moments
    mean, std = moments[0], (moments[1] - moments[0].square()).clamp_min(1e-4).sqrt()
    means, stds = (tuple(values.round(decimals=4).tolist()) for values in (mean, std))
    return msgspec.structs.replace(preprocessing, mean=means, std=stds)


def _train(
    network: Scores,
    images: StoredImages,
    recipe: Recipe,
    checkpoint: Checkpoint,
    device: str,
    probabilities: bool,
) -> None:
    ours_or_a_zoo_s = is_built_in(recipe.model) or is_from_a_zoo(recipe.model)  # others may call view()
    if ours_or_a_zoo_s and suits_channels_last(network.parameters()):
        network.to(memory_format=torch.channels_last)
    epochs, batch, rate = recipe.schedule()
    steps = min(math.ceil(len(images) / batch), len(images) // 2)  # BatchNorm needs two images

    def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = shuffled(len(images), recipe.seed, epoch)
        torch.manual_seed(recipe.seed * 100_003 + epoch)
        for step in range(steps):
            chosen = images[order[step::steps]]
            yield augment(chosen.pixels().to(device), recipe.flip), chosen.labels.to(device)

    optimiser: torch.optim.Optimizer
    if recipe.fine_tunes:
        head = set(head_of(network).values())
        body, last = ([p for p in network.parameters() if (p in head) == side] for side in (False, True))
        groups: list[dict[str, Any]] = [{"params": body}, {"params": last, "lr": _HEAD_RATE * rate}]
        optimiser = torch.optim.AdamW(groups, rate)
    else:
        optimiser = torch.optim.SGD(
            network.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True
        )
    fit(
        network,
        optimiser,
        batches,
        lambda batch: F.cross_entropy(as_logits(network(batch[0]), probabilities), batch[1]),
        epochs=epochs,
        steps_per_epoch=steps,
        title="training",
        checkpoint=checkpoint,
    )
