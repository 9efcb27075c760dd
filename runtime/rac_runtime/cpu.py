"""A plan on the CPU: parts run one after another on preallocated buffers."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rac_runtime.bundle import Bundle
from rac_runtime.engines.base import EngineFactory, Placement
from rac_runtime.engines.launches import Launches
from rac_runtime.images import Pixels
from rac_runtime.plan import IMAGES, Part, Plan

# Below this, waking a thread pool costs more than it saves.
_MACS_WORTH_A_POOL = 2_000_000


class _HostMemory:
    def __init__(self) -> None:
        self._blocks: list[NDArray[np.uint8]] = []

    def allocate(self, size: int) -> int:
        self._blocks.append(np.zeros(size, np.uint8))
        return int(self._blocks[-1].ctypes.data)

    def copy(self, target: int, source: int, size: int, part: Part) -> None:
        ctypes.memmove(target, source, size)

    def floats(self, address: int, count: int, part: Part) -> NDArray[np.float32]:
        return np.frombuffer(ctypes.string_at(address, 4 * count), np.float32)


class CpuExecutor:
    def __init__(
        self, bundle: Bundle, plan: Plan, engine: EngineFactory, max_batch: int, threads: int
    ) -> None:
        self._buffers = {
            name: np.zeros(*plan.layout(name, max_batch)) for name in (*plan.tensors, *plan.thresholds)
        }
        self._verdicts = [self._buffers[stage.verdict] for stage in plan.stages]
        engines = {}
        for part in plan.parts:
            pool = threads if part.macs >= _MACS_WORTH_A_POOL else 1
            engines[part.name] = engine(bundle, part, Placement(threads=pool, alone=len(plan.parts) == 1))
        addresses = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}
        self._launches = Launches(plan, engines, addresses, _HostMemory(), max_batch)

    def set_threshold(self, name: str, value: float) -> None:
        self._buffers[name][0] = value

    def load(self, images: Pixels) -> None:
        self._buffers[IMAGES][: len(images)] = images

    def run_stage(self, stage: int, batch: int) -> NDArray[np.float32]:
        for launch in self._launches[stage, batch]:
            launch()
        return self._verdicts[stage][:batch]

    def move_rows(self, tensors: Sequence[str], sources: NDArray[np.intp], targets: NDArray[np.intp]) -> None:
        for name in tensors:
            self._buffers[name][targets] = self._buffers[name][sources]

    def close(self) -> None:
        del self._launches, self._verdicts, self._buffers
