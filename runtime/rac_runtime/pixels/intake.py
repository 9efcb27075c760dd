"""Takes in whatever a caller gives as images, as a few plain kinds of item. It knows no model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from rac_runtime.errors import BadArgument
from rac_runtime.pixels.frames import Frame, format_named
from rac_runtime.pixels.images import ImageSource, Pixels, check_pixels
from rac_runtime.pixels.interchange import frames_of, is_on_gpu, on_host, stream_handle

Element = TypeVar("Element")
Item = ImageSource | Frame
"""One image: a path, a PIL image, an RGB array on the host, or a frame on the host or the GPU."""
_SINGLE = (str, bytes, bytearray, os.PathLike, Image.Image, Frame)


class Series(NamedTuple):
    """Items that are read only as they are asked for, so that few are held at once."""

    items: Iterable[Item]
    lasting: bool
    """Whether each stays as it is once the next is read. An iterator may refill its one buffer."""


def take_in(images: Any, format: str | None, stream: object) -> Pixels | Frame | Series:
    """All the images of a call. An RGB array, as NHWC, and a lone host frame stay whole, to save a copy."""
    if format is None and type(images) is Frame and not images.on_gpu:
        return images
    array = on_host(images)
    if format is None and array is not None:
        check_pixels(array, (3, 4))
        return array[None] if array.ndim == 3 else array
    each = images if array is None and _has_items(images) and not is_on_gpu(images) else [images]
    handle = stream_handle(stream)
    return Series(
        (item for image in each for item in _items_in(image, format, handle)), isinstance(each, Sequence)
    )


def take_in_one(image: Any, format: str | None) -> Item:
    """One image of a stream."""
    items = _items_in(image, format, None)
    if len(items) != 1:
        raise BadArgument(f"each item of a stream must be one image, not {len(items)}")
    if isinstance(items[0], Frame) and items[0].on_gpu:
        raise BadArgument("this frame is on a GPU: choose the device cuda or jetson, and call classify")
    return items[0]


def is_a_stream(images: Any, format: str | None) -> bool:
    if isinstance(images, np.ndarray):  # grey and NV12 frames have no channel axis
        return images.ndim == 4 or (images.ndim == 3 and format is not None and images.shape[2] > 4)
    return _has_items(images)


def batched(elements: Iterable[Element], size: int) -> Iterator[list[Element]]:
    remaining = iter(elements)
    while batch := list(islice(remaining, size)):
        yield batch


def _has_items(images: object) -> bool:
    return isinstance(images, Iterable) and not isinstance(images, _SINGLE)


def _items_in(image: Any, format: str | None, stream: int | None) -> Sequence[Item]:
    if isinstance(image, Frame):
        if format and format_named(format) is not image.format:
            raise BadArgument(f"this frame is not in {format}: a Frame takes its format when it is made")
        if stream is not None and image.on_gpu:
            image = copy(image)
            image.stream = stream
        return [image]
    if format or is_on_gpu(image):
        return frames_of(image, format or "rgb", stream)
    return [image if (array := on_host(image)) is None else array]
