"""Decoding, resizing and cropping, shared by training, calibration and the runtime."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rac_runtime.errors import RacError, UnreadableImage, require, summary

Pixels = NDArray[np.uint8]
ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]
Box = tuple[float, float, float, float]
Interpolation = Literal["bilinear", "bicubic"]
MAX_SIDE = 4096
MAX_PIXELS = 256_000_000
HEIC_SUFFIXES = (".heic", ".heif")
_AT_MOST_16_BITS = ("PNG", "PPM")
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# A JPEG is decoded at a half to an eighth of its size, while that leaves the resize this much to shrink.
_SHRINK_LEFT = 2


class Preprocessing(Struct, frozen=True):
    """How a photo becomes the model's input. Normalisation is recorded here but runs in the graph."""

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0
    interpolation: Interpolation = "bilinear"
    squash: bool = False
    """Stretch a photo to the model's aspect ratio, where the default cuts its sides off."""
    bgr: bool = False
    """The model takes blue first, and `mean` and `std` are in that order. Images are given as RGB still."""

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
        if self.interpolation not in _FILTERS:
            raise RacError(f"the interpolation must be {' or '.join(_FILTERS)}, not {self.interpolation!r}")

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
            image = decode(source, _SHRINK_LEFT * max(self.height, self.width) / self.crop)
        return self.resize(image, self.box(image.height, image.width))

    def resize(self, image: Image.Image, box: Box) -> Pixels:
        return np.asarray(image.resize((self.width, self.height), _FILTERS[self.interpolation], box))

    def box(self, height: int, width: int) -> Box:
        """The left, top, right and bottom of what is kept of an image of this size."""
        if (height, width) == (self.height, self.width):
            return 0, 0, width, height
        across, down = width / self.width, height / self.height
        if not self.squash:
            across = down = min(across, down)
        left = max(0.0, width - self.width * (across * self.crop)) / 2
        top = max(0.0, height - self.height * (down * self.crop)) / 2
        return left, top, width - left, height - top


def check_pixels(array: NDArray[Any], dimensions: tuple[int, ...]) -> None:
    if array.dtype != np.uint8:
        raise RacError(f"images must be uint8 pixels, not {array.dtype}: rac-edge normalises them itself")
    if array.ndim not in dimensions or array.shape[-1] != 3 or 0 in array.shape[-3:]:
        raise RacError(f"an image must be RGB with shape (height, width, 3); this array is {array.shape}")
    if array.shape[-3] * array.shape[-2] > MAX_PIXELS:
        raise RacError(_too_large(*array.shape[-3:-1]))


def decode(source: object, enough: float = MAX_PIXELS) -> Image.Image:
    """An upright 8-bit RGB image from a path or a PIL image. A file may be shrunk to sides of `enough`."""
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise RacError(f"an image must be a path, a PIL image or a uint8 array, not {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(_within_limit(source))
        if os.fspath(source).lower().endswith(HEIC_SUFFIXES):
            _teach_pillow_heic()
        with Image.open(Path(source)) as image:
            if min(_within_limit(image).size) >= 2 * enough and image.format in ("JPEG", "MPO"):
                image.draft(None, (math.ceil(enough), math.ceil(enough)))
            return _upright_rgb(image)
    except Exception as error:  # Pillow raises many kinds on damaged pixels and tags
        raise UnreadableImage(f"cannot read image {source}: {summary(error)}") from error


@cache
def _teach_pillow_heic() -> None:
    require("pillow_heif").register_heif_opener()


def _too_large(height: int, width: int) -> str:
    return f"{height}x{width} pixels are over the limit of {MAX_PIXELS // 10**6} megapixels"


def _within_limit(image: Image.Image) -> Image.Image:
    if image.height * image.width > MAX_PIXELS:
        raise ValueError(_too_large(image.height, image.width))
    return image


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format not in _AT_MOST_16_BITS):
        raise ValueError("32-bit pixels have no known range")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # alpha is dropped, and a palette's would draw a warning
    return image.convert("RGB")
