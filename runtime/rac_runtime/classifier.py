"""The public way to run a bundle.

An image goes one way: it is taken in (`pixels.intake`), prepared (`pixels.preparation`), and then scheduled
and run (`execute`) for its answer.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from contextlib import closing
from itertools import chain, count, groupby
from time import perf_counter
from typing import Any, Literal

import numpy as np

from rac_runtime.cores import available_cores
from rac_runtime.errors import BadArgument, RacError
from rac_runtime.execute.counters import Counters, Tally
from rac_runtime.execute.session import Options, Session
from rac_runtime.format.manifest import Precision
from rac_runtime.format.plan import OperatingPoint
from rac_runtime.format.verdicts import Decision, Result
from rac_runtime.pixels.images import Pixels, Preprocessing
from rac_runtime.pixels.intake import is_a_stream, take_in, take_in_one
from rac_runtime.pixels.preparation import Batch, prepare, prepare_one
from rac_runtime.pixels.read_ahead import decoded_groups

OnError = Callable[[int, RacError], object]
_LIVE_FRAMES_AHEAD = 2


class Classifier:
    """Classifies images with a bundle. Any thread may call it; they take turns on the engines.

    `device` is "cpu", "cuda" or "jetson". `engine` is one of `rac_runtime.engines.ENGINES`; by default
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
        self.device, self.threads = device, available_cores() if threads is None else threads
        self._options, self._point = Options(device, self.threads, engine, max_batch, whole, schedule), point
        self._session = Session(bundle, self._options, point, thresholds or {})
        self._retired = weakref.WeakSet[Session]()
        self._lock, self._tally = threading.Lock(), Tally(len(self._session.plan.stages))
        self._call_times_lock = threading.Lock()  # so that a finished call waits for no other's batch
        _all.add(self)

    @property
    def classes(self) -> tuple[str, ...]:
        return self._session.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self._session.preprocessing

    @property
    def engine(self) -> str:
        return self._session.engine

    @property
    def precision(self) -> Precision:
        return self._session.precision

    @property
    def max_batch(self) -> int:
        return self._session.max_batch

    @property
    def schedule(self) -> str:
        return self._session.schedulers[0].executor.schedule

    @property
    def thresholds(self) -> dict[str, float]:
        return dict(self._session.thresholds)

    @property
    def points(self) -> dict[str, OperatingPoint]:
        """The calibrated settings by name, from the fastest to the most careful.

        None is certified on an engine that the bundle's certificate does not name.
        """
        return dict(self._session.points)

    def classify(
        self,
        images: Any,
        *,
        format: str | None = None,
        prepared: bool | None = None,
        stream: object = None,
        out: Result | None = None,
    ) -> Result:
        """Takes uint8 arrays (NHWC or HWC), frames, paths or PIL images: one, or an iterable of them.

        Arrays are RGB, or else in `format`. One on the GPU is read after the work queued on `stream`. The
        result is written to the start of the arrays in `out`, if that is given.

        `prepared` says whether the images are the model's input already, or photos that need its crop. It
        must be given for arrays of the model's size where the crop is under 1.
        """
        began, session = perf_counter(), self._session
        taken = take_in(images, format, stream)
        batches = prepare(taken, prepared, session.preprocessing, session.group)
        result = self._answer(session, batches, began)
        return result if out is None else result.copied_to(out)

    def stream(
        self,
        images: Iterable[Any],
        on_error: OnError | None = None,
        *,
        format: str | None = None,
        prepared: bool | None = None,
        ahead: int | None = None,
    ) -> Generator[Decision, None, None]:
        """Decides each image, in order, while another thread reads ahead. It never waits to fill a batch.

        An image that cannot be read raises in its turn, or is passed over if `on_error` takes it.
        Up to `ahead` images wait to be decided: by default 2 from a source with no length, which may be live.
        """
        if not is_a_stream(images, format):
            raise BadArgument("a stream is an iterable of images: give a single image to classify")
        if ahead is None:
            ahead = self._session.group if isinstance(images, Sized) else _LIVE_FRAMES_AHEAD
        if ahead < 1:
            raise BadArgument(f"ahead must be at least 1, not {ahead}")
        return self._decisions(images, on_error, format, prepared, min(ahead, self._session.group))

    def _decisions(
        self,
        images: Iterable[Any],
        on_error: OnError | None,
        format: str | None,
        prepared: bool | None,
        ahead: int,
    ) -> Generator[Decision, None, None]:
        def read(image: object) -> tuple[Session, Pixels]:
            session, item = self._session, take_in_one(image, format)
            return session, prepare_one(item, prepared, session.preprocessing)

        positions = count()
        threads = self.threads if ahead > _LIVE_FRAMES_AHEAD else 1  # a live source may rewrite its file
        with closing(decoded_groups(images, read, ahead, threads)) as groups:
            for group in groups:
                # Each image runs on the bundle that it was resized for.
                readable = groupby((item for item in group if isinstance(item, tuple)), lambda item: item[0])
                results = [
                    self._answer(session, [np.stack([pixels for _, pixels in own])], perf_counter())
                    for session, own in readable
                ]
                rows = chain.from_iterable(
                    zip(*(c.tolist() for c in result), strict=True) for result in results
                )
                for item, position in zip(group, positions, strict=False):
                    if not isinstance(item, RacError):
                        yield Decision(position, *next(rows))
                    elif on_error:
                        on_error(position, item)
                    else:
                        raise item

    def set_point(self, name: str) -> None:
        """Takes effect from the next image, with all its thresholds at once."""
        with self._lock:
            _open(self._session).set(self._session.thresholds_at(name))
            self._point = name

    def set_threshold(self, name: str, value: float) -> None:
        """Takes effect from the next image."""
        with self._lock:
            _open(self._session).set({name: value})

    def swap(self, bundle: str | os.PathLike[str], point: str | None = None) -> None:
        """Goes over to another bundle, at `point` or else the one last named. Other threads carry on.

        If it fails, the old bundle stays. Labels must keep their meaning, so classes may only be added.
        """
        classes, first = _open(self._session).classes, point or self._point
        new = Session(bundle, self._options, first, {})
        try:
            if new.classes[: len(classes)] != classes:
                raise RacError(f"bundle {bundle} gives the labels other classes: open it as a new classifier")
            new.warm_up()
            with self._lock:
                if (point := point or self._point) and point != first:  # it was set during the load
                    new.set(new.thresholds_at(point))
                old, self._session, self._point = _open(self._session), new, point
                self._retired.add(old)
                self._tally.widen(len(new.plan.stages))
        except BaseException:
            new.close()
            raise

    def counters(self, reset: bool = False) -> Counters:
        """Since the classifier was opened, or the counters were last reset."""
        with self._lock, self._call_times_lock:
            counters = self._tally.read(self._session.expected)
            if reset:
                self._tally = Tally(max(len(s.plan.stages) for s in (self._session, *self._retired)))
        return counters

    def time_stages(self, images: Pixels) -> list[float]:
        """The seconds that each stage takes on one batch of preprocessed images, with none leaving."""
        with self._lock:
            return _open(self._session).schedulers[0].time_stages(images)

    def close(self) -> None:
        """Waits for the batch that is running, and releases all engines and buffers."""
        with self._lock:
            for session in (self._session, *self._retired):
                session.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, session: Session, batches: Iterable[Batch], began: float) -> Result:
        """Takes a turn on the engines for each batch. It counts as one call, from `began`."""
        results = []
        for batch in batches:
            with self._lock:
                scheduler = _open(session).scheduler
                # Crops on the GPU are resized within the turn, since all calls share that stream and buffer.
                inputs = (batch,) if isinstance(batch, np.ndarray) else session.gpu_preparer.prepare(batch)
                for images in inputs:
                    results.append(result := scheduler.run(images))
                    self._tally.add_images(result, session.expected)
        if not results:
            _open(session)
            result = Result.empty(0)
        elif len(results) > 1:
            result = Result.join(results)
        with self._call_times_lock:
            self._tally.add_call(perf_counter() - began)
        return result


_all = weakref.WeakSet[Classifier]()


@atexit.register
def _close_all() -> None:
    """Python stops a daemon thread wherever it is, and inside an engine that aborts the process."""
    for classifier in list(_all):
        classifier.close()


if hasattr(os, "register_at_fork"):  # a child must not wait for a lock that its parent's thread held
    os.register_at_fork(after_in_child=_all.clear)


def _open(session: Session) -> Session:
    if session.closed:
        raise RacError("this classifier is closed")
    return session
