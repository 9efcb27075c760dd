"""One classifier under test, in a process of its own so that its memory is its own."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rac_benchmarks.bench.energy import text_of
from rac_runtime import Classifier, RacError, Result
from rac_runtime.pixels.images import Pixels

Value = TypeVar("Value")
# The worker's.
_classifier: Classifier
_held: Pixels


class Settings(NamedTuple):
    engine: str
    schedule: str
    threads: int
    thresholds: dict[str, float]


class Contender:
    def __init__(self, bundle: Path, **options: Any) -> None:
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.batch: int = options["max_batch"]
        self.results: list[Result] = []
        self.seconds: list[float] = []
        """Of each call with a full batch."""
        try:
            self.settings = self._call(_open, bundle, options)
        except BaseException:
            self.close()
            raise

    def take_turn(self, images: Pixels) -> None:
        result, seconds = self._call(_time, images, self.batch, not self.results)
        self.results.append(result)
        self.seconds += seconds[: len(images) // self.batch]

    def stage_seconds(self, images: Pixels) -> list[float]:
        """Each stage's median time per image, on full batches that no image leaves."""
        return self._call(_stage_seconds, images, self.batch)

    def hold(self, images: Pixels) -> None:
        self._call(_hold, images)

    def sustain(self, seconds: float) -> tuple[int, float]:
        """Classifies all the held images in one call, again and again. Returns how many, and in what time."""
        return self._call(_sustain, seconds)

    def peak_memory_mb(self) -> float | None:
        """Host memory, where the system reports it."""
        return self._call(_peak_memory_mb)

    def close(self) -> None:
        self._worker.shutdown()

    def _call(self, function: Callable[..., Value], *arguments: object) -> Value:
        try:
            return self._worker.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise RacError("a benchmark process died: if memory is short, lower --batch") from error


def _open(bundle: Path, options: dict[str, Any]) -> Settings:
    global _classifier
    _classifier = opened = Classifier(bundle, **options)
    return Settings(opened.engine, opened.schedule, opened.threads, opened.thresholds)


def _time(images: Pixels, batch: int, first: bool) -> tuple[Result, list[float]]:
    if first:  # every stage must have run before any is timed, on each kind of batch that it may get
        stages = len(_classifier.time_stages(images[:batch]))
        for count in {1, min(batch, 2)} if stages > 1 else ():
            _classifier.time_stages(images[:count])
    _classifier.classify(images[:batch], prepared=True)  # another contender has just had the caches
    results, seconds = [], []
    for start in range(0, len(images), batch):
        began = time.perf_counter()
        result = _classifier.classify(images[start : start + batch], prepared=True)
        seconds.append(time.perf_counter() - began)
        results.append(result)
    return Result.join(results), seconds


def _stage_seconds(images: Pixels, batch: int) -> list[float]:
    starts = range(0, len(images) - batch + 1, batch)
    seconds = [_classifier.time_stages(images[start : start + batch]) for start in starts]
    return list(np.median(seconds, 0) / batch)


def _hold(images: Pixels) -> None:
    global _held
    _held = images


def _sustain(seconds: float) -> tuple[int, float]:
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        count += len(_classifier.classify(_held, prepared=True).label)
    return count, elapsed


def _peak_memory_mb() -> float | None:
    # Not getrusage, whose figure starts from the parent's.
    found = re.search(r"VmHWM:\s+(\d+) kB", text_of(Path("/proc/self/status")))
    return int(found[1]) * 1024 / 1e6 if found else None
