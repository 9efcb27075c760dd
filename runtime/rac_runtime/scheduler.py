"""Runs a plan stage by stage, dropping finished images from the batch. It knows no policy."""

import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rac_runtime.images import Pixels
from rac_runtime.plan import ACTION, Plan, Result


class Executor(Protocol):
    """A plan's buffers and engines on one device. A batch fills the first rows of each buffer."""

    def set_threshold(self, name: str, value: float) -> None: ...

    def load(self, images: Pixels) -> None: ...

    def run_stage(self, stage: int, batch: int) -> NDArray[np.float32]:
        """The gate's verdicts, valid until the next call."""

    def move_rows(self, tensors: Sequence[str], sources: NDArray[np.intp], targets: NDArray[np.intp]) -> None:
        """Copies rows within each tensor. No row is both a source and a target."""

    def close(self) -> None: ...


class Scheduler:
    def __init__(self, plan: Plan, executor: Executor, max_batch: int) -> None:
        self.executor = executor
        self._max_batch = max_batch
        self._carried = [plan.carried(stage) for stage in range(len(plan.stages) - 1)]

    def run(self, images: Pixels) -> Result:
        verdicts = np.empty((len(images), 3), np.float32)
        exits = np.zeros(len(images), np.int64)
        for start in range(0, len(images), self._max_batch):
            batch = slice(start, start + self._max_batch)
            self._run_batch(images[batch], verdicts[batch], exits[batch])
        return Result.from_verdicts(verdicts, exits)

    def time_stages(self, images: Pixels) -> list[float]:
        """The seconds that each stage takes on one batch, with no image leaving."""
        self.executor.load(images)
        marks = [time.perf_counter()]
        for stage in range(len(self._carried) + 1):
            self.executor.run_stage(stage, len(images))
            marks.append(time.perf_counter())
        return list(np.diff(marks))

    def _run_batch(self, images: Pixels, verdicts: NDArray[np.float32], exits: NDArray[np.int64]) -> None:
        self.executor.load(images)
        verdicts[:] = latest = self.executor.run_stage(0, len(images))
        image_of_row = np.arange(len(images))
        for stage, carried in enumerate(self._carried, start=1):
            finished = latest[:, ACTION]  # zero means go on
            survivors = len(finished) - np.count_nonzero(finished)
            if not survivors:
                return
            if survivors < len(finished):
                # Filling the gaps from the end moves the fewest rows, and needs no second buffer.
                targets = np.flatnonzero(finished[:survivors])
                sources = np.flatnonzero(finished[survivors:] == 0) + survivors
                self.executor.move_rows(carried, sources, targets)
                image_of_row[targets] = image_of_row[sources]
                image_of_row = image_of_row[:survivors]
            verdicts[image_of_row] = latest = self.executor.run_stage(stage, int(survivors))
            exits[image_of_row] = stage
