"""Binds each part once per batch size, so that a call only launches."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rac_runtime.engines.base import Buffer, Engine, Launch
from rac_runtime.plan import Part, Plan


class Memory(Protocol):
    """A device's memory. Each access takes its turn with the work queued for `part`."""

    def allocate(self, size: int, /) -> int: ...

    def copy(self, target: int, source: int, size: int, part: Part) -> None: ...

    def floats(self, address: int, count: int, part: Part) -> NDArray[np.float32]: ...


class Launches(dict[tuple[int, int], list[Launch]]):
    """Maps (stage, batch size) to one launch for each of the stage's parts."""

    def __init__(
        self,
        plan: Plan,
        engines: Mapping[str, Engine],
        addresses: Mapping[str, int],
        memory: Memory,
        max_batch: int,
    ) -> None:
        self._plan, self._engines, self._addresses = plan, engines, addresses
        self._selective = {
            part.name: _SelectivePart(plan, part, engines[part.name], addresses, memory, max_batch)
            for part in plan.parts
            if part.enabled_by
        }

    def __missing__(self, key: tuple[int, int]) -> list[Launch]:
        stage, batch = key
        self[key] = [
            partial(self._selective[part.name].launch, batch)
            if part.enabled_by
            else _bind(self._plan, part, self._engines[part.name], self._addresses, batch)
            for part in self._plan.stages[stage].parts
        ]
        return self[key]


class _SelectivePart:
    """Packs the enabled images into buffers of its own, runs on those, and puts the outputs back."""

    def __init__(
        self,
        plan: Plan,
        part: Part,
        engine: Engine,
        shared: Mapping[str, int],
        memory: Memory,
        max_batch: int,
    ) -> None:
        self._plan, self._part, self._engine, self._shared, self._memory = plan, part, engine, shared, memory
        self._row_bytes = {n: plan.size(n, 1) for n in part.inputs + part.outputs if n in plan.tensors}
        self._packed = {
            **shared,
            **{n: memory.allocate(row * max_batch) for n, row in self._row_bytes.items()},
        }
        self._switch = shared[str(part.enabled_by)]
        self._bound: dict[int, Launch] = {}

    def launch(self, batch: int) -> None:
        rows = np.flatnonzero(self._memory.floats(self._switch, batch, self._part) > 0).tolist()
        if not rows:
            return
        if len(rows) not in self._bound:
            self._bound[len(rows)] = _bind(self._plan, self._part, self._engine, self._packed, len(rows))
        for packed, shared, size in self._places(self._part.inputs, rows):
            self._memory.copy(packed, shared, size, self._part)
        self._bound[len(rows)]()
        for packed, shared, size in self._places(self._part.outputs, rows):
            self._memory.copy(shared, packed, size, self._part)

    def _places(self, names: tuple[str, ...], rows: list[int]) -> list[tuple[int, int, int]]:
        return [
            (self._packed[name] + place * size, self._shared[name] + row * size, size)
            for name, size in self._row_bytes.items()
            if name in names
            for place, row in enumerate(rows)
        ]


def _bind(plan: Plan, part: Part, engine: Engine, addresses: Mapping[str, int], batch: int) -> Launch:
    names = part.inputs + part.outputs
    return engine.bind({name: Buffer(addresses[name], *plan.layout(name, batch)) for name in names})
