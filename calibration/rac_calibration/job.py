"""Checks a model and its images, and gets them ready for a policy."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from rac_calibration.policy import Job, outputs_of, trunk_batches
from rac_calibration.trunk import Trunk, capture_trunk
from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.images import ImageSource
from rac_training.copies import Likeness
from rac_training.datasets import LabelledImages, Samples
from rac_training.holdout import WHY_HELD_OUT
from rac_training.stored_images import StoredImages

MIN_VALIDATION_IMAGES = 20
_SANITY_IMAGES = 500
_NEAR_PERFECT = 0.995


class _Unlabelled:
    def __init__(self, images: Sequence[ImageSource]) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[ImageSource, int]:
        return self._images[index], 0


def prepare_job(
    model: nn.Module,
    training: Samples,
    validation: Samples,
    unlabelled: Sequence[ImageSource],
    classes: Sequence[str],
    preprocessing: Preprocessing,
    scratch: Path,
) -> Job:
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise RacError("there must be at least two classes, each with a name of its own")
    if not len(training):
        raise RacError("there are no training images")
    _check_count(len(validation))

    def decode(samples: Samples, name: str) -> StoredImages:
        images = LabelledImages(samples, preprocessing, len(classes))
        return StoredImages.decode(images, scratch / f"{name}.pixels", f"reading {name} images")

    val = decode(validation, "validation")
    trunk = capture_trunk(model, preprocessing, len(classes), val[:4].pixels())
    accuracy = _checked_accuracy(trunk, val[:_SANITY_IMAGES])
    train, frames = decode(training, "training"), decode(_Unlabelled(unlabelled), "unlabelled")
    if empty := set(range(len(classes))) - set(train.labels.tolist()):
        raise RacError(f"class {classes[min(empty)]} has no training images")
    val, frames = _without_copies(train, val, frames)
    _check_count(len(val))
    if accuracy >= _NEAR_PERFECT:
        log.warning(
            "The model gets %.1f%% of the first %d validation images right. An easy task can reach that. "
            "But if the model was trained on these images, every threshold and guarantee below is wrong",
            100 * accuracy,
            min(len(validation), _SANITY_IMAGES),
        )
    return Job(trunk, classes, preprocessing, train, val, frames, scratch)


def _check_count(count: int) -> None:
    if count < MIN_VALIDATION_IMAGES:
        raise RacError(
            f"at least {MIN_VALIDATION_IMAGES} different validation images are needed, not {count}"
        )


def _checked_accuracy(trunk: Trunk, images: StoredImages) -> float:
    """Stops before the long work if the model, its settings and the folders don't belong together."""
    guesses = outputs_of(trunk.graph, trunk_batches(images, "checking the model")).argmax(1)
    accuracy, chance = float((guesses == images.labels).double().mean()), 1 / images.class_count
    if accuracy < chance + 0.15 * (1 - chance):
        raise RacError(
            f"the model gets {accuracy:.0%} of the validation images right, and guessing gets {chance:.0%}: "
            "check the weights, the class order, and the size, mean and std"
        )
    return accuracy


def _without_copies(
    training: StoredImages, validation: StoredImages, frames: StoredImages
) -> tuple[StoredImages, StoredImages]:
    """A guarantee counts images, so each must be new to the model and count once."""
    copies, repeats = Likeness.of(validation, frames).copies_and_repeats(Likeness.of(training))
    kept, count = [], len(validation)
    for name, images, rows in (
        ("validation", validation, slice(count)),
        ("unlabelled", frames, slice(count, None)),
    ):
        if 2 * (copied := int(copies[rows].sum())) > len(images):
            raise RacError(
                f"{copied} of the {len(images)} {name} images are training images too: {WHY_HELD_OUT}"
            )
        for flags, cause in ((copies[rows], "are training images too"), (repeats[rows], "repeat others")):
            if flags.any():
                log.warning("Left out %d %s images that %s", flags.sum(), name, cause)
        kept.append(images[~(copies | repeats)[rows]])
    return kept[0], kept[1]
