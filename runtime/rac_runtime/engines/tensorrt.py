"""TensorRT and TensorRT-RTX, which share the calls used here."""

from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any

from rac_runtime.bundle import Bundle, part_file
from rac_runtime.engines.base import Buffer, Launch, Placement
from rac_runtime.errors import RacError, require
from rac_runtime.plan import Part


@cache
def logger(trt: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given, so that one must outlive everything."""
    return trt.Logger(trt.Logger.INTERNAL_ERROR)


class TensorRtEngine:
    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        rebuild = f"run `rac-export {bundle.path} --engine trt -o NEW_BUNDLE` on this device"
        build = bundle.manifest.tensorrt
        if build is None:
            raise RacError(f"bundle {bundle.path} has no TensorRT engines: {rebuild}")
        trt = require(build.library)
        self._runtime = trt.Runtime(logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(bundle.read(part_file(part, "engine")))
        if self._engine is None:
            raise RacError(
                f"{build.library} {trt.__version__} cannot load the engines that {build.version} built, "
                f"perhaps for another GPU: {rebuild}"
            )
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise RacError(f"TensorRT cannot set up part {part.name}: the GPU may be short of memory")
        self._part = part
        self._stream = placement.stream
        self._bound: Mapping[str, Buffer] | None = None

    def bind(self, buffers: Mapping[str, Buffer]) -> Launch:
        def launch() -> None:
            if self._bound is not buffers:  # one context serves every batch size
                self._point_at(buffers)
            if not self._context.execute_async_v3(self._stream):
                raise RacError(f"TensorRT could not queue part {self._part.name}")

        return launch

    def _point_at(self, buffers: Mapping[str, Buffer]) -> None:
        self._bound = None
        for name, buffer in buffers.items():
            shaped = name not in self._part.inputs or self._context.set_input_shape(name, buffer.shape)
            if not (shaped and self._context.set_tensor_address(name, buffer.address)):
                raise RacError(f"TensorRT refuses shape {buffer.shape} for {name} in part {self._part.name}")
        self._bound = buffers
