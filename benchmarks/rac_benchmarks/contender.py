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

from rac_runtime import Classifier, RacError, Result
from rac_runtime.images import Pixels

Value = TypeVar("Value")
_STATUS = Path("/proc/self/status")
_classifier: Classifier  # the worker's


class Settings(NamedTuple):
    engine: str
    threads: int
    thresholds: dict[str, float]


class Contender:
    def __init__(self, bundle: Path, **options: Any) -> None:
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self.settings = self._call(_open, bundle, options)
        except BaseException:
            self.close()
            raise

    def time(self, images: Pixels, batch: int) -> tuple[Result, list[float]]:
        """The results, and the seconds that each call of `batch` images took."""
        return self._call(_time, images, batch)

    def stage_seconds(self, images: Pixels, batch: int) -> list[float]:
        """Each stage's median time per image, on full batches that no image leaves."""
        return self._call(_stage_seconds, images, batch)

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
    _classifier = Classifier(bundle, **options)
    return Settings(_classifier.engine, _classifier.threads, _classifier.thresholds)


def _time(images: Pixels, batch: int) -> tuple[Result, list[float]]:
    _classifier.classify(images[:batch])  # the other contender has just had the caches
    results, seconds = [], []
    for start in range(0, len(images), batch):
        began = time.perf_counter()
        result = _classifier.classify(images[start : start + batch])
        seconds.append(time.perf_counter() - began)
        results.append(result)
    return Result.join(results), seconds


def _stage_seconds(images: Pixels, batch: int) -> list[float]:
    starts = range(0, len(images) - batch + 1, batch)
    seconds = [_classifier.time_stages(images[start : start + batch]) for start in starts]
    return list(np.median(seconds, 0) / batch)


def _peak_memory_mb() -> float | None:
    # Not getrusage, whose figure starts from the parent's.
    found = re.search(r"VmHWM:\s+(\d+) kB", _STATUS.read_text()) if _STATUS.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else None
