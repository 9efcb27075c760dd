"""Batches, whose survivors wait on the GPU in a ring before each stage until it can run full."""

from bisect import bisect_left
from collections import deque
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_runtime.engines.base import Launch
from rac_runtime.execute.gpu.arrays import DeviceImages
from rac_runtime.execute.gpu.graphs import Recorder
from rac_runtime.execute.gpu.kernels import Kernels
from rac_runtime.execute.gpu.stages import Stages
from rac_runtime.format.plan import IMAGES
from rac_runtime.pixels.images import Pixels

DEPTH = 3
"""Steps in flight: one runs, the next one's images go up, and the host fills the third."""


class _Slot(NamedTuple):
    """What a step in flight has to itself."""

    images: Pixels
    uploaded: int
    arrived: int
    verdicts: NDArray[np.float32]
    finished: int


class PooledPath:
    def __init__(self, stages: Stages, kernels: Kernels) -> None:
        self._stages, self._kernels = stages, kernels
        self._plan, self._device, self._main = plan, device, main = stages.plan, stages.device, stages.main
        most, later = max(stages.batches), range(1, len(plan.stages))
        # Less than a batch waits whenever the stage before starts, and each step in flight may add one.
        self._capacity = (DEPTH + 1) * most
        self._rings = {
            stage: {n: device.allocate(plan.size(n, self._capacity), main) for n in plan.carried(stage - 1)}
            for stage in later
        }
        self._heads = dict.fromkeys(later, 0)
        self._tails = {stage: device.allocate(4, main) for stage in later}
        self._step, self._places = device.allocate(4, main), device.allocate(4 * most, main)
        self._uploads = device.stream()
        self._slots = deque(
            _Slot(
                device.pinned(*plan.layout(IMAGES, most)),
                device.allocate(plan.size(IMAGES, most), self._uploads),
                device.event(),
                device.pinned((most, 3), np.float32),
                device.event(),
            )
            for _ in range(DEPTH)
        )
        self._in_flight = 0
        self._launches: dict[tuple[int, int], Launch] = {}

    def prepare(self, recorder: Recorder | None) -> None:
        for key in product(range(len(self._plan.stages)), self._stages.batches):
            work = partial(self._queue_step, *key, recorder)
            self._launches[key] = recorder.record(self._main, work) if recorder else work

    def start(self, stage: int, count: int, images: Pixels | DeviceImages | None) -> None:
        slot, first = self._slots[self._in_flight], 0
        if images is None:
            first = self._heads[stage]
            self._heads[stage] = (first + count) % self._capacity
        else:
            self.load(images)
        self._launch(stage, count, first << 16 | count)
        self._device.copy(slot.verdicts.ctypes.data, self._stages.verdicts(stage), 12 * count, self._main)
        self._device.record(slot.finished, self._main)
        self._in_flight += 1

    def finish(self) -> NDArray[np.float32]:
        slot = self._slots[0]
        self._device.call("cuEventSynchronize", slot.finished)
        self._slots.rotate(-1)
        self._in_flight -= 1
        return slot.verdicts

    def load(self, images: Pixels | DeviceImages) -> None:
        device, slot, size = self._device, self._slots[self._in_flight], self._plan.size(IMAGES, len(images))
        if isinstance(images, DeviceImages):
            source = images.address
        else:
            slot.images[: len(images)] = images
            source = slot.images.ctypes.data
            if self._in_flight:  # there is work to overlap with
                device.copy(slot.uploaded, source, size, self._uploads)
                device.record(slot.arrived, self._uploads)
                device.wait(self._main, slot.arrived)
                source = slot.uploaded
        device.copy(self._stages.addresses[IMAGES], source, size, self._main)

    def rehearse(self, stage: int, count: int) -> None:
        self._launch(stage, count, step=0)  # no row enters or leaves a ring
        self._device.synchronize(self._main)

    def reset(self) -> None:
        self._in_flight = 0
        for stage, tail in self._tails.items():
            self._heads[stage] = 0
            self._device.write_word(tail, 0, self._main)

    def _launch(self, stage: int, count: int, step: int) -> None:
        if self._rings:
            self._device.write_word(self._step, step, self._main)
        batches = self._stages.batches
        self._launches[stage, batches[bisect_left(batches, count)]]()

    def _queue_step(self, stage: int, batch: int, recorder: Recorder | None) -> None:
        kernels, main, rows, step = self._kernels, self._main, self._stages.addresses, self._step
        for name, ring in self._rings.get(stage, {}).items():
            size = self._plan.size(name, 1)
            kernels.per_row("take_rows", main, batch, size, rows[name], ring, size, self._capacity, step)
        self._stages.queue(stage, batch, recorder)
        if stage + 1 in self._rings:
            tail, verdicts = self._tails[stage + 1], self._stages.verdicts(stage)
            kernels.once("place_survivors", main, self._places, tail, verdicts, self._capacity, step)
            for name, ring in self._rings[stage + 1].items():
                size = self._plan.size(name, 1)
                kernels.per_row("put_rows", main, batch, size, ring, rows[name], size, self._places, step)
