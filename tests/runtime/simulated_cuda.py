"""A stand-in for a GPU that tests the scheduler's ordering. It says nothing about real hardware.

Work is queued, and runs only when the host waits, in a random order that streams and events allow.
"""

import ctypes
import random
from collections import deque
from contextlib import closing

import numpy as np

from rac_runtime.bundle import Bundle
from rac_runtime.cuda import CudaExecutor
from rac_runtime.engines.base import Placement
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.scheduler import Scheduler


class SimulatedDevice:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._queues, self._recorded, self._memory = [], [], []
        self._fired = set()
        self.order = []
        self.bytes_to_host = 0
        self._pinned = []
        self.closed = False

    def activate(self):
        pass

    def allocate(self, size):
        self._memory.append(np.full(size, 0xFF, np.uint8))  # reads as NaN until written
        return self._memory[-1].ctypes.data

    def pinned(self, shape, dtype):
        self._pinned.append(np.zeros(shape, dtype))
        return self._pinned[-1]

    def stream(self):
        self._queues.append(deque())
        return len(self._queues) - 1

    def event(self):
        self._recorded.append(None)
        return len(self._recorded) - 1

    def enqueue(self, stream, work, after=None):
        self._queues[stream].append((work, after))

    def copy(self, target, source, size, stream):
        if any(array.ctypes.data == target for array in self._pinned):
            self.bytes_to_host += size
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def record(self, event, stream):
        mark = self._recorded[event] = object()
        self.enqueue(stream, lambda: self._fired.add(mark))

    def wait(self, stream, event):
        self.enqueue(stream, lambda: None, after=self._recorded[event])

    def synchronize(self, stream):
        while self._queues[stream]:
            ready = [q for q in self._queues if q and (q[0][1] is None or q[0][1] in self._fired)]
            self._random.choice(ready).popleft()[0]()

    def close(self):
        assert not any(self._queues), "memory was freed under queued work"
        self.closed = True

    def engine(self, bundle, part, placement):
        """An engine factory whose launches queue the CPU's engine."""
        return _QueuedEngine(self, OnnxRuntimeEngine(bundle, part, Placement()), part.name, placement.stream)


class _QueuedEngine:
    def __init__(self, device, engine, name, stream):
        self._device, self._engine, self._name, self._stream = device, engine, name, stream

    def bind(self, buffers):
        launch = self._engine.bind(buffers)
        return lambda: self._device.enqueue(
            self._stream, lambda: (launch(), self._device.order.append(self._name))
        )


def simulate(bundle, device, images, batch):
    stored = Bundle(bundle)
    plan = stored.manifest.plan
    with closing(CudaExecutor(stored, plan, device.engine, batch, device)) as executor:
        for name, threshold in plan.thresholds.items():
            executor.set_threshold(name, threshold.value)
        return Scheduler(plan, executor, batch).run(images)
