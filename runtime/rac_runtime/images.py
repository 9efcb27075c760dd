"""Decoding, resizing and cropping, shared by training, calibration and the runtime."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rac_runtime.errors import RacError, summary

Pixels = NDArray[np.uint8]
ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]
MAX_SIDE = 4096
_AT_MOST_16_BITS = ("PNG", "PPM")


class Preprocessing(Struct, frozen=True):
    """How a photo becomes the model's input. Normalisation is recorded here but runs in the graph."""

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.height <= MAX_SIDE and 0 < self.width <= MAX_SIDE):
            raise RacError(f"the size must be from 1 to {MAX_SIDE} pixels, not {self.height}x{self.width}")
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise RacError("mean and std need three values each for an RGB model, or one each for a grey one")
        if not all(math.isfinite(m) for m in self.mean) or not all(0 < s < math.inf for s in self.std):
            raise RacError("mean must be finite and std above 0")
        if max(self.mean) > 1:
            raise RacError("mean and std apply to pixels scaled to 0..1: divide them by 255")
        if not 0 < self.crop <= 1:
            raise RacError(f"crop is the fraction of the photo to keep, above 0 and up to 1, not {self.crop}")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    def prepare(self, source: ImageSource) -> Pixels:
        """The centre of the image at the model's size. An image already at that size is left as it is."""
        if isinstance(source, np.ndarray):
            check_pixels(source, dimensions=(3,))
            if source.shape == self.shape:
                return source.copy()  # a camera may refill its buffer before the batch runs
            image = Image.fromarray(source)
        else:
            image = decode(source)
        if image.size != (self.width, self.height):
            scale = min(image.width / self.width, image.height / self.height) * self.crop
            left = max(0.0, image.width - self.width * scale) / 2
            top = max(0.0, image.height - self.height * scale) / 2
            box = (left, top, image.width - left, image.height - top)
            image = image.resize((self.width, self.height), Image.Resampling.BILINEAR, box)
        return np.asarray(image)


def check_pixels(array: NDArray[Any], dimensions: tuple[int, ...]) -> None:
    if array.dtype != np.uint8:
        raise RacError(f"images must be uint8 pixels, not {array.dtype}: rac-edge normalises them itself")
    if array.ndim not in dimensions or array.shape[-1] != 3 or 0 in array.shape[-3:]:
        raise RacError(f"an image must be RGB with shape (height, width, 3); this array is {array.shape}")


def decode(source: object) -> Image.Image:
    """An upright 8-bit RGB image from a path or a PIL image."""
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise RacError(f"an image must be a path, a PIL image or a uint8 array, not {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        with Image.open(Path(source)) as image:
            return _upright_rgb(image)
    except Exception as error:  # Pillow raises many kinds on damaged pixels and tags
        raise RacError(f"cannot read image {source}: {summary(error)}") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format not in _AT_MOST_16_BITS):
        raise ValueError("32-bit pixels have no known range")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")
