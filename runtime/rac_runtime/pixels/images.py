"""Decoding, resizing and cropping, shared by training, calibration and the runtime."""

import math
import os
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image

from rac_runtime.errors import BadArgument, RacError
from rac_runtime.pixels.depth import DEPTHS, in_8_bits
from rac_runtime.pixels.opening import MAX_PIXELS, opened, too_large, upright_turn

Pixels = NDArray[np.uint8]
ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]
Box = tuple[float, float, float, float]
Colour = tuple[int, int, int]
Interpolation = Literal["bilinear", "bicubic"]
MAX_SIDE = 4096
WHITE = (255, 255, 255)
_UINT8 = np.dtype(np.uint8)
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# A JPEG is decoded at a half to an eighth of its size, while that leaves the resize this much to shrink.
_SHRINK_LEFT = 2


class Cropped(np.ndarray):
    """Pixels that are known to have had the model's crop."""


class Uncropped(np.ndarray):
    """Pixels that are known to be a whole photo."""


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
    background: Colour = WHITE
    """The red, green and blue that show through transparent pixels."""
    depth: int | None = None
    """The bits that 16-bit files use, found in training and calibration. None takes only full-range ones."""
    allow_dark: bool = False
    """Take a 16-bit file that stays under a sixteenth of that range as dark, and not as of another depth."""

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
        levels = self.background if isinstance(self.background, tuple) else ()
        if len(levels) != 3 or not all(type(level) is int and 0 <= level <= 255 for level in levels):
            raise RacError(f"the background is three whole numbers from 0 to 255, not {self.background!r}")
        if self.depth is not None and (type(self.depth) is not int or self.depth not in DEPTHS):
            raise RacError(f"the depth is a whole number of bits from 8 to 16, not {self.depth!r}")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    def prepare(self, source: ImageSource, prepared: bool | None = None) -> Pixels:
        """The centre of the image at the model's size. `prepared` says whether it is that already."""
        if not isinstance(source, np.ndarray):
            enough = _SHRINK_LEFT * max(self.height, self.width) / self.crop
            image = decode(source, enough, self.background, self.depth, self.allow_dark)
            return self.resize(image, self.box(image.height, image.width, bool(prepared)))
        check_pixels(source, dimensions=(3,))
        height, width, _ = source.shape
        if prepared is None and isinstance(source, Cropped):
            return replace(self, crop=1.0).prepare(source, False)
        if prepared is None and isinstance(source, Uncropped):
            prepared = False
        if self.is_input(height, width, prepared):
            return np.array(source, order="C")  # a camera may refill its buffer before the batch runs
        return self.resize(Image.fromarray(source), self.box(height, width))

    def is_input(self, height: int, width: int, prepared: bool | None) -> bool:
        """Whether an image of this size needs no crop and no resize. None leaves that to its size."""
        if height != self.height or width != self.width:
            if prepared:
                raise BadArgument(
                    f"a prepared image has the model's size, {self.height}x{self.width}, not {height}x{width}"
                )
            return False
        if prepared is None and self.crop < 1:
            raise BadArgument(
                f"these pixels have the model's size, {height}x{width}, and may or may not have had its crop "
                f"of {self.crop:.4g}: pass prepared=True if they have and prepared=False if not, "
                "to this call or to the np.savez that writes their file"
            )
        return prepared or self.crop == 1

    def resize(self, image: Image.Image, box: Box) -> Pixels:
        return np.asarray(image.resize((self.width, self.height), _FILTERS[self.interpolation], box))

    def box(self, height: int, width: int, prepared: bool | None = False) -> Box:
        """The left, top, right and bottom of what is kept of an image of this size."""
        if self.is_input(height, width, prepared):
            return 0, 0, width, height
        across, down = width / self.width, height / self.height
        if not self.squash:
            across = down = min(across, down)
        left = max(0.0, width - self.width * (across * self.crop)) / 2
        top = max(0.0, height - self.height * (down * self.crop)) / 2
        return left, top, width - left, height - top


def check_pixels(array: NDArray[Any], dimensions: tuple[int, ...]) -> None:
    if array.dtype != _UINT8:
        raise RacError(f"images must be uint8 pixels, not {array.dtype}: rac-edge normalises them itself")
    shape = array.shape
    if len(shape) not in dimensions or shape[-1] != 3 or not (area := shape[-3] * shape[-2]):
        raise RacError(f"an image must be RGB with shape (height, width, 3); this array is {shape}")
    if area > MAX_PIXELS:
        raise RacError(too_large(*shape[-3:-1]))


def marked(pixels: Pixels, prepared: bool | None) -> Pixels:
    """A view that carries the answer with it, as the images of a labelled set must."""
    return pixels if prepared is None else pixels.view(Cropped if prepared else Uncropped)


def decode(
    source: object,
    enough: float = MAX_PIXELS,
    background: Colour = WHITE,
    depth: int | None = None,
    allow_dark: bool = False,
) -> Image.Image:
    """Upright, opaque 8-bit RGB from a path or a PIL image. A file may be shrunk to sides of `enough`."""
    with opened(source) as image:
        if image is not source and min(image.size) >= 2 * enough and image.format in ("JPEG", "MPO"):
            image.draft(None, (math.ceil(enough), math.ceil(enough)))
        shown = _on_background(in_8_bits(image, depth, allow_dark), background)
        turn = upright_turn(image)
        return shown if turn is None else shown.transpose(turn)


def _on_background(image: Image.Image, background: Colour) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer, shown = image.convert("RGBA"), Image.new("RGB", image.size, background)
    shown.paste(layer, mask=layer)
    return shown
