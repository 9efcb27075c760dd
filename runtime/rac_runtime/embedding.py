"""What the C API calls, with the addresses of rac.h's types. The shim holds no logic."""

import ctypes
import itertools
import logging
import math
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from rac_runtime.classifier import Classifier
from rac_runtime.errors import BadArgument, RacError, log, printable, summary
from rac_runtime.pixels.frames import FORMATS, Frame

ABI = 1
MAX_FRAMES = 1 << 20
MAX_EXITS = 32
_BAD_ARGUMENT, _BAD_HANDLE, _FAILED, _INTERNAL = 1, 2, 3, 5
_FRAME, _RESULT = struct.Struct("PNiiiiPiiP"), struct.Struct("iif?0i")
_COUNTERS = struct.Struct(f"3Q5di{MAX_EXITS}Q{MAX_EXITS}d")
_PREPARED = 256
_FORMAT_NAMES = {**dict(enumerate(FORMATS)), _PREPARED: "rgb"}
# Every address, less 1, as an offset: a view made for each call would cost more than the rest of it.
_MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(1))


class _Options(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("device", "engine", "point")),
        *((name, ctypes.c_int32) for name in ("threads", "max_batch")),
    )


class _BadHandle(RacError):
    pass


class _Open(dict[int, tuple[Classifier, dict[int, ctypes.Array[ctypes.c_char]]]]):
    """Each classifier, with the class names that it has lent out. No handle is ever used twice."""

    def __missing__(self, handle: int) -> None:
        raise _BadHandle(f"handle {handle} is closed, or was never opened")


_open, _handles = _Open(), itertools.count(1)


def check_abi(abi: int) -> None:
    if abi != ABI:
        raise RacError("librac was built for another version of rac-edge: run rac-build-c again")


def open(bundle: int, options: int, handle: int) -> bytes:
    """Returns any warnings, as `swap` does."""
    target = ctypes.c_uint64.from_address(_given(handle, "handle"))
    given = _Options.from_address(options) if options else _Options()
    device, engine, point = (text and os.fsdecode(text) for text in (given.device, given.engine, given.point))
    with _warnings() as warnings:
        classifier = Classifier(
            _text(bundle, "bundle"),
            device or "cpu",
            given.threads or None,
            engine=engine,
            point=point,
            max_batch=given.max_batch or None,
        )
    target.value = next(_handles)
    _open[target.value] = classifier, {}
    return _line("; ".join(warnings))


def swap(handle: int, bundle: int, point: int) -> bytes:
    with _warnings() as warnings:
        _open[handle][0].swap(_text(bundle, "bundle"), _text(point, "point") if point else None)
    return _line("; ".join(warnings))


def classify(handle: int, frames: int, count: int, results: int) -> None:
    classifier = _open[handle][0]
    if not (frames and results and count <= MAX_FRAMES):
        raise BadArgument(f"frames and results must not be null, and count at most {MAX_FRAMES}")
    if count == 1:  # a camera's call, for which each microsecond counts
        fields = _FRAME.unpack_from(_MEMORY, frames - 1)
        shape = fields[0] and _plain_shape(fields[1:])
        image = np.ndarray(shape, np.uint8, _MEMORY, fields[0] - 1) if shape else _frame(*fields)
        label, decided, confidence, stage = classifier.classify(image, prepared=fields[5] == _PREPARED)
        _RESULT.pack_into(_MEMORY, results - 1, label.item(), stage.item(), confidence.item(), decided.item())
        return
    images = [_frame(*_FRAME.unpack_from(_MEMORY, frames - 1 + row * _FRAME.size)) for row in range(count)]
    label, decided, confidence, stage = classifier.classify(images)
    for row, result in enumerate(
        zip(*(c.tolist() for c in (label, stage, confidence, decided)), strict=True)
    ):
        _RESULT.pack_into(_MEMORY, results - 1 + row * _RESULT.size, *result)


def set_point(handle: int, name: int) -> None:
    _open[handle][0].set_point(_text(name, "point"))


def class_count(handle: int, count: int) -> None:
    ctypes.c_int32.from_address(_given(count, "count")).value = len(_open[handle][0].classes)


def class_name(handle: int, label: int, name: int) -> None:
    classifier, lent = _open[handle]
    if not 0 <= (label := ctypes.c_int32(label).value) < len(classifier.classes):
        raise BadArgument(f"the label must be from 0 to {len(classifier.classes) - 1}, not {label}")
    text = lent.setdefault(label, ctypes.create_string_buffer(classifier.classes[label].encode()))
    ctypes.c_void_p.from_address(_given(name, "name")).value = ctypes.addressof(text)


def counters(handle: int, target: int, reset: int) -> None:
    offset = _given(target, "counters") - 1
    now = _open[handle][0].counters(bool(reset))
    shares, no_decision = now.calibrated or ((math.nan,) * len(now.exits), math.nan)
    exits, shares = ((*values, *(0,) * MAX_EXITS)[:MAX_EXITS] for values in (now.exits, shares))
    totals, times = (
        (now.images, now.no_decisions, now.calls),
        (now.mean_ms, now.p50_ms, now.p99_ms, now.max_ms),
    )
    _COUNTERS.pack_into(
        _MEMORY, offset, *totals, no_decision, *times, min(len(now.exits), MAX_EXITS), *exits, *shares
    )


def close(handle: int) -> None:
    (_open.pop(handle, None) or _open[handle])[0].close()


def describe(error: BaseException) -> tuple[int, bytes]:
    """A rac_status, and a line of UTF-8."""
    kinds = {_BadHandle: _BAD_HANDLE, BadArgument: _BAD_ARGUMENT, RacError: _FAILED, OSError: _FAILED}
    for kind, status in kinds.items():
        if isinstance(error, kind):
            return status, _line(str(error))
    return _INTERNAL, _line(f"{type(error).__name__}: {summary(error)}")


def _frame(
    data: int,
    size: int,
    width: int,
    height: int,
    stride: int,
    format: int,
    chroma: int,
    chroma_stride: int,
    on_gpu: int,
    stream: int,
) -> Frame:
    name = _FORMAT_NAMES.get(format) or str(format)
    return Frame(
        data,
        width,
        height,
        name,
        stride,
        chroma=chroma,
        chroma_stride=chroma_stride,
        size=size,
        on_gpu=on_gpu != 0,
        stream=stream or None,
        prepared=format == _PREPARED,
    )


@lru_cache(maxsize=64)
def _plain_shape(layout: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Of frames that are an RGB array on the host. A camera's layout is checked only once."""
    frame = _frame(1, *layout)
    return (frame.height, frame.width, 3) if frame.is_plain_rgb and not frame.on_gpu else None


def _given(address: int, name: str) -> int:
    if not address:
        raise BadArgument(f"{name} must not be null")
    return address


def _text(address: int, name: str) -> str:
    return os.fsdecode(ctypes.string_at(_given(address, name)))


def _line(text: str) -> bytes:
    return printable(text).encode()


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.thread, self.messages = threading.get_ident(), list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.messages.append(record.getMessage())


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """With no handler, Python would print them."""
    collector = _Collector()
    log.addHandler(collector)
    try:
        yield collector.messages
    finally:
        log.removeHandler(collector)
