"""Images that are on the GPU already, as PyCUDA, CuPy and PyTorch describe them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rac_runtime.errors import RacError


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class DeviceImages:
    address: int
    count: int
    row_bytes: int
    stream: int | None
    """Where they are being written, if that is known."""

    @classmethod
    def of(cls, array: CudaArray, shape: tuple[int, int, int], stream: object) -> "DeviceImages":
        interface = array.__cuda_array_interface__
        given = tuple(map(int, interface["shape"]))
        if interface["typestr"][1:] != "u1" or given[-3:] != shape or len(given) > 4:
            raise RacError(
                f"images on the GPU must be uint8 RGB with shape {shape} or (N, {str(shape)[1:]}; "
                f"this array is {interface['typestr']} with shape {given}"
            )
        strides = interface.get("strides") or ()
        if any(given[i] > 1 and stride != math.prod(given[i + 1 :]) for i, stride in enumerate(strides)):
            raise RacError("images on the GPU must be contiguous: copy this array first")
        handle = interface.get("stream") if stream is None else _handle(stream)
        return cls(int(interface["data"][0]), math.prod(given[:-3]), math.prod(shape), handle)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> "DeviceImages":
        chosen = range(self.count)[rows]
        return replace(self, address=self.address + chosen.start * self.row_bytes, count=len(chosen))


def _handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("handle", "cuda_stream", "ptr"):  # PyCUDA, PyTorch, CuPy
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, str | float) or not hasattr(stream, "__int__"):
        raise RacError(f"the stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    return int(stream)
