"""From whatever a caller gives as images to batches for the scheduler."""

import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from rac_runtime.errors import BadArgument
from rac_runtime.pixels.frames import Frame, format_named
from rac_runtime.pixels.images import Pixels, Preprocessing, check_pixels
from rac_runtime.pixels.interchange import frames_of, is_on_gpu, on_host

Item = TypeVar("Item")
Batch = Pixels | list[Frame]
"""The model's input on the host, or frames on the GPU."""
_SINGLE = (str, bytes, bytearray, os.PathLike, Image.Image, Frame)


def at_once(
    images: Any, format: str | None, prepared: bool | None, preprocessing: Preprocessing
) -> Pixels | None:
    """The short way, for one host frame or an array that is the model's input already."""
    if format is not None:
        return None
    if type(images) is Frame:
        return (
            None
            if images.on_gpu or prepared not in (None, images.prepared)
            else images.pixels(preprocessing)[None]
        )
    if (array := on_host(images)) is None:
        return None
    check_pixels(array, dimensions=(3, 4))
    if array.shape[-3:] != preprocessing.shape or not (prepared or preprocessing.crop == 1):
        return None
    return array[None] if array.ndim == 3 else array


def batches_of(
    images: Any,
    format: str | None,
    stream: int | None,
    prepared: bool | None,
    preprocessing: Preprocessing,
    size: int,
) -> Iterator[Batch]:
    """Frames on the GPU that come from an iterator run one by one, before it can refill its buffer."""
    array, on_gpu = on_host(images), is_on_gpu(images)
    if array is not None and format is None:
        each = array if array.ndim == 4 else [array]
    else:
        each = [images] if array is not None or on_gpu or not _has_items(images) else images
    items = chain.from_iterable(_items_in(image, format, stream, prepared) for image in each)
    for stay_there, alike in groupby(items, lambda item: isinstance(item, Frame) and item.on_gpu):
        if stay_there:
            yield from batched(alike, size if isinstance(each, Sequence) else 1)
        else:
            yield from map(np.stack, batched(map(partial(_pixels, preprocessing, prepared), alike), size))


def is_a_stream(images: Any, format: str | None) -> bool:
    if isinstance(images, np.ndarray):  # grey and NV12 frames have no channel axis
        return images.ndim == 4 or (images.ndim == 3 and format is not None and images.shape[2] > 4)
    return _has_items(images)


def one_image(image: Any, format: str | None, prepared: bool | None, preprocessing: Preprocessing) -> Pixels:
    items = _items_in(image, format, None, prepared)
    if len(items) != 1:
        raise BadArgument(f"each item of a stream must be one image, not {len(items)}")
    return _pixels(preprocessing, prepared, items[0])


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def _has_items(images: object) -> bool:
    return isinstance(images, Iterable) and not isinstance(images, _SINGLE)


def _items_in(image: Any, format: str | None, stream: int | None, prepared: bool | None) -> Sequence[Any]:
    """Frames, or whatever `Preprocessing.prepare` takes."""
    if isinstance(image, Frame):
        if format and format_named(format) is not image.format:
            raise BadArgument(f"this frame is not in {format}: a Frame takes its format when it is made")
        if stream is not None and image.on_gpu:
            image = copy(image)
            image.stream = stream
        if prepared not in (None, image.prepared):
            image = copy(image)
            image.prepared = prepared
        return [image]
    if format or is_on_gpu(image):
        return frames_of(image, format or "rgb", stream, prepared)
    return [image if (array := on_host(image)) is None else array]


def _pixels(preprocessing: Preprocessing, prepared: bool | None, item: Any) -> Pixels:
    """A copy, since a camera may refill its buffer before the batch runs."""
    if isinstance(item, Frame):
        return item.pixels(preprocessing).copy()
    return preprocessing.prepare(item, prepared)
