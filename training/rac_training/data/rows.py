"""Arrays too large for memory, kept in a file."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class RowFile:
    """Rows of one shape and type. Plain reads, since mapped pages would count as our memory."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._path, self.shape, self._dtype = path, shape, np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self._dtype.itemsize
        self.count = 0

    def append(self, rows: NDArray[Any]) -> None:
        with self._path.open("ab") as file:
            file.write(np.ascontiguousarray(rows, self._dtype).data)
        self.count += len(rows)

    def flush(self) -> None:
        """So that the rows outlast a power cut."""
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def take(self, indices: Sequence[int]) -> NDArray[Any]:
        rows = np.empty((len(indices), *self.shape), self._dtype)
        with self._path.open("rb", buffering=0) as file:
            for row, index in zip(rows, indices, strict=True):
                file.seek(index * self._row_bytes)
                if file.readinto(row.data) != self._row_bytes:
                    raise OSError(f"{self._path} is shorter than it was written: delete its folder")
        return rows

    def ranges(self, size: int) -> Iterator[range]:
        return (range(start, min(start + size, self.count)) for start in range(0, self.count, size))
