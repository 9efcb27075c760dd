"""The CUDA driver, through cuda-bindings, on the primary context."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rac_runtime.engines.base import array_at
from rac_runtime.errors import RacError, require
from rac_runtime.format.manifest import Gpu

_LEGACY_STREAM = 1


def is_jetson(root: Path = Path("/")) -> bool:
    """A container may hide the device tree, and still be given the release file."""
    board = root / "proc/device-tree/compatible"
    return (root / "etc/nv_tegra_release").exists() or (
        os.access(board, os.R_OK) and b"nvidia,tegra" in board.read_bytes()
    )


class CudaDevice:
    """The first visible GPU. Handles are plain integers, and `close` releases them all.

    Calls belong inside `with device:`, which leaves the calling thread's own context as it found it.
    """

    def __init__(self) -> None:
        self.driver = require("cuda.bindings.driver")
        try:
            (status,) = self.driver.cuInit(0)
        except RuntimeError as error:
            raise RacError("no CUDA GPU is available: the NVIDIA driver did not load") from error
        if status:
            raise RacError(f"no CUDA GPU is available ({status.name})")
        self.driver_version: int = self.call("cuDriverGetVersion")
        if self.driver_version // 1000 < self.driver.CUDA_VERSION // 1000:
            raise RacError(
                f"cuda-bindings is for CUDA {self.driver.CUDA_VERSION // 1000} and the driver for CUDA "
                f"{self.driver_version // 1000}: pip install 'cuda-bindings=={self.driver_version // 1000}.*'"
            )
        self._device = self.call("cuDeviceGet", 0)
        # Never released, as the CUDA runtime never does: engines' libraries keep state there.
        self.context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self._releases = ExitStack()
        self._streams: list[int] = []

    def __enter__(self) -> "CudaDevice":
        self.call("cuCtxPushCurrent", self.context)
        return self

    def __exit__(self, *_: object) -> None:
        self.driver.cuCtxPopCurrent()

    def identity(self) -> Gpu:
        attributes = self.driver.CUdevice_attribute
        major, minor, multiprocessors = (
            self.call("cuDeviceGetAttribute", attribute, self._device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        return Gpu(self._text("cuDeviceGetName"), f"{major}.{minor}", multiprocessors)

    def bus_id(self) -> str:
        return self._text("cuDeviceGetPCIBusId")

    def allocate(self, size: int, stream: int) -> int:
        """Zeroed in turn on `stream`, since padding rows are read before anything writes them."""
        address = self.acquire("cuMemAlloc", "cuMemFree", size)
        self.call("cuMemsetD8Async", address, 0, size, stream)
        return address

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Host memory that copies and kernels reach at the same address."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = self.acquire("cuMemHostAlloc", "cuMemFreeHost", size, self.driver.CU_MEMHOSTALLOC_DEVICEMAP)
        return array_at(address, shape, dtype)

    def stream(self) -> int:
        flags = self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._streams.append(self.acquire("cuStreamCreate", "cuStreamDestroy", int(flags)))
        return self._streams[-1]

    def event(self) -> int:
        flags = self.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return self.acquire("cuEventCreate", "cuEventDestroy", int(flags))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self.call("cuMemcpyAsync", target, source, size, stream)

    def write_word(self, target: int, word: int, stream: int) -> None:
        """Four bytes that travel inside the command, so there is no host buffer to keep unchanged."""
        self.call("cuMemsetD32Async", target, word, 1, stream)

    def record(self, event: int, stream: int | None) -> None:
        """With no stream, the event follows all work on the default stream and on blocking streams."""
        self.call("cuEventRecord", event, _LEGACY_STREAM if stream is None else stream)

    def wait(self, stream: int, event: int) -> None:
        self.call("cuStreamWaitEvent", stream, event, 0)

    def synchronize(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)

    def drain(self) -> None:
        """Waits for all our streams, whatever has failed on them."""
        for stream in self._streams:
            self.driver.cuStreamSynchronize(stream)

    def close(self) -> None:
        with self:
            self.drain()
            self._releases.close()

    def acquire(self, create: str, destroy: str, *arguments: object) -> int:
        return self.own(self.call(create, *arguments), destroy)

    def own(self, handle: Any, destroy: str) -> int:
        self._releases.callback(getattr(self.driver, destroy), int(handle))
        return int(handle)

    def call(self, function: str, *arguments: object) -> Any:
        """The driver function's one result, or all of them."""
        status, *results = getattr(self.driver, function)(*arguments)
        if status:
            raise RacError(f"{function} failed with {status.name}")
        return results[0] if len(results) == 1 else results

    def _text(self, function: str) -> str:
        return str(self.call(function, 256, self._device).partition(b"\0")[0].decode())
