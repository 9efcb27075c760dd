"""The interface between the scheduler and an engine."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rac_runtime.format.bundle import Bundle
from rac_runtime.format.manifest import Gpu
from rac_runtime.format.plan import Part, Plan

Launch = Callable[[], object]
Kernel = Callable[[tuple[int, ...], Sequence[int]], object]
"""Queues a generated kernel, given its output's shape and the addresses of its inputs and output."""
Compile = Callable[[str], Kernel]


class Buffer(NamedTuple):
    """Contiguous memory on the device that the engine runs on."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Placement:
    stream: int | None = None
    """The CUDA stream to queue work on, or None for the CPU."""
    gpu: Gpu | None = None
    threads: int = 1
    max_batch: int = 1
    """How many images each buffer has room for."""
    alone: bool = False
    """No other part has a pool of threads, so idle threads may spin."""
    compile: Compile | None = None
    """From CUDA source to a kernel on `stream`, where there is a compiler."""


class Engine(Protocol):
    capturable: bool
    """Whether its launches can be recorded in a CUDA graph, once each has run."""
    scratch_bytes: int
    """GPU memory that it needs only while it runs."""

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        """A call that runs the part on these inputs and outputs. On a GPU it only queues the work."""


EngineFactory = Callable[[Bundle, Part, Placement], Engine]


def buffers_of(plan: Plan, part: Part, addresses: Mapping[str, int], batch: int) -> dict[str, Buffer]:
    return {name: Buffer(addresses[name], *plan.layout(name, batch)) for name in part.inputs + part.outputs}


def check_ends(bundle: Bundle, part: Part, ends: Mapping[str, tuple[Sequence[object], int]]) -> None:
    """`ends` has the shape and item size of a model's inputs and outputs. A wrong buffer could be overrun."""
    plan = next(plan for plan in bundle.manifest.plans if {*part.outputs} <= plan.tensors.keys())
    layouts = {name: plan.layout(name, 1) for name in part.inputs + part.outputs}
    planned = {name: (list(shape[1:]), dtype.itemsize) for name, (shape, dtype) in layouts.items()}
    if planned != {name: (list(shape[1:]), size) for name, (shape, size) in ends.items()}:
        raise bundle.damaged(f"part {part.name} does not have the inputs and outputs that the manifest lists")


def array_at(address: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """A view of host memory that someone else owns."""
    memory = (ctypes.c_byte * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)
