"""From labelled images to preprocessed pixels, past those that cannot be read."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import TypeVar

import numpy as np

from rac_runtime.cores import available_cores
from rac_runtime.errors import RacError, UnreadableImage, log
from rac_runtime.pixels.images import ImageSource, Pixels, Preprocessing
from rac_runtime.pixels.intake import batched
from rac_runtime.pixels.read_ahead import decoded_groups
from rac_runtime.quality import Labels

Label = TypeVar("Label")
_AHEAD = 32


def readable(
    samples: Iterable[tuple[ImageSource, Label]], preprocessing: Preprocessing
) -> Generator[tuple[Pixels, Label], None, None]:
    """In order. An unreadable image is logged as an error, which a command's exit status then shows."""
    labels: deque[Label] = deque()

    def sources() -> Iterator[ImageSource]:
        for source, label in samples:
            labels.append(label)
            yield source

    with closing(decoded_groups(sources(), preprocessing.prepare, _AHEAD, available_cores())) as groups:
        for decoded in chain.from_iterable(groups):
            label = labels.popleft()
            if isinstance(decoded, UnreadableImage):
                log.error("%s", decoded)
            elif isinstance(decoded, RacError):
                raise decoded
            else:
                yield decoded, label


def in_batches(
    samples: Iterable[tuple[ImageSource, int]], preprocessing: Preprocessing, size: int
) -> Iterator[tuple[Pixels, Labels]]:
    batch = None
    for batch in batched(readable(samples, preprocessing), size):
        yield np.stack([pixels for pixels, _ in batch]), np.array([label for _, label in batch])
    if batch is None:
        raise RacError("none of the images can be read")
