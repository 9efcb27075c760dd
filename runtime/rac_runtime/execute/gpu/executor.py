"""A plan on the GPU. Only images go up, and only verdicts come down."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from rac_runtime.engines.base import EngineFactory
from rac_runtime.errors import RacError, log
from rac_runtime.execute.gpu.arrays import DeviceImages
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.graphs import Recorder
from rac_runtime.execute.gpu.kernels import Kernels
from rac_runtime.execute.gpu.pooled import DEPTH, PooledPath
from rac_runtime.execute.gpu.single import SinglePath
from rac_runtime.execute.gpu.stages import Stages
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Plan
from rac_runtime.pixels.images import Pixels

SCHEDULES = ("conditional", "stages", "streams")
"""From the fastest: the whole plan as one graph, a graph for each stage, and no graphs."""


class GpuExecutor:
    depth = DEPTH

    def __init__(
        self, bundle: Bundle, plan: Plan, engine: EngineFactory, max_batch: int, schedule: str | None
    ) -> None:
        if schedule not in (None, *SCHEDULES):
            raise RacError(f"the schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}")
        # A graph freezes shapes, so a batch is padded to the next of these sizes.
        batches = sorted({min(1 << power, max_batch) for power in range(max_batch.bit_length() + 1)})
        self.device = device = CudaDevice()
        try:
            with device:
                self._stages = Stages(plan, device, batches)
                self._stages.load(bundle, engine)
                kernels = Kernels(device, "rows")
                self._single = SinglePath(self._stages, kernels)
                self._pooled = PooledPath(self._stages, kernels)
                self.schedule = self._prepare_first_of([schedule] if schedule else list(SCHEDULES))
        except BaseException:
            self.close()
            raise

    @property
    def stream(self) -> int:
        """Images on the GPU are read after the work that is queued here."""
        return self._stages.main

    def _prepare_first_of(self, schedules: list[str]) -> str:
        """Only trying shows what a driver and an engine allow in a graph."""
        schedule, *slower = schedules
        try:
            if schedule != "streams" and not self._stages.capturable:
                raise RacError("this engine's work cannot be recorded in a CUDA graph")
            if schedule == "conditional":
                # A capture that fails inside a branch damages the graph around it, so a plain one goes first.
                self._single.prepare(Recorder(self.device, conditional=False))
            recorder = None if schedule == "streams" else Recorder(self.device, schedule == "conditional")
            self._single.prepare(recorder)
            self._pooled.prepare(recorder)
        except RacError as error:
            refusal = f"the {schedule} schedule is not possible here: {error}"
            if not slower:
                raise RacError(refusal) from error
            log.warning("Trying the %s schedule, since %s", slower[0], refusal)
            with suppress(RuntimeError):  # an engine's library may report the same failure once more
                self._stages.queue(0, 1)
            return self._prepare_first_of(slower)
        return schedule

    def set_threshold(self, name: str, value: float) -> None:
        with self.device as device:
            word = int(np.float32(value).view(np.uint32))
            device.write_word(self._stages.addresses[name], word, self._stages.main)

    def run_one(self, image: Pixels | DeviceImages) -> tuple[list[float], int]:
        with self.device:
            return self._single.run(image)

    def start(self, stage: int, count: int, images: Pixels | DeviceImages | None) -> None:
        with self.device:
            self._pooled.start(stage, count, images)

    def finish(self) -> NDArray[np.float32]:
        with self.device:
            return self._pooled.finish()

    def rehearse(self, stage: int, images: Pixels) -> None:
        with self.device:
            if not stage:
                self._pooled.load(images)
            self._pooled.rehearse(stage, len(images))

    def reset(self) -> None:
        with self.device as device:
            device.drain()
            self._pooled.reset()

    def close(self) -> None:
        if hasattr(self, "_stages"):
            with self.device as device:
                device.drain()
                self._stages.unload()  # engines go before the streams and memory that they use
        self.device.close()
