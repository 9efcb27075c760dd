"""Arrays too large for memory, kept in a file."""

import math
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

    def take(self, indices: Sequence[int]) -> NDArray[Any]:
        rows = np.empty((len(indices), *self.shape), self._dtype)
        with self._path.open("rb", buffering=0) as file:
            for row, index in zip(rows, indices, strict=True):
                file.seek(index * self._row_bytes)
                file.readinto(row.data)
        return rows

    def ranges(self, size: int) -> Iterator[range]:
        return (range(start, min(start + size, self.count)) for start in range(0, self.count, size))
