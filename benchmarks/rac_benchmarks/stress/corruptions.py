"""What happens to a camera's images, applied to a batch at the model's size."""

import io
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from rac_runtime.pixels.images import Pixels

Corruption = Callable[[Pixels, Generator], Pixels]
_SMALL_SIDE = 32
_PHOTONS_AT_WHITE = 2000
_HAZE_LEVEL = 200


def _pixels(levels: NDArray[Any]) -> Pixels:
    return np.asarray(levels.round().clip(0, 255), np.uint8)


def _each(images: Pixels, change: Callable[[Image.Image], Image.Image]) -> Pixels:
    return np.stack([np.asarray(change(Image.fromarray(image))) for image in images])


def _blur(sigma: float, images: Pixels, _: Generator) -> Pixels:
    """`sigma` is in pixels at 32 a side. Larger images hold finer detail, so it grows as the root only."""
    kernel = ImageFilter.GaussianBlur(sigma * math.sqrt(min(images.shape[1:3]) / _SMALL_SIDE))
    return _each(images, lambda image: image.filter(kernel))


def _noise(sigma: float, images: Pixels, random: Generator) -> Pixels:
    return _pixels(images + 255 * sigma * random.standard_normal(images.shape, np.float32))


def _low_light(gain: float, images: Pixels, random: Generator) -> Pixels:
    """Darker, with the shot noise of counting fewer photons."""
    per_level = _PHOTONS_AT_WHITE / 255
    return _pixels(random.poisson(images * (gain * per_level)) / per_level)


def _haze(share: float, images: Pixels, _: Generator) -> Pixels:
    return _pixels(images * (1 - share) + _HAZE_LEVEL * share)


def _jpeg(quality: int, images: Pixels, _: Generator) -> Pixels:
    def recoded(image: Image.Image) -> Image.Image:
        image.save(stream := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(stream)

    return _each(images, recoded)


CORRUPTIONS: dict[str, Corruption] = {
    "mild blur": partial(_blur, 0.6),
    "strong blur": partial(_blur, 1.0),
    "mild noise": partial(_noise, 0.04),
    "strong noise": partial(_noise, 0.08),
    "low light": partial(_low_light, 0.5),
    "very low light": partial(_low_light, 0.25),
    "haze": partial(_haze, 0.5),
    "JPEG": partial(_jpeg, 50),
}
