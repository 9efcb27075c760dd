"""The public way to run a bundle."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing
from functools import cache
from itertools import count, islice
from typing import Literal, TypeVar, cast

import numpy as np

from rac_runtime.bundle import DEFAULT_BATCH, MAX_BATCH, Bundle
from rac_runtime.cpu import CpuExecutor, available_cores
from rac_runtime.engines import CPU_ENGINES, engine_named
from rac_runtime.errors import RacError, log
from rac_runtime.gpu.arrays import CudaArray, DeviceImages
from rac_runtime.gpu.device import is_jetson
from rac_runtime.gpu.executor import GpuExecutor
from rac_runtime.images import ImageSource, Pixels, check_pixels
from rac_runtime.plan import IMAGES, Decision, OperatingPoint, Plan, Result
from rac_runtime.scheduler import Executor, Images, Scheduler
from rac_runtime.streaming import decoded_groups

Item = TypeVar("Item")
OnError = Callable[[int, RacError], object]
_LIVE_FRAMES_AHEAD = 2
# Survivors pool within a group of images, which is also all that is held decoded at once.
_BATCHES_PER_GROUP = 16
_BYTES_PER_GROUP = 32 << 20
_MAX_BUFFERS = 64 << 30


class Classifier:
    """Classifies images with a bundle. Calls from several threads take turns.

    `device` is "cpu", "cuda" or "jetson". `engine` is "onnx", "openvino", "trt" or "torch"; by default
    the one that the bundle was exported for, or "onnx" on the other kind of device. `threads` defaults to
    one per core. Inputs longer than `max_batch` run in pieces. `point` names an operating point, and
    `thresholds` changes single values of it. `whole` runs the unsplit model, for comparison: at the bundle's
    precision, or in "fp32". On a GPU, `schedule` insists on "conditional", "stages" or "streams"; by default
    it is the first of those that works.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        device: str = "cpu",
        threads: int | None = None,
        *,
        engine: str | None = None,
        max_batch: int | None = None,
        point: str | None = None,
        thresholds: Mapping[str, float] | None = None,
        whole: bool | Literal["fp32"] = False,
        schedule: str | None = None,
    ) -> None:
        stored = Bundle(bundle)
        manifest = stored.manifest
        self.classes = manifest.classes
        self.preprocessing = manifest.preprocessing
        self.device = device
        suits = (manifest.engine in CPU_ENGINES) == (device == "cpu")
        self.engine = engine or (manifest.engine if suits else "onnx")
        self.precision = "fp32" if whole == "fp32" else manifest.precision
        self.threads = available_cores() if threads is None else threads
        limit = manifest.tensorrt.max_batch if self.engine == "trt" and manifest.tensorrt else MAX_BATCH
        self.max_batch = min(DEFAULT_BATCH, limit) if max_batch is None else max_batch
        if not 1 <= self.max_batch <= limit:
            raise RacError(f"the batch size must be from 1 to {limit} for this bundle, not {self.max_batch}")
        self._plan = (whole == "fp32" and manifest.original) or (manifest.whole if whole else manifest.plan)
        batches = min(_BATCHES_PER_GROUP, _BYTES_PER_GROUP // self._plan.size(IMAGES, self.max_batch))
        if (
            needed := sum(self._plan.size(name, self.max_batch) for name in self._plan.tensors)
        ) > _MAX_BUFFERS:
            raise RacError(
                f"bundle {stored.path} needs {needed >> 30} GB of buffers for batches of {self.max_batch}, "
                f"and the limit is {_MAX_BUFFERS >> 30} GB: choose a smaller batch"
            )
        self._group = max(1, batches) * self.max_batch
        self._lock = threading.Lock()
        self._thresholds: dict[str, float] = {}
        calibrated = self._plan.defaults if point is None else self._thresholds_at(point)
        initial = {**calibrated, **(thresholds or {})}
        plans = [self._plan]
        if any(map(self._plan.takes_shortcut, [initial, *(p.thresholds for p in self.points.values())])):
            plans.append(self._plan.shortened())
        with ExitStack() as opened:
            with stored.verifying():
                self._schedulers = [
                    Scheduler(
                        plan, opened.enter_context(closing(executor)), self.max_batch, len(self._plan.stages)
                    )
                    for plan, executor in zip(
                        plans, self._open_executors(stored, plans, schedule), strict=True
                    )
                ]
            self._release = weakref.finalize(self, opened.pop_all().close)
        self._scheduler = self._schedulers[0]
        self.schedule = self._scheduler.executor.schedule
        self._set(initial)

    def _open_executors(self, bundle: Bundle, plans: list[Plan], schedule: str | None) -> Iterator[Executor]:
        if self.device not in ("cpu", "cuda", "jetson"):
            raise RacError(f"the device must be cpu, cuda or jetson, not {self.device!r}")
        if self.threads < 1:
            raise RacError(f"threads must be at least 1, not {self.threads}")
        if self.device == "jetson" and not is_jetson():
            raise RacError("this machine is not a Jetson: choose the device cuda or cpu")
        engine, on_cpu = engine_named(self.engine), self.device == "cpu"
        if self.engine == ("trt" if on_cpu else "openvino"):
            need = "a GPU: choose the device cuda or jetson" if on_cpu else "the device cpu"
            raise RacError(f"the {self.engine} engine needs {need}")
        if self.precision == ("fp16" if on_cpu else "int8") and self.engine != "trt":
            log.warning("The %s engine may compute this %s bundle in fp32 here", self.engine, self.precision)
        if on_cpu and schedule:
            raise RacError("a schedule is for a GPU: choose the device cuda or jetson")
        shared = cache(engine)  # so that a shortcut loads no weights again
        for plan in plans:
            # A shortcut through several segments is no stage that was stored as one model.
            join = self.engine in CPU_ENGINES and plan.stages[-1] == self._plan.stages[-1]
            yield (
                CpuExecutor(bundle, plan, shared, self.max_batch, self.threads, join)
                if on_cpu
                else GpuExecutor(bundle, plan, engine, self.max_batch, schedule)
            )

    def classify(
        self, images: ImageSource | Iterable[ImageSource] | CudaArray, *, stream: object = None
    ) -> Result:
        """Takes uint8 RGB arrays (NHWC or HWC), paths or PIL images: one, or an iterable of them.

        An array on the GPU must have the model's size. It is read after the work queued on `stream`.
        """
        if isinstance(images, np.ndarray):
            check_pixels(images, dimensions=(3, 4))
            images = images[None] if images.ndim == 3 else images
            if images.shape[1:] == self.preprocessing.shape:
                return self._run(images)
        elif hasattr(images, "__cuda_array_interface__"):
            return self._run(DeviceImages.of(cast(CudaArray, images), self.preprocessing.shape, stream))
        elif isinstance(images, str | bytes) or not isinstance(images, Iterable):
            images = [images]
        prepared = map(self.preprocessing.prepare, images)
        results = [self._run(np.stack(batch)) for batch in batched(prepared, self._group)]
        return Result.join(results or [self._run(np.empty((0, *self.preprocessing.shape), np.uint8))])

    def stream(
        self, images: Iterable[ImageSource], on_error: OnError | None = None, *, ahead: int | None = None
    ) -> Generator[Decision, None, None]:
        """Decides each image, in order, while another thread reads ahead. It never waits to fill a batch.

        An image that cannot be read raises in its turn, or is passed over if `on_error` takes it.
        Up to `ahead` images wait to be decided: by default 2 from a source with no length, which may be live.
        """
        single = isinstance(images, str | bytes) or (isinstance(images, np.ndarray) and images.ndim < 4)
        if single or not isinstance(images, Iterable):
            raise RacError("a stream is an iterable of images: give a single image to classify")
        if ahead is None:
            ahead = self._group if isinstance(images, Sized) else _LIVE_FRAMES_AHEAD
        if ahead < 1:
            raise RacError(f"ahead must be at least 1, not {ahead}")
        return self._decisions(images, on_error, min(ahead, self._group))

    def _decisions(
        self, images: Iterable[ImageSource], on_error: OnError | None, ahead: int
    ) -> Generator[Decision, None, None]:
        positions = count()
        threads = self.threads if ahead > _LIVE_FRAMES_AHEAD else 1  # a live source may rewrite its file
        with closing(decoded_groups(images, self.preprocessing, ahead, threads)) as groups:
            for group in groups:
                readable = [item for item in group if not isinstance(item, RacError)]
                columns = self._run(np.stack(readable)) if readable else ()
                rows = zip(*(column.tolist() for column in columns), strict=True)
                for item, position in zip(group, positions, strict=False):
                    if not isinstance(item, RacError):
                        yield Decision(position, *next(rows))
                    elif on_error:
                        on_error(position, item)
                    else:
                        raise item

    @property
    def thresholds(self) -> dict[str, float]:
        return dict(self._thresholds)

    @property
    def points(self) -> dict[str, OperatingPoint]:
        """The calibrated settings by name, from the fastest to the most careful."""
        return dict(self._plan.points)

    def set_point(self, name: str) -> None:
        """Takes effect from the next image, with all its thresholds at once."""
        self._set(self._thresholds_at(name))

    def set_threshold(self, name: str, value: float) -> None:
        """Takes effect from the next image."""
        self._set({name: value})

    def time_stages(self, images: Pixels) -> list[float]:
        """The seconds that each stage takes on one batch of preprocessed images, with none leaving."""
        with self._lock:
            self._open_scheduler()
            return self._schedulers[0].time_stages(images)

    def _thresholds_at(self, point: str) -> dict[str, float]:
        found = self._plan.points.get(point.strip().lower())
        if found is None:
            known = ", ".join(self._plan.points) or "none"
            raise RacError(f"there is no operating point {point!r}; this bundle has {known}")
        return found.thresholds

    def _set(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            threshold = self._plan.thresholds.get(name)
            if threshold is None:
                raise RacError(
                    f"there is no threshold {name!r}; this bundle has {list(self._plan.thresholds)}"
                )
            if isinstance(value, str) or not threshold.low <= value <= threshold.high:
                raise RacError(f"{name} must be from {threshold.low:g} to {threshold.high:g}, not {value!r}")
        with self._lock:
            self._open_scheduler()
            for name, value in values.items():
                for scheduler in self._schedulers:
                    scheduler.executor.set_threshold(name, value)
                self._thresholds[name] = value
            self._scheduler = self._schedulers[-1 if self._plan.takes_shortcut(self._thresholds) else 0]

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, images: Images) -> Result:
        with self._lock:
            return self._open_scheduler().run(images)

    def _open_scheduler(self) -> Scheduler:
        if not self._release.alive:
            raise RacError("this classifier is closed")
        return self._scheduler


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
