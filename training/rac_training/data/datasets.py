"""Labelled images as a Python program gives them: lists and torch Datasets."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Subset

from rac_runtime import Preprocessing, RacError
from rac_runtime.labelled.folders import as_text, class_label, loosely
from rac_runtime.pixels.images import Cropped, ImageSource, Uncropped, check_pixels, marked


class Samples(Protocol):
    """A list or torch Dataset of (image, label). An image is a path, a PIL image or uint8 HWC pixels."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def own_classes(samples: Samples) -> list[str] | None:
    """The names that torchvision's data sets carry."""
    classes = getattr(_whole(samples), "classes", None)
    named = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    return list(map(as_text, classes or ())) if named else None


def _whole(samples: object) -> object:
    return _whole(samples.dataset) if isinstance(samples, Subset) else samples


class Labelled:
    """Samples whose labels are checked, and are positions in `classes`.

    With `preprocessing`, each image in memory is marked as cropped or not, so that it is read in the same way
    under any other preprocessing that is tried. `prepared` says which they are.
    """

    def __init__(
        self,
        samples: Samples,
        classes: Sequence[str],
        preprocessing: Preprocessing | None = None,
        prepared: bool | None = None,
    ) -> None:
        self._samples, self.classes = samples, classes
        self._preprocessing, self._prepared = preprocessing, prepared
        self._transformed = getattr(_whole(samples), "transform", None) is not None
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
        position = _position(label, len(self.classes))
        return self._marked(image, self._preprocessing) if self._preprocessing else image, position

    def _marked(self, image: ImageSource, preprocessing: Preprocessing) -> ImageSource:
        prepared = self._prepared
        if isinstance(image, Image.Image) and (prepared or self._transformed):  # that may have cropped it
            preprocessing.is_input(image.height, image.width, prepared)
            return marked(preprocessing.prepare(image, True), True) if prepared else image
        if isinstance(image, np.ndarray) and not isinstance(image, Cropped | Uncropped):
            check_pixels(image, dimensions=(3,))
            return marked(image, preprocessing.is_input(image.shape[0], image.shape[1], prepared))
        return image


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
