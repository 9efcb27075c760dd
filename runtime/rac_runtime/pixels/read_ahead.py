"""Decodes images on other threads, a bounded way ahead of the classifier."""

import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Queue
from typing import Any, Generic, NamedTuple, TypeVar

from rac_runtime.errors import RacError

Ready = TypeVar("Ready")
# Handing a file to another thread costs about as much as decoding a thumbnail does.
_BYTES_WORTH_A_THREAD = 16_000
_SECONDS_FOR_A_FRAME = 1.0


class _Raised(NamedTuple):
    error: BaseException


class _Reader(threading.Thread, Generic[Ready]):
    """Queues each image or its future, then None, or whatever the source raised."""

    def __init__(
        self, sources: Iterable[Any], prepare: Callable[[Any], Ready], ahead: int, threads: int
    ) -> None:
        super().__init__(name="rac-reader", daemon=True)  # a camera may never deliver another frame
        self._sources, self._prepare, self._threads = sources, prepare, threads
        self.queue: Queue[Ready | RacError | Future[Ready | RacError] | _Raised | None] = Queue(ahead)
        self.unwanted = False

    def run(self) -> None:
        decoders = ThreadPoolExecutor(self._threads, "rac-decoder")
        try:
            for source in self._sources:
                # Frames are taken here, before the source can refill its buffer.
                shared = self._threads > 1 and _is_large_file(source)
                self.queue.put(decoders.submit(self._decode, source) if shared else self._decode(source))
                if self.unwanted:
                    return
            self.queue.put(None)
        except BaseException as error:
            self.queue.put(_Raised(error))
        finally:
            decoders.shutdown(cancel_futures=self.unwanted)

    def _decode(self, source: object) -> Ready | RacError:
        try:
            return self._prepare(source)
        except RacError as error:
            return error


def _is_large_file(source: object) -> bool:
    with suppress(OSError, ValueError):  # decoding will say what is wrong
        return isinstance(source, str | os.PathLike) and Path(source).stat().st_size > _BYTES_WORTH_A_THREAD
    return False


def decoded_groups(
    sources: Iterable[Any], prepare: Callable[[Any], Ready], most: int, threads: int
) -> Generator[list[Ready | RacError], None, None]:
    """In order, whatever is ready each time: single frames from a camera, and full groups from a folder."""
    reader = _Reader(sources, prepare, most, threads)
    reader.start()
    queue, group = reader.queue, list[Ready | RacError]()
    try:
        while True:
            if group and (len(group) == most or queue.empty()):
                yield group
                group = []
            item = queue.get()
            if group and (
                item is None or isinstance(item, _Raised) or (isinstance(item, Future) and not item.done())
            ):
                yield group
                group = []
            if item is None:
                return
            if isinstance(item, _Raised):
                raise item.error
            group.append(item.result() if isinstance(item, Future) else item)
    finally:
        reader.unwanted = True
        while not queue.empty():  # so that a reader waiting for room can end
            queue.get()
        reader.join(_SECONDS_FOR_A_FRAME)  # the caller may be about to release the source
