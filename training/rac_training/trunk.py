"""Training a trunk on class folders."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log, summary
from rac_runtime.folders import Sample, class_names, labelled_files
from rac_training import holdout
from rac_training.datasets import LabelledImages, shuffled
from rac_training.loop import Checkpoint, fit
from rac_training.models import build_model
from rac_training.normalise import Normalise
from rac_training.weights import TrainingRecord, read_record, save_weights

_IMAGES_FOR_STATISTICS = 1000


@dataclass(frozen=True)
class Recipe:
    model: str
    size: tuple[int, int] = (32, 32)
    width: int = 64
    epochs: int = 30
    batch: int = 128
    learning_rate: float = 0.1
    val_fraction: float = 0.1
    flip: bool = True
    seed: int = 0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop: float = 1.0


def train_trunk(data: Path, output: Path, recipe: Recipe, device: str = "cpu") -> float:
    """Writes the weights and their record, and returns the accuracy on the held-out slice in percent."""
    if device == "cuda" and not torch.cuda.is_available():
        raise RacError("no CUDA GPU is available to PyTorch")
    if output.suffix.lower() != ".safetensors":
        raise RacError(f"the output must end in .safetensors, not {output.name}")
    if output.exists() and (output.is_dir() or read_record(output) is None):
        raise RacError(f"{output} exists and rac-train did not write it: choose another output, or remove it")
    classes = class_names(data)
    samples = labelled_files(data, classes)
    if empty := set(range(len(classes))) - {label for _, label in samples}:
        raise RacError(f"class folder {data / classes[min(empty)]} has no images")
    fingerprints = [holdout.fingerprint(path) for path, _ in samples]
    held_out = holdout.choose_slice(samples, fingerprints, recipe.val_fraction)
    training, validation = holdout.split(samples, held_out, fingerprints)
    if len(classes) < 2 or len(training) < 2 or not validation:
        raise RacError(f"{data} needs at least two classes with at least two different images each")
    preprocessing = _preprocessing(training, recipe, len(classes))

    torch.manual_seed(recipe.seed)
    model = build_model(recipe.model, len(classes), recipe.width, len(preprocessing.mean))
    network = nn.Sequential(Normalise(preprocessing), model)
    check_logits(network, preprocessing, len(classes))
    job = hashlib.sha256(repr((recipe, fingerprints, [label for _, label in samples])).encode()).hexdigest()
    checkpoint = Checkpoint(output.with_name(f"{output.name}.resume"), job)
    log.info("Training on %d images; %d are held out for calibration", len(training), len(validation))
    _train(
        network.to(device), LabelledImages(training, preprocessing, len(classes)), recipe, checkpoint, device
    )

    record = TrainingRecord(recipe.model, recipe.width, tuple(classes), preprocessing, tuple(held_out))
    save_weights(output, model, record)
    checkpoint.path.unlink()
    with torch.no_grad():
        right = sum(
            int((network(images.to(device)).argmax(1).cpu() == labels).sum())
            for images, labels in LabelledImages(validation, preprocessing, len(classes)).batches(
                recipe.batch
            )
        )
    return 100 * right / len(validation)


def check_logits(network: nn.Module, preprocessing: Preprocessing, class_count: int) -> None:
    """The network, from uint8 images, must give one score per class."""
    try:
        with torch.no_grad():
            logits = network.eval()(torch.zeros(2, *preprocessing.shape, dtype=torch.uint8))
    except Exception as error:  # the user's code may raise anything
        size = f"{len(preprocessing.mean)}x{preprocessing.height}x{preprocessing.width}"
        raise RacError(
            f"the model fails on {size} images (check size, mean and std): {summary(error)}"
        ) from error
    if not isinstance(logits, Tensor):
        raise RacError(f"the model must return one tensor of class scores, not a {type(logits).__name__}")
    if logits.shape != (2, class_count):
        raise RacError(
            f"the model gives {list(logits.shape)} scores for 2 images, but there are {class_count} classes"
        )


def _preprocessing(samples: Sequence[Sample], recipe: Recipe, class_count: int) -> Preprocessing:
    """A pretrained model's own mean and std if they are given, or else those of the images."""
    if recipe.mean or recipe.std:
        return Preprocessing(*recipe.size, recipe.mean or (), recipe.std or (), recipe.crop)
    images = LabelledImages(samples, Preprocessing(*recipe.size, (0.0,), (1.0,), recipe.crop), class_count)
    chosen = shuffled(len(images), 0)[:_IMAGES_FOR_STATISTICS]
    moments = torch.zeros(2, 3, dtype=torch.float64)
    for batch, _ in images.batches(32, chosen):
        pixels = batch.double() / 255
        moments += torch.stack([pixels, pixels.square()]).mean((2, 3)).sum(1) / len(chosen)
    mean, std = moments[0], (moments[1] - moments[0].square()).clamp_min(1e-4).sqrt()
    means, stds = (tuple(values.round(decimals=4).tolist()) for values in (mean, std))
    return Preprocessing(*recipe.size, means, stds, recipe.crop)


def _train(
    network: nn.Module, images: LabelledImages, recipe: Recipe, checkpoint: Checkpoint, device: str
) -> None:
    # Faster, but a user's model may call view(), and PyTorch's CPU backward can hang on under 8 channels.
    if ":" not in recipe.model and recipe.width >= 8:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    steps = min(math.ceil(len(images) / recipe.batch), len(images) // 2)  # BatchNorm needs two images

    def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = shuffled(len(images), recipe.seed, epoch)
        torch.manual_seed(recipe.seed * 100_003 + epoch)
        for step in range(steps):
            pixels, labels = images.load(order[step::steps])
            yield augment(pixels.to(device), recipe.flip), labels.to(device)

    def loss_of(batch: tuple[Tensor, Tensor]) -> Tensor:
        logits = network(batch[0])
        if not isinstance(logits, Tensor):
            raise RacError("in training the model must return one tensor: turn its auxiliary heads off")
        return F.cross_entropy(logits, batch[1])

    optimiser = torch.optim.SGD(
        network.parameters(), recipe.learning_rate, momentum=0.9, weight_decay=5e-4, nesterov=True
    )
    fit(
        network,
        optimiser,
        batches,
        loss_of,
        epochs=recipe.epochs,
        steps_per_epoch=steps,
        title="training",
        checkpoint=checkpoint,
    )


def augment(images: Tensor, flip: bool) -> Tensor:
    """Shifts each NHWC image by up to a sixteenth of its size, and mirrors half of them."""
    count, height, width, _ = images.shape

    def shifted(size: int) -> Tensor:
        reach = max(1, size // 16)
        return (torch.arange(size) + torch.randint(-reach, reach + 1, (count, 1))).clamp(0, size - 1)

    rows, columns = shifted(height), shifted(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
