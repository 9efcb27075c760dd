"""Finding images that repeat others, also after resizing or recompression."""

import hashlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rac_training.stored_images import StoredImages

_SIDE = 8
_BATCH = 32
_DISTANCES_AT_ONCE = 1 << 24
# A ratio of distances, since a fixed camera makes all the images of a class alike.
_NEAR = 0.25


class Likeness:
    """A hash and a thumbnail of each image."""

    def __init__(self, hashes: list[bytes], thumbnails: Tensor, labels: Tensor) -> None:
        """A label of -1 is unknown."""
        self.hashes, self.thumbnails, self.labels = hashes, thumbnails, labels

    @classmethod
    def of(cls, labelled: StoredImages, unlabelled: StoredImages | None = None) -> "Likeness":
        sets = [labelled, *([unlabelled] if unlabelled else [])]
        hashes: list[bytes] = []
        thumbnails = torch.empty(sum(map(len, sets)), 3 * _SIDE * _SIDE)
        for pixels in (batch for images in sets for batch in images.batches(_BATCH)):
            small = F.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), _SIDE)
            thumbnails[len(hashes) : len(hashes) + len(pixels)] = small.flatten(1)
            hashes += [hashlib.sha256(image.data).digest() for image in pixels.numpy()]
        return cls(hashes, thumbnails, F.pad(labelled.labels, (0, len(hashes) - len(labelled)), value=-1))

    def copies_and_repeats(self, originals: "Likeness") -> tuple[Tensor, Tensor]:
        """Which images copy an original, and which others repeat an earlier image, as video frames do.

        A copy is far nearer to one original than to any other. A repeat is far nearer to an earlier image
        than to any original.
        """
        known, first = set(originals.hashes), dict[bytes, int]()
        copies = torch.tensor([mark in known for mark in self.hashes])
        repeats = torch.tensor([first.setdefault(mark, i) != i for i, mark in enumerate(self.hashes)])
        gaps = torch.empty(len(copies))
        for rows, distances in self._distances(originals):
            nearest, positions = distances.topk(2, largest=False)
            gaps[rows] = nearest[:, 0]
            near = nearest[:, 0] < _NEAR * nearest[:, 1]
            copies[rows] |= near & self._agree(rows, originals.labels[positions[:, 0]])
        for rows, distances in self._distances(self):
            nearest, positions = distances.masked_fill_(
                torch.arange(len(gaps)) >= rows[:, None], torch.inf
            ).min(1)
            repeats[rows] |= (nearest < _NEAR * gaps[rows]) & self._agree(rows, self.labels[positions])
        return copies, repeats & ~copies

    def _agree(self, rows: Tensor, labels: Tensor) -> Tensor:
        """A small flaw on a standard part makes a near copy with another label, which is new evidence."""
        return (self.labels[rows] == labels) | (self.labels[rows] < 0)

    def _distances(self, others: "Likeness") -> Iterator[tuple[Tensor, Tensor]]:
        theirs = others.thumbnails.double()  # float32 would round small distances to nothing
        for rows in torch.arange(len(self.hashes)).split(max(1, _DISTANCES_AT_ONCE // len(theirs))):
            yield rows, torch.cdist(self.thumbnails[rows].double(), theirs).float()
