"""Labelled images, decoded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from rac_runtime.classifier import batched
from rac_training.datasets import LabelledImages, shuffled
from rac_training.rows import RowFile

_BATCH = 32


@dataclass(frozen=True)
class StoredImages:
    """Preprocessed pixels on disk, in shuffled order, so that any run of them is a fair sample."""

    file: RowFile
    rows: Tensor
    labels: Tensor
    class_count: int

    @classmethod
    def decode(cls, images: LabelledImages, path: Path, title: str) -> "StoredImages":
        file = RowFile(path, images.preprocessing.shape, np.uint8)
        labels: list[int] = []
        with tqdm(desc=title, total=len(images), leave=False, disable=None) as bar:
            for pixels, batch_labels in images.batches(_BATCH, shuffled(len(images), 0)):
                file.append(pixels.numpy())
                labels += batch_labels.tolist()
                bar.update(len(pixels))
        return cls(
            file, torch.arange(len(labels)), torch.tensor(labels, dtype=torch.long), images.class_count
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Tensor | slice | list[int]) -> "StoredImages":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def pixels(self, indices: Sequence[int] | None = None) -> Tensor:
        """NHWC uint8."""
        rows = self.rows if indices is None else self.rows[list(indices)]
        return torch.from_numpy(self.file.take(rows.tolist()))

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.pixels, batched(range(len(self)), size))
