"""One bundle, loaded on one device. It is released when closed, or when the last call that uses it ends."""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from rac_runtime.engines import CPU_ENGINES, engine_named, runs_on
from rac_runtime.errors import BadArgument, RacError, log
from rac_runtime.execute.counters import calibrated_shares
from rac_runtime.execute.cpu import CpuExecutor
from rac_runtime.execute.gpu.device import is_jetson
from rac_runtime.execute.gpu.executor import GpuExecutor
from rac_runtime.execute.gpu.preparation import GpuPreparer
from rac_runtime.execute.scheduler import Executor, Scheduler
from rac_runtime.format.bundle import DEFAULT_BATCH, MAX_BATCH, Bundle
from rac_runtime.format.plan import IMAGES, Plan

# Survivors pool within a group of images, which is also all that is held decoded at once.
_BATCHES_PER_GROUP = 16
_BYTES_PER_GROUP = 32 << 20
_MAX_BUFFERS = 64 << 30


@dataclass(frozen=True)
class Options:
    """As `Classifier` was given them, for every bundle that it opens."""

    device: str
    threads: int
    engine: str | None
    max_batch: int | None
    whole: bool | Literal["fp32"]
    schedule: str | None


class Session:
    """Its caller holds a lock around everything but the constructor."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        options: Options,
        point: str | None,
        thresholds: Mapping[str, float],
    ) -> None:
        stored, whole = Bundle(bundle), options.whole
        self._manifest = manifest = stored.manifest
        self.classes, self.preprocessing = manifest.classes, manifest.preprocessing
        suits = (manifest.engine in CPU_ENGINES) == (options.device == "cpu")
        self.engine = options.engine or (manifest.engine if suits else "onnx")
        self.precision = "fp32" if whole == "fp32" else manifest.precision
        self.plan = plan = (whole == "fp32" and manifest.original) or (
            manifest.whole if whole else manifest.plan
        )
        self.max_batch = self._batch_size(stored, options.max_batch)
        batches = min(_BATCHES_PER_GROUP, _BYTES_PER_GROUP // plan.size(IMAGES, self.max_batch))
        self.group = max(1, batches) * self.max_batch
        initial = {**(plan.defaults if point is None else self.thresholds_at(point)), **thresholds}
        plans = [plan]
        if any(map(plan.takes_shortcut, [initial, *(p.thresholds for p in plan.points.values())])):
            plans.append(plan.shortened())
        with ExitStack() as opened:
            with stored.verifying():
                self.schedulers = [
                    Scheduler(own, opened.enter_context(closing(executor)), self.max_batch, len(plan.stages))
                    for own, executor in zip(plans, self._executors(stored, plans, options), strict=True)
                ]
            self._gpu_preparers = {
                scheduler: GpuPreparer(gpu.device, gpu.stream, self.preprocessing, self.max_batch)
                for scheduler in self.schedulers
                if isinstance(gpu := scheduler.executor, GpuExecutor)
            }
            self.points = {} if whole else manifest.points_on(self.engine, on_gpu=options.device != "cpu")
            if manifest.certificate and self.points != plan.points:
                log.warning("This bundle is not certified here, but only for %s", manifest.certificate)
            self.thresholds: dict[str, float] = {}
            self.set(initial)
            self._release = weakref.finalize(self, opened.pop_all().close)
            self._release.atexit = False  # that takes the classifier's lock
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self._release()

    @property
    def gpu_preparer(self) -> GpuPreparer:
        """The one whose batches `scheduler` can read."""
        if not self._gpu_preparers:
            raise BadArgument(
                "these images are on a GPU: choose the device cuda or jetson, or copy them to the host"
            )
        return self._gpu_preparers[self.scheduler]

    def _batch_size(self, bundle: Bundle, asked: int | None) -> int:
        build = bundle.manifest.tensorrt
        limit = build.max_batch if self.engine == "trt" and build else MAX_BATCH
        size = min(DEFAULT_BATCH, limit) if asked is None else asked
        if not 1 <= size <= limit:
            raise BadArgument(f"the batch size must be from 1 to {limit} for this bundle, not {size}")
        if (needed := sum(self.plan.size(name, size) for name in self.plan.tensors)) > _MAX_BUFFERS:
            raise RacError(
                f"bundle {bundle.path} needs {needed >> 30} GB of buffers for batches of {size}, "
                f"and the limit is {_MAX_BUFFERS >> 30} GB: choose a smaller batch"
            )
        return size

    def _executors(self, bundle: Bundle, plans: list[Plan], options: Options) -> Iterator[Executor]:
        if options.device not in ("cpu", "cuda", "jetson"):
            raise BadArgument(f"the device must be cpu, cuda or jetson, not {options.device!r}")
        if options.threads < 1:
            raise BadArgument(f"threads must be at least 1, not {options.threads}")
        if options.device == "jetson" and not is_jetson():
            raise RacError("this machine is not a Jetson: choose the device cuda or cpu")
        engine, on_cpu = engine_named(self.engine), options.device == "cpu"
        if not runs_on(self.engine, "cpu" if on_cpu else "gpu"):
            need = "a GPU: choose the device cuda or jetson" if on_cpu else "the device cpu"
            raise RacError(f"the {self.engine} engine needs {need}")
        if self.precision == ("fp16" if on_cpu else "int8") and self.engine != "trt":
            log.warning("The %s engine may compute this %s bundle in fp32 here", self.engine, self.precision)
        if on_cpu and options.schedule:
            raise RacError("a schedule is for a GPU: choose the device cuda or jetson")
        shared = cache(engine)  # so that a shortcut on one thread loads no weights again
        for plan in plans:
            # A shortcut through several segments is no stage that was stored as one model.
            join = self.engine in CPU_ENGINES and plan.stages[-1] == self.plan.stages[-1]
            yield (
                CpuExecutor(bundle, plan, shared, self.max_batch, options.threads, join)
                if on_cpu
                else GpuExecutor(bundle, plan, engine, self.max_batch, options.schedule)
            )

    def thresholds_at(self, point: str) -> dict[str, float]:
        found = self.plan.points.get(point.strip().lower())
        if found is None:
            known = ", ".join(self.plan.points) or "none"
            raise BadArgument(f"there is no operating point {point!r}; this bundle has {known}")
        return found.thresholds

    def set(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            threshold = self.plan.thresholds.get(name)
            if threshold is None:
                raise BadArgument(
                    f"there is no threshold {name!r}; this bundle has {list(self.plan.thresholds)}"
                )
            if isinstance(value, str) or not threshold.low <= value <= threshold.high:
                raise BadArgument(
                    f"{name} must be from {threshold.low:g} to {threshold.high:g}, not {value!r}"
                )
        for name, value in values.items():
            for scheduler in self.schedulers:
                scheduler.executor.set_threshold(name, value)
            self.thresholds[name] = value
        self.scheduler = self.schedulers[-1 if self.plan.takes_shortcut(self.thresholds) else 0]
        split = self.plan is self._manifest.plan
        self.expected = calibrated_shares(self._manifest, self.thresholds) if split else None

    def warm_up(self) -> None:
        """Engines compile and allocate on their first image, which a live program should not wait for."""
        for scheduler in self.schedulers:
            scheduler.time_stages(np.zeros((1, *self.preprocessing.shape), np.uint8))
