"""Runs parts with PyTorch. It lives here because the runtime never imports torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor

from rac_calibration.run import read_graph
from rac_runtime import RacError
from rac_runtime.bundle import Bundle, part_file
from rac_runtime.engines.base import Buffer, Launch, Placement, array_at
from rac_runtime.plan import Part


class TorchEngine:
    capturable = True
    scratch_bytes = 0

    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        if part_file(part, "json") not in bundle.checksums:
            raise RacError(
                f"bundle {bundle.path} has no parts for PyTorch: export its run with --engine torch"
            )
        self._part, self._graph, self._threads = part, read_graph(bundle, part), placement.threads
        self._stream = None
        if placement.stream is None:
            self._graph.to(memory_format=torch.channels_last)
            return
        if not torch.cuda.is_available():
            raise RacError("no CUDA GPU is available to PyTorch")
        self._graph.to("cuda:0")
        self._stream = torch.cuda.ExternalStream(placement.stream, device=0)
        # A graph goes on using what was allocated while it was recorded, so nothing else may be given that.
        self._memory = torch.cuda.MemPool()
        torch.cuda.synchronize(0)  # the weights went up on another stream

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        on_cpu = self._stream is None
        views = {n: torch.from_numpy(array_at(*b)) if on_cpu else _view(b) for n, b in buffers.items()}
        inputs, outputs = (
            [views[name] for name in names] for names in (self._part.inputs, self._part.outputs)
        )

        def launch() -> None:
            with torch.inference_mode(), self._on_cpu() if on_cpu else self._on_gpu():
                for output, value in zip(outputs, self._graph(*inputs), strict=True):
                    output.copy_(value)

        return launch

    @contextmanager
    def _on_cpu(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.use_mem_pool(self._memory, 0),
            _true_float32(),
        ):
            yield


def _view(buffer: Buffer) -> Tensor:
    interface = {
        "shape": buffer.shape,
        "typestr": buffer.dtype.str,
        "data": (buffer.address, False),
        "version": 2,
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda:0")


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
