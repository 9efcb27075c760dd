"""Labelled images as batches of uint8 tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rac_runtime import Preprocessing, RacError
from rac_runtime.classifier import batched


class Samples(Protocol):
    """A list or torch Dataset of (image, label). An image is a path, a PIL image or uint8 HWC pixels."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class LabelledImages:
    """Decodes on demand, so memory does not grow with the data."""

    def __init__(self, samples: Samples, preprocessing: Preprocessing, class_count: int) -> None:
        self._samples = samples
        self.preprocessing = preprocessing
        self.class_count = class_count

    def __len__(self) -> int:
        return len(self._samples)

    def _checked(self, label: Any) -> int:
        if not 0 <= int(label) < self.class_count:
            raise RacError(f"an image has the label {label}, but there are {self.class_count} classes")
        return int(label)

    def load(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """NHWC uint8 images and their labels."""
        pixels, labels = [], []
        for index in indices:
            image, label = self._samples[index]
            pixels.append(self.preprocessing.prepare(image.numpy() if isinstance(image, Tensor) else image))
            labels.append(self._checked(label))
        return torch.from_numpy(np.stack(pixels)), torch.tensor(labels)

    def batches(self, size: int, order: Sequence[int] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.load, batched(range(len(self)) if order is None else order, size))


def shuffled(count: int, *seed: int) -> list[int]:
    order: list[int] = np.random.default_rng(seed).permutation(count).tolist()
    return order
