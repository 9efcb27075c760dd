"""Images that are on the GPU already, and frames there on their way to being the model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.kernels import Kernels
from rac_runtime.pixels.frames import Frame
from rac_runtime.pixels.images import Preprocessing

# As `Source` in frames.cu.
_SOURCE = np.dtype("2u8, 2i4, 2i4, i4, 3i4, 4f4, 6f4")


@dataclass(frozen=True)
class DeviceImages:
    """Preprocessed, and ready for work on the main stream."""

    address: int
    count: int
    row_bytes: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> "DeviceImages":
        chosen = range(self.count)[rows]
        return replace(self, address=self.address + chosen.start * self.row_bytes, count=len(chosen))


def as_they_lie(frames: Sequence[Frame], preprocessing: Preprocessing) -> DeviceImages | None:
    """Where they are the model's input already, one after another."""
    size = frames[0].span
    packed = all(after.address == before.address + size for before, after in pairwise(frames))
    fit = packed and all(frame.fits(preprocessing) for frame in frames)
    return DeviceImages(frames[0].address, len(frames), size) if fit else None


class Resizer:
    """What `Frame.pixels` does, for up to `most` frames at a time."""

    def __init__(self, device: CudaDevice, stream: int, preprocessing: Preprocessing, most: int) -> None:
        self._kernels, self._stream, self._preprocessing = Kernels(device, "frames"), stream, preprocessing
        self._row_bytes = 3 * preprocessing.height * preprocessing.width
        self._sources = device.pinned((most, _SOURCE.itemsize), np.uint8).view(_SOURCE)[:, 0]
        self._images = device.allocate(most * self._row_bytes, stream)

    def resized(self, frames: Sequence[Frame]) -> DeviceImages:
        """The earlier ones must have been classified, since their buffers are used again."""
        pixels = self._preprocessing
        for row, frame in enumerate(frames):
            step, channels, colours = frame.format
            self._sources[row] = (
                (frame.address, frame.chroma if colours else 0),
                (frame.stride, frame.chroma_stride),
                (frame.width, frame.height),
                step,
                channels,
                pixels.box(frame.height, frame.width, frame.prepared),
                colours or (0,) * 6,
            )
        arguments = (
            self._images,
            self._sources.ctypes.data,
            pixels.width,
            pixels.height,
            int(pixels.interpolation == "bicubic"),
        )
        self._kernels.per_pixel("resize_frames", self._stream, len(frames), self._row_bytes // 3, *arguments)
        return DeviceImages(self._images, len(frames), self._row_bytes)
