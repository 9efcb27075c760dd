"""Other libraries' arrays as frames, with no copy: the buffer protocol, DLPack and CUDA's array interface."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import BadArgument, summary
from rac_runtime.pixels.frames import Frame, format_named

_DLPACK_GPUS = (2, 13)  # device and managed memory
_DLPACK_UINT8 = (1, 8, 1)
_LEGACY_STREAM = 1


class _Layout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    owner: object
    stream: int | None = None


class _DlTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def on_host(thing: Any) -> NDArray[Any] | None:
    """A view of it, if it is an array in host memory. Flat bytes are none: they have no shape."""
    if isinstance(thing, np.ndarray):
        return thing
    if hasattr(thing, "__dlpack__") and not is_on_gpu(thing):
        try:
            return np.from_dlpack(thing)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:  # NumPy 1.21 has no DLPack
            raise BadArgument(f"this {type(thing).__name__} cannot be read: {summary(error)}") from error
    try:
        view = memoryview(thing)
    except TypeError:
        return None
    return np.asarray(view) if view.ndim > 1 else None


def is_on_gpu(thing: Any) -> bool:
    if hasattr(thing, "__cuda_array_interface__"):
        return True
    return hasattr(thing, "__dlpack_device__") and thing.__dlpack_device__()[0] in _DLPACK_GPUS


def frames_of(array: Any, format: str, stream: int | None = None) -> list[Frame]:
    """One frame, or a batch. Grey has no channel axis, and NV12 half as many rows again, as in OpenCV."""
    step, _, colours = format_named(format)
    host = on_host(array)
    layout = (
        _on_gpu(array)
        if host is None
        else _Layout(host.ctypes.data, host.shape, host.strides, host.dtype.name, host)
    )
    shape = layout.shape
    strides = layout.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if step == 1 and (len(shape) == 2 or (len(shape) == 3 and shape[2] > 4)):
        shape, strides = (*shape, 1), (*strides, 1)
    if layout.dtype != "uint8":
        raise BadArgument(f"images must be uint8 pixels, not {layout.dtype}: rac-edge normalises them itself")
    if len(shape) not in (3, 4) or shape[-1] != step or (colours and shape[-3] % 3):
        wanted = "height * 3 / 2, width" if colours else "height, width" + f", {step}" * (step > 1)
        raise BadArgument(f"a frame in {format} must have shape ({wanted}); this array is {layout.shape}")
    count, rows, width, _ = (1, *shape)[-4:]
    if not (count and rows and width):
        return [Frame(layout.address, width, rows, format)] if count else []  # the first is refused
    apart, stride, pixel, channel = (0, *strides)[-4:]
    if (step > 1 and channel != 1) or (width > 1 and pixel != step) or (rows > 1 and stride < width * step):
        if host is None:
            raise BadArgument("the rows of images on the GPU must be contiguous: copy this array first")
        return frames_of(host.copy(), format)
    return [
        Frame(
            layout.address + index * apart,
            width,
            rows * 2 // 3 if colours else rows,
            format,
            stride if rows > 1 else 0,
            on_gpu=host is None,
            stream=layout.stream if stream is None else stream,
            owner=layout.owner,
            prepared=None,  # an array does not say
        )
        for index in range(count)
    ]


def _on_gpu(array: Any) -> _Layout:
    if interface := getattr(array, "__cuda_array_interface__", None):
        shape, strides = (tuple(map(int, interface.get(key) or ())) for key in ("shape", "strides"))
        dtype = np.dtype(interface["typestr"]).name
        return _Layout(int(interface["data"][0]), shape, strides, dtype, array, interface.get("stream"))
    if not is_on_gpu(array):
        raise BadArgument(f"a pixel format is for arrays, not {type(array).__name__}: see Frame.in_buffer")
    # Left unclaimed, the capsule frees its tensor when the frames let go of it.
    capsule = array.__dlpack__(stream=_LEGACY_STREAM)
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    tensor = _DlTensor.from_address(
        pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )
    return _Layout(
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        "uint8"
        if (tensor.code, tensor.bits, tensor.lanes) == _DLPACK_UINT8
        else f"this {tensor.bits}-bit type",
        capsule,
    )


def stream_handle(stream: Any) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("handle", "cuda_stream", "ptr"):  # PyCUDA, PyTorch, CuPy
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, str | float) or not hasattr(stream, "__int__"):
        raise BadArgument(f"the stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    return int(stream)
