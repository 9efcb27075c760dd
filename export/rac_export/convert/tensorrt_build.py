"""Builds one TensorRT engine per part from a bundle's ONNX files. Needs no torch."""

from contextlib import closing
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal

from rac_runtime import RacError
from rac_runtime.engines.tensorrt import SYSTEM, failure, logger
from rac_runtime.errors import log, require, summary
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.format.manifest import TensorRtBuild
from rac_runtime.format.plan import Part, Plan

_OLDEST = (10, 3)


def installed_library() -> Literal["tensorrt", "tensorrt_rtx"] | None:
    if find_spec("tensorrt"):
        return "tensorrt"
    return "tensorrt_rtx" if find_spec("tensorrt_rtx") else None


class EngineBuilder:
    """TensorRT where it is installed, and otherwise TensorRT-RTX, which builds with no GPU."""

    def __init__(self, max_batch: int, workspace_mb: int | None) -> None:
        library = installed_library() or "tensorrt"  # whose absence `require` reports
        self._trt: ModuleType = require(library)
        self._workspace_mb, version, gpu = workspace_mb, self._trt.__version__, None
        if library == "tensorrt":
            if too_old(version):
                raise RacError(f"TensorRT {version} is too old: it takes 10.3, which came with JetPack 6.1")
            with closing(CudaDevice()) as device:
                gpu = device.identity()
        self.build = TensorRtBuild(library, version, max_batch, SYSTEM, gpu)
        try:
            self._builder = self._trt.Builder(logger(self._trt))
        except TypeError as error:  # how the bindings report a null builder
            raise RacError("TensorRT cannot start: check that it is built for this driver's CUDA") from error
        self._timings: Any = None

    def reuse_timings(self, earlier: bytes) -> None:
        """Layers timed before, in an earlier build or another part, are not timed again."""
        if self.build.library == "tensorrt_rtx":  # which times nothing
            return
        config = self._builder.create_builder_config()
        self._timings = config.create_timing_cache(earlier)
        if self._timings is None or not config.set_timing_cache(self._timings, False):
            log.info("The timing cache is from another GPU or TensorRT, so it starts afresh")
            self._timings = config.create_timing_cache(b"")

    def timings(self) -> bytes:
        return b"" if self._timings is None else bytes(self._timings.serialize())

    def engine(self, plan: Plan, part: Part, onnx_model: bytes) -> bytes:
        trt, builder = self._trt, self._builder
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger(trt))
        if not parser.parse(onnx_model):
            cause = parser.get_error(0).desc() if parser.num_errors else "no reason given"
            raise RacError(f"TensorRT cannot read part {part.name}: {summary(RacError(cause))}")
        config = self._config()
        # Kernels are chosen for one image, and again for a full batch.
        for batch in dict.fromkeys((1, self.build.max_batch)):
            profile = builder.create_optimization_profile()
            for name in plan.tensors.keys() & set(part.inputs):
                profile.set_shape(name, *(plan.layout(name, size)[0] for size in (1, batch, batch)))
            config.add_optimization_profile(profile)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise failure(
                f"TensorRT cannot build part {part.name}",
                "if memory is short, lower --max-batch or --workspace",
            )
        return bytes(engine)

    def _config(self) -> Any:
        trt, config = self._trt, self._builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and not the FP32 that was asked for
        config.max_aux_streams = 0  # the scheduler owns the streams
        if self._workspace_mb:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self._workspace_mb << 20)
        if self.build.library == "tensorrt_rtx":
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be recorded in a graph
        if self._timings is not None:
            config.set_timing_cache(self._timings, False)
        return config


def too_old(version: str) -> bool:
    return tuple(map(int, version.split(".")[:2])) < _OLDEST
