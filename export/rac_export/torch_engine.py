"""Runs parts with PyTorch. It lives here because the runtime never imports torch."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from msgspec.structs import replace
from torch import Tensor

from rac_calibration.graph.operations import Graph, Ref
from rac_calibration.run import read_graph
from rac_export.convert.fusing.lowering import Piece, lowered
from rac_export.convert.fusing.source import kernel_source
from rac_export.convert.simplify import simplified
from rac_runtime import RacError
from rac_runtime.engines.base import Buffer, Compile, Launch, Placement, array_at
from rac_runtime.format.bundle import Bundle, part_file
from rac_runtime.format.plan import Part
from rac_training.loop import check_device

Step = Callable[[dict[str, Tensor], int], None]
"""Reads values by name and adds its own, for a batch of that size. A part's outputs are filled in place."""
# PyTorch aborts if a pool is destroyed while any other is in use, and the garbage collector may strike then.
# So a pool outlives its engine until the next one loads, under the lock that each launch holds.
_launching = threading.Lock()
_retired_pools: list[object] = []


class OnCpu:
    device = "cpu"

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def view(self, buffer: Buffer) -> Tensor:
        return torch.from_numpy(array_at(*buffer))

    def run(self, work: Launch) -> None:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            work()
        finally:
            torch.set_num_threads(before)


class OnGpu:
    device = "cuda:0"

    def __init__(self, stream: int) -> None:
        check_device("cuda")
        torch.cuda.init()
        self._stream = torch.cuda.ExternalStream(stream, device=0)
        # A graph goes on using what was allocated while it was recorded, so nothing else may be given that.
        with _launching:
            _retired_pools.clear()
            self._memory = torch.cuda.MemPool()
        weakref.finalize(self, _retired_pools.append, self._memory)

    def view(self, buffer: Buffer) -> Tensor:
        interface = {
            "shape": buffer.shape,
            "typestr": buffer.dtype.str,
            "data": (buffer.address, False),
            "version": 2,
        }
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def run(self, work: Launch) -> None:
        # The pool comes first: from 2.14 it refuses a current stream whose capture PyTorch did not start.
        with (
            _launching,
            torch.cuda.use_mem_pool(self._memory, 0),
            torch.cuda.stream(self._stream),
            _true_float32(),
        ):
            work()


class TorchEngine:
    capturable = True
    scratch_bytes = 0

    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        if part_file(part, "json") not in bundle.checksums:
            raise RacError(
                f"bundle {bundle.path} has no parts for PyTorch: export its run with --engine torch"
            )
        graph = read_graph(bundle, part)
        self._place: OnCpu | OnGpu
        if placement.stream is None:
            self._place = OnCpu(placement.threads)
            pieces = [Piece(simplified(graph).to(memory_format=torch.channels_last), fused=False)]
        else:
            self._place, pieces = OnGpu(placement.stream), lowered(graph)
        self._steps = [
            _as_kernel(piece.graph, placement.compile, self._place.device)
            if piece.fused and placement.compile
            else _as_operations(piece.graph.to(self._place.device), part)
            for piece in pieces
        ]
        self._output = part.outputs[0]

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        views = {name: self._place.view(buffer) for name, buffer in buffers.items()}
        batch = len(views[self._output])

        @torch.inference_mode()
        def work() -> None:
            values = dict(views)
            for step in self._steps:
                step(values, batch)

        return lambda: self._place.run(work)


def _as_kernel(graph: Graph, compile: Compile, device: str) -> Step:
    kernel, (output,) = compile(kernel_source(graph)), graph.structure.outputs
    names, shape = graph.structure.inputs, graph.structure.specs[output].shape

    def step(values: dict[str, Tensor], batch: int) -> None:
        inputs = [values[name].contiguous() for name in names]
        if output not in values:
            values[output] = torch.empty(batch, *shape, dtype=torch.float32, device=device)
        kernel((batch, *shape), [tensor.data_ptr() for tensor in (*inputs, values[output])])

    return step


def _as_operations(graph: Graph, part: Part) -> Step:
    structure, (*nodes, last) = graph.structure, graph.nodes
    if last.op == "linear.default" and last.name in part.outputs:  # written in place, which saves a copy
        nodes.append(replace(last, op="linear.out", kwargs=last.kwargs | {"out": Ref(last.name)}))
        graph = Graph(replace(structure, inputs=[*structure.inputs, last.name], nodes=nodes), graph.constants)

    def step(values: dict[str, Tensor], _batch: int) -> None:
        results = graph(*(values[name] for name in graph.structure.inputs))
        for name, result in zip(structure.outputs, results, strict=True):
            if values.setdefault(name, result) is not result:
                values[name].copy_(result)

    return step


@contextmanager
def _true_float32() -> Iterator[None]:
    """cuDNN uses TF32 by default. The setting is global, so the host program gets its own back."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
