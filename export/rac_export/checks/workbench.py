"""Runs a plan's parts one at a time with no early exit, so that checks can see between them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime import Result
from rac_runtime.cores import available_cores
from rac_runtime.engines import engine_named
from rac_runtime.engines.base import Engine, Launch, Placement, buffers_of
from rac_runtime.execute.gpu.compiler import placement_on
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import IMAGES, Part, Plan
from rac_runtime.pixels.images import Pixels

Values = dict[str, NDArray[Any]]
_BATCH = 16


class Workbench:
    def __init__(self, bundle: Bundle, plan: Plan, engine: str, device: CudaDevice | None) -> None:
        self._plan, self._device = plan, device
        build = bundle.manifest.tensorrt
        self._batch = min(_BATCH, build.max_batch) if build else _BATCH
        self._stream = device.stream() if device else 0
        allocate = device.pinned if device else np.zeros
        self._host = {n: allocate(*plan.layout(n, self._batch)) for n in (*plan.tensors, *plan.thresholds)}
        self._addresses = {
            name: device.allocate(array.nbytes, self._stream) if device else array.ctypes.data
            for name, array in self._host.items()
        }
        placement = (
            placement_on(device, self._stream, self._batch)
            if device
            else Placement(threads=available_cores(), max_batch=self._batch)
        )
        self._engines: dict[str, Engine] = {
            p.name: engine_named(engine)(bundle, p, placement) for p in plan.parts
        }
        most = max(engine.scratch_bytes for engine in self._engines.values())
        scratch = device.allocate(most + 1, self._stream) if device else 0
        self._launches: dict[str, Launch] = {
            part.name: self._engines[part.name].bind(
                buffers_of(plan, part, self._addresses, self._batch), scratch
            )
            for part in plan.parts
        }
        # Whatever a threshold reaches must run again when it changes; the rest runs once.
        self._deciding, changed = [], set(plan.thresholds)
        for part in plan.parts:
            if changed.intersection(part.inputs):
                self._deciding.append(part)
                changed.update(part.outputs)
        self._verdicts = [stage.verdict for stage in plan.stages]
        self._evidence = {
            *(name for part in self._deciding for name in part.inputs),
            *self._verdicts,
        } - changed

    def values(self, images: Pixels, thresholds: Mapping[str, float], names: Iterable[str]) -> Values:
        return self._run(self._plan.parts, {IMAGES: images}, thresholds, names)

    def evidence(self, images: Pixels) -> Values:
        """All that `decide` needs to know about these images."""
        return self.values(images, self._plan.defaults, self._evidence)

    def decide(self, evidence: Values, thresholds: Mapping[str, float]) -> Result:
        values = evidence | self._run(self._deciding, evidence, thresholds, self._verdicts - evidence.keys())
        return Result.of_first_verdicts(np.stack([values[name] for name in self._verdicts]))

    def close(self) -> None:
        if self._device:
            self._device.drain()
        self._launches.clear()
        self._engines.clear()

    def _run(
        self, parts: Sequence[Part], given: Values, thresholds: Mapping[str, float], names: Iterable[str]
    ) -> Values:
        count = len(next(iter(given.values())))
        wanted = {name: np.empty(*self._plan.layout(name, count)) for name in names}
        for name, value in thresholds.items():
            self._put(name, np.array([value], np.float32))
        for start in range(0, count, self._batch):
            rows = slice(start, start + self._batch)
            for name, array in given.items():
                self._put(name, array[rows])
            for part in parts:
                self._launches[part.name]()
            for name, array in wanted.items():
                array[rows] = self._get(name)[: len(array[rows])]
        return wanted

    def _put(self, name: str, values: NDArray[Any]) -> None:
        host = self._host[name]
        host[: len(values)], host[len(values) :] = values, 0
        self._copy(self._addresses[name], host.ctypes.data, host.nbytes)

    def _get(self, name: str) -> NDArray[Any]:
        host = self._host[name]
        self._copy(host.ctypes.data, self._addresses[name], host.nbytes)
        return host

    def _copy(self, target: int, source: int, size: int) -> None:
        if self._device:
            self._device.copy(target, source, size, self._stream)
            self._device.synchronize(self._stream)


@contextmanager
def workbench(bundle: Bundle, plan: Plan, engine: str, on_gpu: bool) -> Iterator[Workbench]:
    with ExitStack() as stack:
        device = stack.enter_context(stack.enter_context(closing(CudaDevice()))) if on_gpu else None
        yield stack.enter_context(closing(Workbench(bundle, plan, engine, device)))
