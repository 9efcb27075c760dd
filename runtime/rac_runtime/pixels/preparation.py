"""Crops and resizes items into batches of the model's input.

`prepared` is what the caller says of all the images of a call. Where that is None, a frame speaks for itself.
"""

import ctypes
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from rac_runtime.pixels.frames import Colours, Frame
from rac_runtime.pixels.images import Box, Pixels, Preprocessing
from rac_runtime.pixels.intake import Item, Series, batched

_MODES = {1: "L", 3: "RGB", 4: "RGBX"}


class Crop(NamedTuple):
    """What to keep of a frame on the GPU, which is resized there."""

    frame: Frame
    box: Box


Batch = Pixels | list[Crop]


def prepare(
    taken: Pixels | Frame | Series, prepared: bool | None, preprocessing: Preprocessing, size: int
) -> Iterable[Batch]:
    """Batches of up to `size`, each made when it is asked for. What needs no work is one batch, in place."""
    if isinstance(taken, np.ndarray):
        _, height, width, _ = taken.shape
        fits = height == preprocessing.height and width == preprocessing.width
        if fits and (prepared or preprocessing.crop == 1):
            return (taken,)
        taken = Series(taken, lasting=True)
    elif isinstance(taken, Frame):
        return (_batch_of_one(taken, prepared, preprocessing),)
    return _batches(taken, prepared, preprocessing, size)


def prepare_one(item: Item, prepared: bool | None, preprocessing: Preprocessing) -> Pixels:
    """Of an item on the host. It is a copy, since a camera may refill its buffer before the batch runs."""
    if isinstance(item, Frame):
        return np.array(_batch_of_one(item, prepared, preprocessing)[0])
    return preprocessing.prepare(item, prepared)


def crop_of(frame: Frame, prepared: bool | None, preprocessing: Preprocessing) -> Crop:
    return Crop(frame, preprocessing.box(frame.height, frame.width, _said_of(frame, prepared)))


def _batches(
    series: Series, prepared: bool | None, preprocessing: Preprocessing, size: int
) -> Iterator[Batch]:
    for on_gpu, alike in groupby(series.items, lambda item: isinstance(item, Frame) and item.on_gpu):
        if on_gpu:  # these are not copied, so each must run before its buffer can be refilled
            crops = (crop_of(frame, prepared, preprocessing) for frame in cast(Iterator[Frame], alike))
            yield from batched(crops, size if series.lasting else 1)
        else:
            pixels = (prepare_one(item, prepared, preprocessing) for item in alike)
            yield from map(np.stack, batched(pixels, size))


def _said_of(frame: Frame, prepared: bool | None) -> bool | None:
    return frame.prepared if prepared is None else prepared


def _batch_of_one(frame: Frame, prepared: bool | None, preprocessing: Preprocessing) -> Pixels:
    """It may be a view. Colours are converted last, where pixels are few."""
    prepared, rows, columns = _said_of(frame, prepared), preprocessing.height, preprocessing.width
    if frame.is_plain_rgb and preprocessing.is_input(frame.height, frame.width, prepared):
        return np.ndarray((1, rows, columns, 3), np.uint8, _memory(frame.address, frame.span))
    step, channels, colours = frame.format
    mode, memory = _MODES[step], _memory(frame.address, frame.stride * frame.height)
    box = preprocessing.box(frame.height, frame.width, prepared)
    image = Image.frombuffer(mode, (frame.width, frame.height), memory, "raw", mode, frame.stride, 1)
    small = preprocessing.resize(image, box).reshape(rows, columns, step)
    if not colours:
        return small.take(channels, 2)[None]
    return _as_rgb(small[..., 0], *_chroma(frame, box, preprocessing), colours)[None]


def _chroma(frame: Frame, box: Box, preprocessing: Preprocessing) -> tuple[Pixels, Pixels]:
    """NV12's U and V, at the model's size."""
    u, v = np.ndarray(
        (2, frame.height // 2, frame.width // 2),
        np.uint8,
        _memory(frame.chroma, frame.chroma_stride * frame.height // 2),
        strides=(1, frame.chroma_stride, 2),
    )
    half = (box[0] / 2, box[1] / 2, box[2] / 2, box[3] / 2)
    return (
        preprocessing.resize(Image.fromarray(u.copy()), half),
        preprocessing.resize(Image.fromarray(v.copy()), half),
    )


def _as_rgb(y: Pixels, u: Pixels, v: Pixels, colours: Colours) -> Pixels:
    luma = (y - np.float32(colours.black)) * np.float32(colours.gain)
    blue, red = u - np.float32(128), v - np.float32(128)
    green_shift = colours.green_by_u * blue + colours.green_by_v * red
    shifts = colours.red_by_v * red, green_shift, colours.blue_by_u * blue
    return np.stack([luma + shift + 0.5 for shift in shifts], 2).clip(0, 255).astype(np.uint8)


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_ubyte * size).from_address(address)
