"""Knowing a preprocessed image by its pixels. Needs no torch."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from rac_runtime.pixels.images import Pixels

Hashes = NDArray[np.bytes_]
NO_HASHES: Hashes = np.empty(0, "S32")


def pixel_hashes(pixels: Pixels) -> Hashes:
    """One for each image of a batch."""
    return np.array([hashlib.sha256(image.tobytes()).digest() for image in pixels], NO_HASHES.dtype)


def short(hashes: Hashes) -> NDArray[np.uint32]:
    """Enough to know an image that comes again, and far too little to learn anything of it."""
    return np.ascontiguousarray(hashes).view("<u4")[::8].copy()
