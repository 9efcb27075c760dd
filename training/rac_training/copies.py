"""Finding images that repeat others, also after resizing or recompression."""

import hashlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rac_training.stored_images import StoredImages

_SIDE = 8
_BATCH = 32
_BLOCK = 1024
# Of the usual distance between neighbours. Relative, since a fixed camera makes all images alike.
_NEAR = 0.25


class Likeness:
    """A hash and a thumbnail of each image."""

    def __init__(self, images: StoredImages) -> None:
        self.labels = images.labels
        self.hashes: list[bytes] = []
        self.thumbnails = torch.empty(len(images), 3 * _SIDE * _SIDE)
        for pixels, thumbnails in zip(images.batches(_BATCH), self.thumbnails.split(_BATCH), strict=False):
            self.hashes += [hashlib.sha256(image.data).digest() for image in pixels.numpy()]
            thumbnails[:] = F.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2) - 128.0, _SIDE).flatten(1)

    def copies_of(self, originals: "Likeness", labelled: bool) -> Tensor:
        """Which images have an original's pixels, or are far nearer to one than its neighbours are."""
        known = set(originals.hashes)
        copies = torch.tensor([mark in known for mark in self.hashes], dtype=torch.bool)
        if len(known) < 2 or not len(copies):
            return copies
        # The nearest to an original is itself, so its neighbour comes second.
        usual = torch.cat([d[:, 1] for d, _ in originals._nearest(originals.thumbnails[:_BLOCK])]).median()
        distances, positions = (
            torch.cat(c)[:, 0] for c in zip(*originals._nearest(self.thumbnails), strict=True)
        )
        # A small flaw on a standard part makes a near copy with another label, which is no leak.
        alike = (self.labels == originals.labels[positions]) | (not labelled)
        return copies | (alike & (distances < _NEAR * usual))

    def _nearest(self, thumbnails: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        centre = self.thumbnails.mean(0)  # small numbers keep small distances exact
        centred = self.thumbnails - centre
        for block in thumbnails.split(max(1, _BLOCK * _BLOCK * 16 // len(centred))):
            distances, positions = torch.cdist(block - centre, centred).topk(2, largest=False)
            yield distances, positions
