"""Frames where a camera or another library left them, in its pixel format, on the host or the GPU."""

from typing import Any, NamedTuple

import numpy as np

from rac_runtime.errors import BadArgument
from rac_runtime.pixels.opening import MAX_PIXELS

MAX_STRIDE = 1 << 20
_ADDRESSES = 1 << 64


class Colours(NamedTuple):
    """How luma and chroma become RGB."""

    black: float
    gain: float
    red_by_v: float
    green_by_u: float
    green_by_v: float
    blue_by_u: float

    @classmethod
    def of(cls, red: float, blue: float, full_range: bool) -> "Colours":
        """From the shares of red and blue in luma."""
        black, gain, swing = (0, 1, 2) if full_range else (16, 255 / 219, 2 * 255 / 224)
        by_v, by_u, green = swing * (1 - red), swing * (1 - blue), 1 - red - blue
        return cls(black, gain, by_v, -by_u * blue / green, -by_v * red / green, by_u)


class Format(NamedTuple):
    step: int
    """Bytes from one pixel to the next."""
    channels: tuple[int, int, int]
    """Which of those hold red, green and blue."""
    colours: Colours | None = None


# In the order of rac_format in rac.h.
FORMATS = {
    "rgb": Format(3, (0, 1, 2)),
    "bgr": Format(3, (2, 1, 0)),
    "rgba": Format(4, (0, 1, 2)),
    "bgra": Format(4, (2, 1, 0)),
    "grey": Format(1, (0, 0, 0)),
    "nv12": Format(1, (0, 0, 0), Colours.of(0.299, 0.114, False)),
    "nv12_bt709": Format(1, (0, 0, 0), Colours.of(0.2126, 0.0722, False)),
    "nv12_full": Format(1, (0, 0, 0), Colours.of(0.299, 0.114, True)),
}


def format_named(name: str) -> Format:
    if found := FORMATS.get(name) or FORMATS.get(str(name).lower().replace("gray", "grey")):
        return found
    raise BadArgument(f"the pixel format must be one of {', '.join(FORMATS)}, not {name!r}")


class Frame:
    """Pixels at an address, which must stay valid while the frame is in use.

    `stride` is the bytes from one row to the next, by default with no padding. NV12's second plane is at
    `chroma`, by default after the first. `size` is the bytes at `address`, if they are known. `stream` is the
    CUDA stream that writes a frame `on_gpu`. `owner` is kept alive. A frame is cropped like any photo,
    unless it is `prepared`. With None, as for an array, that is an error wherever its size leaves doubt.
    """

    __slots__ = (
        "address",
        "chroma",
        "chroma_stride",
        "format",
        "height",
        "on_gpu",
        "owner",
        "prepared",
        "span",
        "stream",
        "stride",
        "width",
    )

    def __init__(
        self,
        address: int,
        width: int,
        height: int,
        format: str = "rgb",
        stride: int = 0,
        *,
        chroma: int = 0,
        chroma_stride: int = 0,
        size: int = 0,
        on_gpu: bool = False,
        stream: int | None = None,
        owner: object = None,
        prepared: bool | None = False,
    ) -> None:
        self.format = layout = format_named(format)
        numbers = address, width, height, stride, chroma, chroma_stride, size
        if {*map(type, numbers)} != {int}:  # NumPy's would overflow, and OpenCV gives sizes as floats
            address, width, height, stride, chroma, chroma_stride, size = map(_whole, numbers)
        row = width * layout.step
        self.address, self.width, self.height, self.stride = address, width, height, stride or row
        self.on_gpu, self.stream, self.owner, self.prepared = on_gpu, stream, owner, prepared
        self.chroma = chroma or address + self.stride * height
        self.chroma_stride = chroma_stride or self.stride
        if not (width > 0 and height > 0 and width * height <= MAX_PIXELS):
            raise BadArgument(
                f"a frame has from 1 pixel to {MAX_PIXELS // 10**6} million, not {width}x{height}"
            )
        if not (row <= self.stride <= MAX_STRIDE and row <= self.chroma_stride <= MAX_STRIDE):
            strides = f"{self.stride} and {chroma_stride}" if chroma_stride else self.stride
            raise BadArgument(f"a stride must be from the row's {row} bytes to {MAX_STRIDE}, not {strides}")
        if layout.colours and (width % 2 or height % 2):
            raise BadArgument(f"an NV12 frame's sides must be even, not {width}x{height}")
        self.span = self.stride * (height - 1) + row
        """The bytes that are read from `address` on."""
        if layout.colours and not chroma:
            self.span = self.stride * height + self.chroma_stride * (height // 2 - 1) + row
        if not (0 < address < _ADDRESSES - self.span and 0 <= chroma < _ADDRESSES):
            raise BadArgument(f"a frame cannot lie at address {address:#x}")
        if 0 < size < self.span or size < 0:
            raise BadArgument(f"this frame takes {self.span} bytes, and its buffer has {size}")

    @classmethod
    def in_buffer(cls, buffer: Any, width: int, height: int, format: str = "rgb", stride: int = 0) -> "Frame":
        """Over bytes, a mapped file or any other flat buffer."""
        try:
            flat = np.frombuffer(buffer, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise BadArgument(f"this {type(buffer).__name__} is not one contiguous buffer") from error
        return cls(flat.ctypes.data, width, height, format, stride, size=flat.size or -1, owner=flat)

    @property
    def is_plain_rgb(self) -> bool:
        return self.format is FORMATS["rgb"] and self.stride == 3 * self.width


def _whole(number: float) -> int:
    if number % 1:
        raise BadArgument(f"a frame's sizes and addresses must be whole numbers, not {number}")
    return int(number)
