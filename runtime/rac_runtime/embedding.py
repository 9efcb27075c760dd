"""What the C API calls, with the addresses of rac.h's types. The shim holds no logic."""

import ctypes
import itertools
import logging
import math
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rac_runtime.classifier import Classifier
from rac_runtime.commands import printable
from rac_runtime.errors import BadArgument, RacError, log, summary
from rac_runtime.frames import FORMATS, Frame

ABI = 1
MAX_FRAMES = 1 << 20
MAX_EXITS = 32
_BAD_ARGUMENT, _BAD_HANDLE, _FAILED, _INTERNAL = 1, 2, 3, 5
_FRAME, _RESULT = struct.Struct("PNiiiiPiiP"), struct.Struct("iif?0i")
_COUNTERS = struct.Struct(f"3Q5di{MAX_EXITS}Q{MAX_EXITS}d")
_FORMAT_NAMES = dict(enumerate(FORMATS))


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
    fields = (ctypes.c_char * (count * _FRAME.size)).from_address(frames)
    target = (ctypes.c_char * (count * _RESULT.size)).from_address(results)
    if count == 1:  # a camera's call, for which each microsecond counts
        label, decided, confidence, stage = classifier.classify(_frame(*_FRAME.unpack(fields)))
        _RESULT.pack_into(target, 0, label.item(), stage.item(), confidence.item(), decided.item())
        return
    label, decided, confidence, stage = classifier.classify(
        [_frame(*own) for own in _FRAME.iter_unpack(fields)]
    )
    target.raw = b"".join(
        map(_RESULT.pack, *(column.tolist() for column in (label, stage, confidence, decided)))
    )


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
    memory = (ctypes.c_char * _COUNTERS.size).from_address(_given(target, "counters"))
    now = _open[handle][0].counters(bool(reset))
    shares, no_decision = now.calibrated or ((math.nan,) * len(now.exits), math.nan)
    exits, shares = ((*values, *(0,) * MAX_EXITS)[:MAX_EXITS] for values in (now.exits, shares))
    totals, times = (
        (now.images, now.no_decisions, now.calls),
        (now.mean_ms, now.p50_ms, now.p99_ms, now.max_ms),
    )
    _COUNTERS.pack_into(
        memory, 0, *totals, no_decision, *times, min(len(now.exits), MAX_EXITS), *exits, *shares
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
    )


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
