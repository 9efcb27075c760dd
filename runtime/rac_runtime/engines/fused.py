"""A gate as one CUDA kernel, whichever engine runs the nets."""

from collections.abc import Mapping
from functools import partial

from rac_runtime.engines.base import Buffer, Engine, EngineFactory, Kernel, Launch, Placement
from rac_runtime.format.bundle import KERNEL_SOURCE, Bundle, part_file
from rac_runtime.format.plan import Part

KERNEL = "fused"


class FusedGate:
    capturable = True
    scratch_bytes = 0

    def __init__(self, part: Part, kernel: Kernel) -> None:
        self._names, self._kernel = part.inputs + part.outputs, kernel

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        addresses = [buffers[name].address for name in self._names]
        return partial(self._kernel, buffers[self._names[-1]].shape, addresses)


def with_fused_gates(engine: EngineFactory) -> EngineFactory:
    def load(bundle: Bundle, part: Part, placement: Placement) -> Engine:
        source = part_file(part, KERNEL_SOURCE)
        if placement.compile and source in bundle.checksums:
            return FusedGate(part, placement.compile(bundle.read(source).decode()))
        return engine(bundle, part, placement)

    return load
