"""The CUDA calls that the scheduler needs, through cuda-bindings, on the primary context."""

import ctypes
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import RacError, require

_BOARD_COMPATIBLE = Path("/proc/device-tree/compatible")


def is_jetson() -> bool:
    return _BOARD_COMPATIBLE.exists() and b"nvidia,tegra" in _BOARD_COMPATIBLE.read_bytes()


class CudaDevice:
    """The first visible GPU. Handles are plain integers, and all are released by `close`."""

    def __init__(self) -> None:
        self._cudart = require("cuda.bindings.runtime")
        self._releases = ExitStack()
        try:
            status, count = self._cudart.cudaGetDeviceCount()
        except RuntimeError as error:  # cuda-bindings 12 raises this without a driver
            raise RacError("no CUDA GPU is available: the NVIDIA driver did not load") from error
        if status or not count:
            raise RacError(f"no CUDA GPU is available ({status.name})")
        self.activate()

    def activate(self) -> None:
        """The current device is per thread, and callers may come from any."""
        self._call("cudaSetDevice", 0)

    def name(self) -> str:
        return str(self._call("cudaGetDeviceProperties", 0).name.decode().rstrip("\0"))

    def allocate(self, size: int) -> int:
        return self._acquire("cudaMalloc", "cudaFree", size)

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = int(np.prod(shape)) * dtype.itemsize
        address = self._acquire("cudaMallocHost", "cudaFreeHost", size)
        return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address)).view(dtype).reshape(shape)

    def stream(self) -> int:
        return self._acquire(
            "cudaStreamCreateWithFlags", "cudaStreamDestroy", self._cudart.cudaStreamNonBlocking
        )

    def event(self) -> int:
        return self._acquire(
            "cudaEventCreateWithFlags", "cudaEventDestroy", self._cudart.cudaEventDisableTiming
        )

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(
            "cudaMemcpyAsync", target, source, size, self._cudart.cudaMemcpyKind.cudaMemcpyDefault, stream
        )

    def record(self, event: int, stream: int) -> None:
        self._call("cudaEventRecord", event, stream)

    def wait(self, stream: int, event: int) -> None:
        self._call("cudaStreamWaitEvent", stream, event, 0)

    def synchronize(self, stream: int) -> None:
        self._call("cudaStreamSynchronize", stream)

    def close(self) -> None:
        self._releases.close()

    def _acquire(self, create: str, destroy: str, argument: int) -> int:
        handle = int(self._call(create, argument))
        self._releases.callback(getattr(self._cudart, destroy), handle)
        return handle

    def _call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self._cudart, function)(*arguments)
        if status:
            raise RacError(f"{function} failed with {status.name}")
        return results[0] if results else None
