"""Finding how many bits the values in 16-bit files use."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import UnreadableImage, log
from rac_runtime.pixels.depth import is_dark, telling_peak
from rac_runtime.pixels.opening import opened
from rac_training.data.datasets import Labelled, shuffled

# Of each set. A file that was not among them and does not fit is refused when it is decoded.
_SURVEYED_IMAGES = 500
_SENSOR_DEPTHS = (8, 10, 12, 14, 16)


def with_depth(preprocessing: Preprocessing, *sets: Labelled) -> Preprocessing:
    """With the least usual depth that holds the images' values, unless it has a depth or they need none."""
    peaks = [] if preprocessing.depth else [peak for samples in sets for peak in _peaks(samples)]
    if not peaks:
        return preprocessing
    depth = next(bits for bits in _SENSOR_DEPTHS if max(peaks) < 1 << bits)
    dark = sum(is_dark(peak, depth) for peak in peaks)
    if dark and not preprocessing.allow_dark:
        raise RacError(
            f"the values in 16-bit files reach {max(peaks)}, but {dark} of {len(peaks)} files stay under a "
            "sixteenth of that range: give --allow-dark if those are dark, or --depth to leave out misfits"
        )
    log.info("The values in 16-bit files reach %d, so they are read with --depth %d", max(peaks), depth)
    return replace(preprocessing, depth=depth)


def _peaks(samples: Labelled) -> Iterator[int]:
    for index in shuffled(len(samples), 0)[:_SURVEYED_IMAGES]:
        peak = 0
        with suppress(OSError, UnreadableImage):  # decoding will say what is wrong
            source, _ = samples[index]
            if not isinstance(source, np.ndarray):
                with opened(source) as image:
                    peak = telling_peak(image)
        if peak:
            yield peak
