"""TensorRT 10.3 to 11, and TensorRT-RTX."""

import platform
import shlex
from collections import deque
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from rac_runtime.engines.base import Buffer, Launch, Placement
from rac_runtime.errors import RacError, require, summary
from rac_runtime.format.bundle import Bundle, part_file
from rac_runtime.format.manifest import Gpu, TensorRtBuild
from rac_runtime.format.plan import Part

SYSTEM = f"{platform.system()} {platform.machine()}"
_errors: deque[str] = deque(maxlen=1)


@cache
def logger(trt: ModuleType) -> Any:
    """TensorRT keeps the first logger that it is given, so that one must outlive everything."""

    def keep(_self: object, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.ERROR):
            _errors.append(message)

    return type("ErrorKeeper", (trt.ILogger,), {"log": keep})()


def failure(what: str, remedy: str = "") -> RacError:
    """TensorRT's calls return only that they failed. The reason has gone to the logger."""
    reason = f" ({summary(RacError(_errors.pop()))})" if _errors else ""
    _errors.clear()
    return RacError(what + reason + (remedy and f": {remedy}"))


def mismatch(build: TensorRtBuild, gpu: Gpu | None) -> str | None:
    """Why these engines cannot run here. TensorRT itself says only that loading failed."""
    if not find_spec(build.library):
        return f"were built with {build.library}, which is not installed"
    if (version := require(build.library).__version__) != build.version:
        return f"were built with {build.library} {build.version}, and this is {version}"
    if build.system not in (None, SYSTEM):
        return f"were built on {build.system}, and this is {SYSTEM}"
    if build.gpu and not (gpu and build.gpu.describes(gpu)):
        return f"were built for {build.gpu}, and this is {gpu}"
    return None


class TensorRtEngine:
    def __init__(self, bundle: Bundle, part: Part, placement: Placement) -> None:
        rebuild = (
            f"run `rac-export {shlex.quote(str(bundle.path))} --engine trt -o NEW_BUNDLE` on this device"
        )
        build = bundle.manifest.tensorrt
        if build is None:
            raise RacError(f"bundle {bundle.path} has no TensorRT engines: {rebuild}")
        if cause := mismatch(build, placement.gpu):
            raise RacError(f"the engines {cause}: {rebuild}")
        trt = require(build.library)
        self._part, self._stream = part, placement.stream
        self._runtime = trt.Runtime(logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(bundle.read(part_file(part, "engine")))
        if self._engine is None:
            raise failure(f"{build.library} cannot load part {part.name} on this GPU", rebuild)
        self.capturable = True
        self.scratch_bytes: int = self._engine.device_memory_size_v2
        self._settings = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._just_in_time = build.library == "tensorrt_rtx"
        if self._just_in_time:
            config = self._engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._settings)
            # By default it starts on slow stand-in kernels, and a graph would keep those for ever.
            config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
            self._compiled = config.create_runtime_cache()
            config.set_runtime_cache(self._compiled)
            self._settings = config

    def bind(self, buffers: Mapping[str, Buffer], scratch: int) -> Launch:
        """Each binding has a context of its own, since changing one spoils the graphs recorded from it."""
        part, engine = self._part, self._engine
        context = engine.create_execution_context(self._settings)
        if context is None:
            raise failure(f"TensorRT cannot set up part {part.name}", "the GPU may be short of memory")
        first, profiles = part.inputs[0], range(engine.num_optimization_profiles)
        largest = [engine.get_tensor_profile_shape(first, profile)[2][0] for profile in profiles]
        profile = next(i for i in profiles if largest[i] >= buffers[first].shape[0])
        accepted = [context.set_optimization_profile_async(profile, self._stream)]
        accepted += [context.set_input_shape(name, buffers[name].shape) for name in part.inputs]
        accepted += [context.set_tensor_address(name, buffer.address) for name, buffer in buffers.items()]
        if not all(accepted):
            raise failure(f"TensorRT refuses a batch of {buffers[first].shape[0]} for part {part.name}")
        context.set_device_memory(scratch, self.scratch_bytes)
        if self._just_in_time:
            self.capturable &= context.is_stream_capturable(self._stream)

        def launch() -> None:
            if not context.execute_async_v3(self._stream):
                raise failure(f"TensorRT could not queue part {part.name}")

        return launch
