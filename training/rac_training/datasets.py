"""Labelled images as a Python program gives them: lists and torch Datasets."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from rac_runtime import RacError
from rac_runtime.folders import class_label, loosely
from rac_runtime.images import ImageSource


class Samples(Protocol):
    """A list or torch Dataset of (image, label). An image is a path, a PIL image or uint8 HWC pixels."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def own_classes(samples: Samples) -> list[str] | None:
    """The names that torchvision's data sets carry."""
    if isinstance(samples, Subset):
        return own_classes(samples.dataset)  # type: ignore[arg-type]
    classes = getattr(samples, "classes", None)
    return list(classes) if isinstance(classes, list) and all(isinstance(c, str) for c in classes) else None


class Labelled:
    """Samples whose labels are checked, and are positions in `classes`."""

    def __init__(self, samples: Samples, classes: Sequence[str]) -> None:
        self._samples, self.classes = samples, classes
        own = own_classes(samples)
        # An ImageFolder that lacks a class numbers the later ones differently. Other names only rename them.
        named = own and ({*map(loosely, own)} <= {*map(loosely, classes)} or len(own) < len(classes))
        self._names = own if named else None

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[ImageSource, int]:
        sample = self._samples[index]
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise RacError(f"each sample must be a pair of image and label, not this {type(sample).__name__}")
        image, label = sample
        if self._names and not isinstance(label, str):
            label = self._names[_position(label, len(self._names))]
        if isinstance(label, str):
            label = class_label(label, self.classes, f"the label {label}")
        image = image.numpy(force=True) if isinstance(image, Tensor) else image
        return image, _position(label, len(self.classes))


def _position(label: Any, class_count: int) -> int:
    try:
        position = operator.index(int(label) if int(label) == label else label)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RacError(f"a label must be a class's name or position, not {label!r}") from error
    if not 0 <= position < class_count:
        raise RacError(f"an image has the label {position}, but there are {class_count} classes")
    return position


def shuffled(count: int, *seed: int) -> list[int]:
    order: list[int] = np.random.default_rng(seed).permutation(count).tolist()
    return order
