"""The interface between the scheduler and an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rac_runtime.bundle import Bundle
from rac_runtime.plan import Part

Launch = Callable[[], object]


class Buffer(NamedTuple):
    """Contiguous memory on the device that the engine runs on."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Placement:
    stream: int | None = None
    """The CUDA stream to queue work on, or None for the CPU."""
    threads: int = 1
    alone: bool = False
    """No other part shares the cores, so idle threads may spin."""


class Engine(Protocol):
    def bind(self, buffers: Mapping[str, Buffer]) -> Launch:
        """A call that runs the part on these inputs and outputs. On a GPU it only queues the work."""


EngineFactory = Callable[[Bundle, Part, Placement], Engine]
