"""OpenVINO, on the CPU."""

import math
import sys
from collections.abc import Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

from rac_runtime.engines.base import Buffer, Launch, Placement, array_at, check_ends
from rac_runtime.errors import RacError, require, summary
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Part

_TELEMETRY = "openvino_telemetry"
_FASTER_ONE_BY_ONE = 8  # than on a model of open shape


def import_openvino() -> ModuleType:
    """Importing it reports to Intel, unless it cannot find the package that does so."""
    hidden = _TELEMETRY not in sys.modules
    if hidden:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino")
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]


@cache
def _core() -> Any:
    return import_openvino().Core()


def _row_of(buffers: Mapping[str, Buffer], row: int) -> dict[str, Buffer]:
    """Of a batch of two or more, so that a first size of 1 marks a threshold."""
    rows = {}
    for name, (address, (count, *shape), dtype) in buffers.items():
        rows[name] = Buffer(address + row % count * math.prod(shape) * dtype.itemsize, (1, *shape), dtype)
    return rows


class OpenVinoEngine:
    capturable = False
    scratch_bytes = 0

    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        self._ov, self._part, self._max_batch = import_openvino(), part, placement.max_batch
        try:
            self._model = _core().read_model(bundle.read_for_cpu(part), b"")
        except RuntimeError as error:
            raise self._refusal(error) from error
        ends = [
            (min(port.names.intersection(part.inputs + part.outputs), default=""), port)
            for port in self._model.inputs + self._model.outputs
        ]
        check_ends(
            bundle, part, {n: ([d.min_length for d in p.partial_shape], p.element_type.size) for n, p in ends}
        )
        self._settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # it would otherwise drop to 16 bits where the CPU has them
            "INFERENCE_NUM_THREADS": placement.threads,
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,
        }
        self._compiled: dict[int | None, Any] = {}

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        """One image and a full batch each get a model of fixed shape, which is faster. The rest share one."""
        part = self._part
        batch = buffers[part.outputs[0]].shape[0]
        if 1 < batch <= _FASTER_ONE_BY_ONE and batch != self._max_batch:
            launches = [self.bind(_row_of(buffers, row), scratch) for row in range(batch)]
            return lambda: [launch() for launch in launches]
        fixed = batch if batch in (1, self._max_batch) else None
        if fixed not in self._compiled:
            model = self._model.clone()
            if fixed:
                model.reshape({name: list(buffers[name].shape) for name in part.inputs})
            try:
                self._compiled[fixed] = _core().compile_model(model, "CPU", self._settings)
            except RuntimeError as error:
                raise self._refusal(error) from error
        compiled = self._compiled[fixed]
        request = compiled.create_infer_request()
        for name, buffer in buffers.items():
            port = compiled.input(name) if name in part.inputs else compiled.output(name)
            array = array_at(buffer.address, buffer.shape, port.element_type.to_dtype())
            request.set_tensor(port, self._ov.Tensor(array, shared_memory=True))
        # Past the Python wrapper, which would take longer than a small part does.
        return partial(self._ov._pyopenvino.InferRequest.infer, request, {}, True, False)

    def _refusal(self, error: RuntimeError) -> RacError:
        # Its first lines name only its own source files.
        causes = (line for line in str(error).splitlines() if line.strip() and ".cpp:" not in line)
        return RacError(f"OpenVINO cannot load part {self._part.name}: {next(causes, summary(error))}")
