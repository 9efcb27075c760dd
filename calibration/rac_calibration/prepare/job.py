"""Checks a model and its images, and gets them ready for a policy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from torch import nn

from rac_calibration.graph.capture import check_exportable
from rac_calibration.graph.trunk import Trunk, capture_trunk, float_copy
from rac_calibration.prepare.sanity import Sanity, check_size
from rac_calibration.prepare.saved_steps import SavedSteps, fresh_files, locked
from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.format.manifest import check_class_count
from rac_runtime.pixels.images import ImageSource
from rac_training.data.copies import Likeness
from rac_training.data.datasets import Labelled, Samples
from rac_training.data.holdout import WHY_HELD_OUT
from rac_training.data.sensor_depth import with_depth
from rac_training.data.stored_images import StoredImages

MIN_VALIDATION_IMAGES = 20
# Every candidate's scores on these are held in memory: 20,000 images for 1,000 classes.
_MAX_VALIDATION_SCORES = 20_000_000


@dataclass(frozen=True)
class Job:
    trunk: Trunk
    classes: Sequence[str]
    preprocessing: Preprocessing
    training: StoredImages
    validation: StoredImages
    unlabelled: StoredImages
    """Often none."""
    steps: SavedSteps
    device: str = "cpu"
    """For work on the training images. All that sets a threshold runs on the CPU, out of reach of TF32."""


class _Unlabelled:
    def __init__(self, images: Sequence[ImageSource]) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[ImageSource, int]:
        return self._images[index], 0


@contextmanager
def prepared_job(
    model: nn.Module,
    training: Samples,
    validation: Samples,
    unlabelled: Sequence[ImageSource],
    classes: Sequence[str],
    preprocessing: Preprocessing,
    expected_accuracy: float | None,
    workspace: Path,
    prepared: bool | None = None,
    device: str = "cpu",
) -> Iterator[Job]:
    check_class_count(len(classes))
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise RacError("there must be at least two classes, each with a name of its own")
    if expected_accuracy is not None and not 0 <= expected_accuracy <= 100:
        raise RacError(f"the expected accuracy is a percentage from 0 to 100, not {expected_accuracy}")
    if not len(training):
        raise RacError("there are no training images")
    _check_count(len(validation))
    model = float_copy(model)
    check_size(model, preprocessing, len(classes))
    sets = {
        name: Labelled(samples, classes, preprocessing, prepared)
        for name, samples in (
            ("training", training),
            ("validation", validation),
            ("unlabelled", _Unlabelled(unlabelled)),
        )
    }
    with locked(workspace), fresh_files(workspace, sets) as pixels:
        preprocessing = with_depth(preprocessing, *sets.values())

        def decode(name: str) -> StoredImages:
            return StoredImages.decode(sets[name], preprocessing, pixels[name])

        val = decode("validation")
        _check_count(len(val))
        trunk = capture_trunk(model, preprocessing, len(classes), val[:4].pixels())
        check_exportable(trunk.graph)
        Sanity(model, preprocessing, sets["validation"], val).check(trunk, expected_accuracy)
        train, no_labels = decode("training"), decode("unlabelled")
        if empty := set(range(len(classes))) - set(train.labels.tolist()):
            raise RacError(f"class {classes[min(empty)]} has no training images")
        val, no_labels = _without_copies(train, val, no_labels)
        _check_count(len(val))
        if len(val) + len(no_labels) > (most := _MAX_VALIDATION_SCORES // len(classes)):
            log.info(
                "With %d classes, %d of the validation and unlabelled images are used", len(classes), most
            )
            val, no_labels = val[:most], no_labels[: max(0, most - len(val))]
        digests = (images.digest() for images in (train, val, no_labels))
        identity = b"".join([version("rac-edge").encode(), *trunk.graph.to_files().values(), *digests])
        yield Job(
            trunk, classes, preprocessing, train, val, no_labels, SavedSteps(workspace, identity), device
        )


def _check_count(count: int) -> None:
    if count < MIN_VALIDATION_IMAGES:
        raise RacError(
            f"at least {MIN_VALIDATION_IMAGES} different validation images are needed, not {count}"
        )


def _without_copies(
    training: StoredImages, validation: StoredImages, unlabelled: StoredImages
) -> tuple[StoredImages, StoredImages]:
    """A guarantee counts images, so each must be new to the model and count once."""
    copies, repeats = Likeness.of(validation, unlabelled).copies_and_repeats(Likeness.of(training))
    kept, count = [], len(validation)
    for name, images, rows in (
        ("validation", validation, slice(count)),
        ("unlabelled", unlabelled, slice(count, None)),
    ):
        if 2 * (copied := int(copies[rows].sum())) > len(images):
            raise RacError(
                f"{copied} of the {len(images)} {name} images are training images too: {WHY_HELD_OUT}"
            )
        for flags, cause in ((copies[rows], "are training images too"), (repeats[rows], "repeat others")):
            if flags.any():
                log.warning("Left out %d %s images that %s", flags.sum(), name, cause)
        kept.append(images[np.flatnonzero(~(copies | repeats)[rows]).tolist()])
    return kept[0], kept[1]
