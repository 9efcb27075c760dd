"""A plan on the CPU: parts run one after another on preallocated buffers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime.engines.base import Engine, EngineFactory, Launch, Placement, buffers_of
from rac_runtime.execute.gpu.arrays import DeviceImages
from rac_runtime.format.bundle import ON_CPU, Bundle, part_file
from rac_runtime.format.plan import IMAGES, Part, Plan
from rac_runtime.format.verdicts import ACTION
from rac_runtime.pixels.images import Pixels

Arrays = Mapping[str, NDArray[Any]]
# Below this, waking a thread pool costs more than it saves.
_MACS_WORTH_A_POOL = 2_000_000


class _Bindings(dict[int, Launch]):
    """A part's launch for each batch size, bound when first needed."""

    def __init__(self, plan: Plan, part: Part, engine: Engine, arrays: Arrays) -> None:
        self._plan, self._part, self._engine = plan, part, engine
        self._addresses = {name: array.ctypes.data for name, array in arrays.items()}

    def __missing__(self, batch: int) -> Launch:
        self[batch] = self._engine.bind(buffers_of(self._plan, self._part, self._addresses, batch), 0)
        return self[batch]


class _SelectiveBindings:
    """Packs the enabled images into buffers of the part's own, runs on those, and puts the outputs back."""

    def __init__(self, plan: Plan, part: Part, engine: Engine, shared: Arrays) -> None:
        self._part, self._shared = part, shared
        self._packed = {n: np.zeros_like(shared[n]) for n in part.inputs + part.outputs if n in plan.tensors}
        self._bindings = _Bindings(plan, part, engine, {**shared, **self._packed})

    def __getitem__(self, batch: int) -> Launch:
        return partial(self._launch, batch)

    def _launch(self, batch: int) -> None:
        rows = np.flatnonzero(self._shared[str(self._part.enabled_by)][:batch] > 0)
        if len(rows):
            for name in self._packed.keys() & self._part.inputs:
                self._packed[name][: len(rows)] = self._shared[name][rows]
            self._bindings[len(rows)]()
            for name in self._part.outputs:
                self._shared[name][rows] = self._packed[name][: len(rows)]


class CpuExecutor:
    schedule = "in turn"
    depth = 1

    def __init__(
        self, bundle: Bundle, plan: Plan, engine: EngineFactory, max_batch: int, threads: int, join: bool
    ) -> None:
        self._arrays = {n: np.zeros(*plan.layout(n, max_batch)) for n in (*plan.tensors, *plan.thresholds)}
        pools = sum(part.macs >= _MACS_WORTH_A_POOL for part in plan.parts)

        def bindings(part: Part) -> _Bindings | _SelectiveBindings:
            pool = threads if part.macs >= _MACS_WORTH_A_POOL else 1
            placement = Placement(threads=pool, max_batch=max_batch, alone=pool > 1 and pools == 1)
            loaded = engine(bundle, part, placement)
            return (_SelectiveBindings if part.enabled_by else _Bindings)(plan, part, loaded, self._arrays)

        def parts(stage: int) -> Sequence[Part]:
            joined = plan.as_one_part(stage)
            return (
                [joined]
                if join and part_file(joined, ON_CPU) in bundle.checksums
                else plan.stages[stage].parts
            )

        self._stages = [list(map(bindings, parts(stage))) for stage in range(len(plan.stages))]
        self._verdicts = [self._arrays[stage.verdict] for stage in plan.stages]
        # Making a view takes a noticeable share of a call on one image.
        self._one_image, self._one_verdicts = self._arrays[IMAGES][:1], [rows[0] for rows in self._verdicts]
        self._queues = {
            stage: {name: self._arrays[name][:0] for name in plan.carried(stage - 1)}
            for stage in range(1, len(plan.stages))
        }
        self._latest = 0

    def set_threshold(self, name: str, value: float) -> None:
        self._arrays[name][0] = value

    def run_one(self, image: Pixels | DeviceImages) -> tuple[list[float], int]:
        self._one_image[...] = image
        for stage, parts in enumerate(self._stages):
            for part in parts:
                part[1]()
            verdict = self._one_verdicts[stage].tolist()
            if verdict[ACTION]:
                break
        return verdict, stage

    def start(self, stage: int, count: int, images: Pixels | DeviceImages | None) -> None:
        if images is not None:
            self._arrays[IMAGES][:count] = images
        for name, rows in self._queues.get(stage, {}).items():
            self._arrays[name][:count], self._queues[stage][name] = rows[:count], rows[count:]
        self._run(stage, count)
        going_on = self._verdicts[stage][:count, ACTION] == 0
        for name, rows in self._queues.get(stage + 1, {}).items():
            self._queues[stage + 1][name] = np.concatenate([rows, self._arrays[name][:count][going_on]])
        self._latest = stage

    def finish(self) -> NDArray[np.float32]:
        return self._verdicts[self._latest]

    def rehearse(self, stage: int, images: Pixels) -> None:
        if not stage:
            self._arrays[IMAGES][: len(images)] = images
        self._run(stage, len(images))

    def reset(self) -> None:
        for queue in self._queues.values():
            queue.update({name: rows[:0] for name, rows in queue.items()})

    def close(self) -> None:
        del self._stages, self._verdicts, self._queues, self._arrays, self._one_image, self._one_verdicts

    def _run(self, stage: int, count: int) -> None:
        for part in self._stages[stage]:
            part[count]()
