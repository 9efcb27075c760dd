"""Decides which stage runs next on which images, for any device. It knows no policy."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rac_runtime.execute.gpu.arrays import DeviceImages
from rac_runtime.format.plan import Plan
from rac_runtime.format.verdicts import ACTION, Result
from rac_runtime.pixels.images import Pixels

Images = Pixels | DeviceImages


class Executor(Protocol):
    """A plan's buffers and engines on one device. Survivors queue up, in order, for the next stage."""

    @property
    def schedule(self) -> str: ...

    @property
    def depth(self) -> int:
        """How many steps may be started and not yet finished."""

    def set_threshold(self, name: str, value: float) -> None: ...

    def run_one(self, image: Images) -> tuple[list[float], int]:
        """The last verdict on a batch of one, and the stage that gave it."""

    def start(self, stage: int, count: int, images: Images | None) -> None:
        """A step: the first stage on `images`, or a later one on the first `count` of its queue."""

    def finish(self) -> NDArray[np.float32]:
        """The verdicts of the oldest step, in the first rows, valid until the next call."""

    def rehearse(self, stage: int, images: Pixels) -> None:
        """Runs a stage to its end after those before it, with no image leaving or queueing."""

    def reset(self) -> None:
        """Forgets all steps and queues."""

    def close(self) -> None: ...


class Scheduler:
    def __init__(self, plan: Plan, executor: Executor, max_batch: int, exits: int | None = None) -> None:
        """Where the plan is a shortcut, it reports the last of the full plan's `exits`."""
        self.executor = executor
        self._first_exit = (exits or len(plan.stages)) - len(plan.stages)
        self._stages, self._max_batch = len(plan.stages), max_batch

    def run(self, images: Images) -> Result:
        try:
            if len(images) == 1:
                verdict, stage = self.executor.run_one(images)
                return Result.of_one(verdict, self._first_exit + stage)
            verdicts, exits = np.empty((len(images), 3), np.float32), np.empty(len(images), np.int64)
            if self._max_batch == 1:
                for row in range(len(images)):
                    verdicts[row], exits[row] = self.executor.run_one(images[row : row + 1])
            else:
                self._run_pooled(images, verdicts, exits)
        except BaseException:
            self.executor.reset()  # or the next call would be given this one's images
            raise
        return Result.from_verdicts(verdicts, self._first_exit + exits)

    def time_stages(self, images: Pixels) -> list[float]:
        """The seconds that each stage takes on one batch, with no image leaving."""
        marks = [time.perf_counter()]
        for stage in range(self._stages):
            self.executor.rehearse(stage, images)
            marks.append(time.perf_counter())
        return list(np.diff(marks))

    def _run_pooled(self, images: Images, verdicts: NDArray[np.float32], exits: NDArray[np.int64]) -> None:
        executor, most = self.executor, self._max_batch
        waiting = [np.arange(0 if stage else len(images)) for stage in range(self._stages)]
        running: deque[tuple[int, NDArray[np.intp]]] = deque()
        while True:
            stage = None
            if len(running) < executor.depth:
                stage = next_stage([len(rows) for rows in waiting], [step[0] for step in running], most)
            if stage is not None:
                rows, waiting[stage] = waiting[stage][:most], waiting[stage][most:]
                executor.start(stage, len(rows), None if stage else images[rows[0] : rows[-1] + 1])
                running.append((stage, rows))
            elif running:
                stage, rows = running.popleft()
                latest = executor.finish()[: len(rows)]
                verdicts[rows], exits[rows] = latest, stage
                if stage + 1 < self._stages:
                    waiting[stage + 1] = np.concatenate([waiting[stage + 1], rows[latest[:, ACTION] == 0]])
            else:
                return


def next_stage(waiting: Sequence[int], running: Sequence[int], batch: int) -> int | None:
    """The deepest stage with a full batch, which keeps queues short; or else one that can get no more."""
    for stage in reversed(range(len(waiting))):
        if waiting[stage] >= batch:
            return stage
    first = next((stage for stage, count in enumerate(waiting) if count), None)
    return first if first is not None and first <= min(running, default=first) else None
