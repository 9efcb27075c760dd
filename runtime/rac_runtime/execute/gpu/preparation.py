"""Resizes the crops of frames on the GPU into batches of the model's input there."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from rac_runtime.errors import BadArgument
from rac_runtime.execute.gpu.arrays import DeviceImages
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.kernels import Kernels
from rac_runtime.pixels.frames import Frame
from rac_runtime.pixels.images import Preprocessing
from rac_runtime.pixels.intake import batched
from rac_runtime.pixels.preparation import Crop

# As `Source` in frames.cu.
_SOURCE = np.dtype("2u8, 2i4, 2i4, i4, 3i4, 4f4, 6f4")


class GpuPreparer:
    """Queues its work on the `stream` that will read the batches. The device owns all that it allocates."""

    def __init__(self, device: CudaDevice, stream: int, preprocessing: Preprocessing, most: int) -> None:
        self._device, self._stream, self._preprocessing, self._most = device, stream, preprocessing, most
        self._resizer: Resizer | None = None
        with device:
            self._written = device.event()

    def prepare(self, crops: Sequence[Crop]) -> Iterator[DeviceImages]:
        """After whatever writes the frames. Run each batch before taking the next."""
        frames, images = [crop.frame for crop in crops], self._as_they_lie(crops)
        with self._device as device:
            for frame in frames[:: max(1, len(frames) - 1)] if images else frames:
                self._check_readable(frame)
            for stream in {frame.stream for frame in frames}:
                device.record(self._written, stream)
                device.wait(self._stream, self._written)
        if images:
            yield images
            return
        for batch in batched(crops, self._most):
            with self._device as device:
                self._resizer = self._resizer or Resizer(
                    device, self._stream, self._preprocessing, self._most
                )
                images = self._resizer.resized(batch)
            yield images

    def _as_they_lie(self, crops: Sequence[Crop]) -> DeviceImages | None:
        """Where they are the model's input already, one after another."""
        first, whole = crops[0].frame, (0, 0, self._preprocessing.width, self._preprocessing.height)
        packed = all(b.frame.address == a.frame.address + first.span for a, b in pairwise(crops))
        fit = packed and all(frame.is_plain_rgb and box == whole for frame, box in crops)
        return DeviceImages(first.address, len(crops), first.span) if fit else None

    def _check_readable(self, frame: Frame) -> None:
        """A kernel that read outside its memory would spoil the context for the whole program."""
        device, addresses = self._device, [frame.address, frame.address + frame.span - 1]
        if frame.format.colours:
            last = frame.chroma + frame.chroma_stride * (frame.height // 2 - 1) + frame.width - 1
            addresses += [frame.chroma, last]
        attribute = device.driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        for address in addresses:
            status, owner = device.driver.cuPointerGetAttribute(attribute, address)
            if status:
                raise BadArgument(f"this frame reaches {address:#x}, which is not CUDA's memory")
            if int(owner) not in (0, int(device.context)):  # memory from a pool has no context
                raise BadArgument(
                    "the images are not in the first GPU's primary context: "
                    "with PyCUDA, import pycuda.autoprimaryctx in place of pycuda.autoinit"
                )


class Resizer:
    """What `prepare_one` does to a frame on the host, for up to `most` frames at a time."""

    def __init__(self, device: CudaDevice, stream: int, preprocessing: Preprocessing, most: int) -> None:
        self._kernels, self._stream, self._preprocessing = Kernels(device, "frames"), stream, preprocessing
        self._row_bytes = 3 * preprocessing.height * preprocessing.width
        self._sources = device.pinned((most, _SOURCE.itemsize), np.uint8).view(_SOURCE)[:, 0]
        self._images = device.allocate(most * self._row_bytes, stream)

    def resized(self, crops: Sequence[Crop]) -> DeviceImages:
        """The earlier ones must have been classified, since their buffers are used again."""
        for row, (frame, box) in enumerate(crops):
            step, channels, colours = frame.format
            self._sources[row] = (
                (frame.address, frame.chroma if colours else 0),
                (frame.stride, frame.chroma_stride),
                (frame.width, frame.height),
                step,
                channels,
                box,
                colours or (0,) * 6,
            )
        pixels = self._preprocessing
        arguments = (
            self._images,
            self._sources.ctypes.data,
            pixels.width,
            pixels.height,
            int(pixels.interpolation == "bicubic"),
        )
        self._kernels.per_pixel("resize_frames", self._stream, len(crops), self._row_bytes // 3, *arguments)
        return DeviceImages(self._images, len(crops), self._row_bytes)
