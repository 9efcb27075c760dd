"""The model's input, where it lies on the GPU."""

from dataclasses import dataclass, replace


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
