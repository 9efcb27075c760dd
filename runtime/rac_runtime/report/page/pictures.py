"""Pixels as text that a page can hold."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from rac_runtime.pixels.images import Pixels

_THUMBNAIL = 96


def thumbnail(pixels: Pixels) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _address(image)


def heat_map(matrix: NDArray[Any]) -> str:
    """A pixel for each cell, darkest at each row's largest."""
    shares = matrix.clip(0) / matrix.max(1, keepdims=True).clip(1e-30)
    return _address(ImageOps.colorize(Image.fromarray((255 * shares).astype(np.uint8)), "white", "#0b4a99"))


def _address(image: Image.Image) -> str:
    image.save(stream := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
