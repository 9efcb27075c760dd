"""Labelled images, decoded once."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from rac_runtime import Preprocessing
from rac_runtime.errors import UnreadableImage, log, summary
from rac_runtime.labelled import readable
from rac_runtime.pixels.images import ImageSource
from rac_runtime.pixels.intake import batched
from rac_training.data.datasets import Labelled, shuffled
from rac_training.data.hashes import NO_HASHES, Hashes, pixel_hashes
from rac_training.data.rows import RowFile

_BATCH = 32


@dataclass(frozen=True)
class StoredImages:
    """Preprocessed pixels on disk, in shuffled order, so that any run of them is a fair sample."""

    file: RowFile
    file_hashes: Hashes
    """For each row of the file."""
    rows: Tensor
    labels: Tensor
    origins: Tensor
    """Each image's position among the samples."""
    class_count: int

    @classmethod
    def decode(cls, samples: Labelled, preprocessing: Preprocessing, path: Path) -> "StoredImages":
        """Unreadable images are reported and left out. The progress bar takes its title from the path."""

        def tagged() -> Iterator[tuple[ImageSource, tuple[int, int]]]:
            for index in shuffled(len(samples), 0):
                try:
                    image, label = samples[index]
                except (OSError, UnreadableImage) as error:  # a Dataset decodes its files itself
                    log.error("cannot read %s image %d: %s", path.name, index, summary(error))
                else:
                    yield image, (label, index)

        file, tags = RowFile(path, preprocessing.shape, np.uint8), list[tuple[int, int]]()
        decoded, hashes = readable(tagged(), preprocessing), [NO_HASHES]
        bar = tqdm(decoded, f"reading {path.name} images", len(samples), leave=False, disable=None)
        for batch in batched(bar, _BATCH):
            pixels = np.stack([image for image, _ in batch])
            file.append(pixels)
            hashes.append(pixel_hashes(pixels))
            tags += [tag for _, tag in batch]
        labels, origins = torch.tensor(tags, dtype=torch.long).view(-1, 2).T.contiguous()
        return cls(
            file, np.concatenate(hashes), torch.arange(len(tags)), labels, origins, len(samples.classes)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Tensor | slice | list[int]) -> "StoredImages":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen], origins=self.origins[chosen])

    @property
    def hashes(self) -> Hashes:
        return self.file_hashes.take(self.rows.numpy())

    def pixels(self, indices: Sequence[int] | None = None) -> Tensor:
        """NHWC uint8."""
        rows = self.rows if indices is None else self.rows[list(indices)]
        return torch.from_numpy(self.file.take(rows.tolist()))

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.pixels, batched(range(len(self)), size))

    def digest(self) -> bytes:
        """Of the pixels and labels, in order."""
        return hashlib.sha256(self.labels.numpy().tobytes() + self.hashes.tobytes()).digest()
