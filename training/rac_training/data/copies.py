"""Finding images that repeat others, also after resizing or recompression. Needs no torch."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels
from rac_training.data.hashes import Hashes, pixel_hashes

if TYPE_CHECKING:
    from rac_training.data.stored_images import StoredImages

Flags = NDArray[np.bool_]
_SIDE = 8
_BATCH = 32
_DISTANCES_AT_ONCE = 1 << 23
# A ratio of distances, since a fixed camera makes all the images of a class alike.
_NEAR = 0.25
# An image may be near this many originals and be a copy of them. More are what a fixed camera always sees.
_MOST_VERSIONS = 8
_LEVELS_CHANGED_BY_SAVING = 4


class Likeness(NamedTuple):
    """A hash and a thumbnail of each image. A label of -1 is unknown."""

    hashes: Hashes
    thumbnails: NDArray[np.float32]
    labels: Labels

    @classmethod
    def of_pixels(cls, pixels: Pixels, labels: Labels) -> "Likeness":
        return cls(pixel_hashes(pixels), _thumbnails(pixels), labels)

    @classmethod
    def joined(cls, parts: Sequence["Likeness"]) -> "Likeness":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def of(cls, labelled: "StoredImages", unlabelled: "StoredImages | None" = None) -> "Likeness":
        sets = [images for images in (labelled, unlabelled) if images]
        hashes = np.concatenate([images.hashes for images in sets])
        thumbnails = [_thumbnails(pixels.numpy()) for images in sets for pixels in images.batches(_BATCH)]
        labels = np.full(len(hashes), -1)
        labels[: len(labelled)] = labelled.labels.numpy()
        return cls(hashes, np.concatenate(thumbnails), labels)

    def copies_and_repeats(self, originals: "Likeness") -> tuple[Flags, Flags]:
        """Which images copy an original, and which others repeat an earlier image, as video frames do.

        A copy is far nearer to one original, or a few versions of it, than to any other. It may be mirrored,
        as training mirrors images too. A repeat is far nearer to an earlier image than to any original.
        """
        distinct = np.unique(originals.hashes, return_index=True)[1]
        originals = Likeness._make(column[distinct] for column in originals)
        (near, gaps), (near_in_a_mirror, _) = (own._near(originals) for own in (self, self._mirrored()))
        copies = np.isin(self.hashes, originals.hashes) | near | near_in_a_mirror
        return copies, self._nearer_than(_NEAR * gaps) & ~copies

    def _mirrored(self) -> "Likeness":
        flipped = self.thumbnails.reshape(len(self.hashes), _SIDE, _SIDE, -1)[:, :, ::-1]
        return self._replace(thumbnails=flipped.reshape(self.thumbnails.shape))

    def _near(self, originals: "Likeness") -> tuple[Flags, NDArray[np.float64]]:
        """Which images are far nearer to a few originals than to the rest, and how near each comes to one."""
        near, gaps = np.empty(len(self.hashes), np.bool_), np.empty(len(self.hashes))
        for rows, distances in self._distances(originals):
            count = min(_MOST_VERSIONS + 1, len(originals.hashes))
            nearest = np.sort(np.partition(distances, count - 1)[:, :count])
            gaps[rows] = nearest[:, 0]
            apart = (nearest[:, :-1] < _NEAR * nearest[:, 1:]).any(1)
            near[rows] = apart & self._agree(rows, originals.labels[distances.argmin(1)])
        return near, gaps

    def repeats(self) -> Flags:
        """With no originals for scale: as near to an earlier image as saving it again would leave it."""
        gaps = np.empty(len(self.hashes))
        for rows, distances in self._distances(self):
            gaps[rows] = distances.min(1, initial=np.inf, where=self.labels[rows, None] != self.labels)
        return self._nearer_than(np.minimum(_NEAR * gaps, _LEVELS_CHANGED_BY_SAVING))

    def _nearer_than(self, limits: NDArray[np.float64]) -> Flags:
        """Which images are that near to an earlier one, or the same."""
        repeats = np.ones(len(limits), np.bool_)
        repeats[np.unique(self.hashes, return_index=True)[1]] = False
        for rows, distances in self._distances(self):
            distances[np.arange(len(limits)) >= rows[:, None]] = np.inf
            near = distances.min(1) < limits[rows]
            repeats[rows] |= near & self._agree(rows, self.labels[distances.argmin(1)])
        return repeats

    def _agree(self, rows: NDArray[np.intp], labels: Labels) -> Flags:
        """A small flaw on a standard part makes a near copy with another label, which is new evidence."""
        return np.asarray((self.labels[rows] == labels) | (self.labels[rows] < 0))

    def _distances(self, others: "Likeness") -> Iterator[tuple[NDArray[np.intp], NDArray[np.float64]]]:
        """Root-mean-square, in levels of a pixel."""
        theirs = others.thumbnails.astype(np.float64)  # float32 would round small distances to nothing
        squares, count = np.square(theirs).sum(1), len(self.hashes)
        step = max(1, _DISTANCES_AT_ONCE // len(theirs))
        for rows in np.split(np.arange(count), range(step, count, step)):
            ours = self.thumbnails[rows].astype(np.float64)
            sums = -2 * ours @ theirs.T
            sums += squares
            sums += np.square(ours).sum(1)[:, None]
            yield rows, np.sqrt(np.maximum(sums, 0, out=sums) / theirs.shape[1], out=sums)


def _thumbnails(pixels: Pixels) -> NDArray[np.float32]:
    count, height, width, _ = pixels.shape
    rows = _averaging(height) @ pixels.reshape(count, height, -1).astype(np.float32)
    return (_averaging(width) @ rows.reshape(count, _SIDE, width, -1)).reshape(count, -1)


def _averaging(size: int) -> NDArray[np.float32]:
    """A row for each cell of a thumbnail's side, which takes the mean of the pixels that the cell touches."""
    cells, pixels = np.arange(_SIDE)[:, None], np.arange(size)
    touched = (pixels >= cells * size // _SIDE) & (pixels < (cells + 1) * size / _SIDE)
    return np.asarray(touched / touched.sum(1, keepdims=True), np.float32)
