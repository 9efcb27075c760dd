"""Our CUDA kernels. They ship as PTX, which the driver compiles, so a device needs no CUDA toolkit."""

import ctypes
from pathlib import Path
from typing import Any

from rac_runtime.execute.gpu.device import CudaDevice

_HERE = Path(__file__).parent
_THREADS = 256
_BYTES_PER_BLOCK = 4 * 16 * _THREADS


class Kernels:
    def __init__(self, device: CudaDevice, module: str | bytes) -> None:
        """`module` names one that ships here, or is machine code."""
        code = module if isinstance(module, bytes) else (_HERE / f"{module}.ptx").read_bytes() + b"\0"
        self._device = device
        self._module = device.acquire("cuModuleLoadData", "cuModuleUnload", code)
        self._functions: dict[str, Any] = {}

    def once(self, name: str, stream: int, *arguments: int) -> None:
        """On one thread."""
        self._launch(name, (1, 1, 1, 1, 1, 1), stream, arguments)

    def per_row(self, name: str, stream: int, rows: int, row_bytes: int, *arguments: int) -> None:
        blocks = -(-row_bytes // _BYTES_PER_BLOCK)
        self._launch(name, (blocks, rows, 1, _THREADS, 1, 1), stream, arguments)

    def per_pixel(self, name: str, stream: int, images: int, pixels: int, *arguments: int) -> None:
        self._launch(name, (-(-pixels // _THREADS), images, 1, _THREADS, 1, 1), stream, arguments)

    def _launch(self, name: str, shape: tuple[int, ...], stream: int, arguments: tuple[int, ...]) -> None:
        if name not in self._functions:
            self._functions[name] = self._device.call("cuModuleGetFunction", self._module, name.encode())
        parameters = (arguments, (ctypes.c_uint64,) * len(arguments))
        self._device.call("cuLaunchKernel", self._functions[name], *shape, 0, stream, parameters, 0)
