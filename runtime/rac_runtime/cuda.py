"""A plan on CUDA streams. Only images go up and only verdicts come down."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_runtime.bundle import Bundle
from rac_runtime.cuda_device import CudaDevice
from rac_runtime.engines.base import EngineFactory, Placement
from rac_runtime.engines.launches import Launches
from rac_runtime.errors import RacError
from rac_runtime.images import Pixels
from rac_runtime.plan import IMAGES, Part, Plan, Stage


class Slot(NamedTuple):
    lane: int
    """Which stream the part runs on. Lane 0 also carries the copies."""
    after: tuple[int, ...]
    """The parts on other lanes that it waits for, by position in the stage."""


def assign_lanes(stage: Stage) -> list[Slot]:
    """Puts parts that don't depend on each other on different streams.

    The gate runs on lane 0 and waits for every other lane, so one wait on lane 0 ends the stage.
    """
    slots: list[Slot] = []
    last_on_lane: dict[int, int] = {}
    for position, part in enumerate(stage.parts):
        if position == len(stage.parts) - 1:
            lane, needs = 0, sorted(last_on_lane.values())
        else:
            needs = [i for i in range(position) if set(stage.parts[i].outputs) & set(part.needs)]
            lane = next((slots[i].lane for i in needs if last_on_lane[slots[i].lane] == i), len(last_on_lane))
        slots.append(Slot(lane, tuple(i for i in needs if slots[i].lane != lane)))
        last_on_lane[lane] = position
    return slots


class _DeviceMemory:
    def __init__(self, device: CudaDevice, streams: Mapping[str, int], max_batch: int) -> None:
        self._device, self._streams = device, streams
        self._staged = device.pinned((max_batch,), np.dtype(np.float32))
        self.allocate = device.allocate

    def copy(self, target: int, source: int, size: int, part: Part) -> None:
        self._device.copy(target, source, size, self._streams[part.name])

    def floats(self, address: int, count: int, part: Part) -> NDArray[np.float32]:
        self.copy(self._staged.ctypes.data, address, 4 * count, part)
        self._device.synchronize(self._streams[part.name])
        return self._staged[:count]


class CudaExecutor:
    def __init__(
        self, bundle: Bundle, plan: Plan, engine: EngineFactory, max_batch: int, device: CudaDevice
    ) -> None:
        self._plan, self._device = plan, device
        self._streams: list[int] = []
        try:
            self._set_up(bundle, engine, max_batch)
        except BaseException:
            self.close()
            raise

    def _set_up(self, bundle: Bundle, engine: EngineFactory, max_batch: int) -> None:
        plan, device = self._plan, self._device
        self._slots = [assign_lanes(stage) for stage in plan.stages]
        self._streams = [device.stream() for _ in {slot.lane for slots in self._slots for slot in slots}]
        self._stage_ready = device.event()
        self._part_done = [
            {position: device.event() for slot in slots for position in slot.after} for slots in self._slots
        ]
        self._addresses = {
            name: device.allocate(plan.size(name, max_batch)) for name in (*plan.tensors, *plan.thresholds)
        }
        on_host = (IMAGES, *plan.thresholds, *(stage.verdict for stage in plan.stages))
        self._pinned = {name: device.pinned(*plan.layout(name, max_batch)) for name in on_host}
        streams = {
            part.name: self._streams[slot.lane]
            for stage, slots in zip(plan.stages, self._slots, strict=True)
            for part, slot in zip(stage.parts, slots, strict=True)
        }
        engines = {part.name: engine(bundle, part, Placement(streams[part.name])) for part in plan.parts}
        memory = _DeviceMemory(device, streams, max_batch)
        self._launches: Launches | None = Launches(plan, engines, self._addresses, memory, max_batch)

    def set_threshold(self, name: str, value: float) -> None:
        self._upload(name, np.array([value], np.float32))
        self._device.synchronize(self._streams[0])

    def load(self, images: Pixels) -> None:
        self._upload(IMAGES, images)

    def run_stage(self, stage: int, batch: int) -> NDArray[np.float32]:
        try:
            self._queue_stage(stage, batch)
        except BaseException:
            self._drain()  # or a side stream could still be writing during the next call
            raise
        name = self._plan.stages[stage].verdict
        verdicts = self._pinned[name][:batch]
        self._device.copy(verdicts.ctypes.data, self._addresses[name], verdicts.nbytes, self._streams[0])
        self._device.synchronize(self._streams[0])
        return verdicts

    def _queue_stage(self, stage: int, batch: int) -> None:
        assert self._launches is not None
        device, done = self._device, self._part_done[stage]
        if done:
            device.record(self._stage_ready, self._streams[0])
        for position, (slot, launch) in enumerate(
            zip(self._slots[stage], self._launches[stage, batch], strict=True)
        ):
            stream = self._streams[slot.lane]
            if slot.lane and not slot.after:
                device.wait(stream, self._stage_ready)
            for earlier in slot.after:
                device.wait(stream, done[earlier])
            launch()
            if position in done:
                device.record(done[position], stream)

    def move_rows(self, tensors: Sequence[str], sources: NDArray[np.intp], targets: NDArray[np.intp]) -> None:
        for name in tensors:
            start, row = self._addresses[name], self._plan.size(name, 1)
            for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
                self._device.copy(start + target * row, start + source * row, row, self._streams[0])

    def close(self) -> None:
        self._drain()
        self._launches = None  # engines go before the streams and memory that they use
        self._pinned = {}
        self._device.close()

    def _drain(self) -> None:
        for stream in self._streams:
            with suppress(RacError):
                self._device.synchronize(stream)

    def _upload(self, name: str, values: Pixels | NDArray[np.float32]) -> None:
        staged = self._pinned[name][: len(values)]
        staged[:] = values
        self._device.activate()
        self._device.copy(self._addresses[name], staged.ctypes.data, staged.nbytes, self._streams[0])
