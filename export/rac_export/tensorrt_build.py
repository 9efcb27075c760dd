"""Builds one TensorRT engine per part from a bundle's ONNX files. Needs no torch."""

from importlib.util import find_spec
from types import ModuleType
from typing import Literal

from rac_runtime import RacError
from rac_runtime.bundle import TensorRtBuild
from rac_runtime.engines.tensorrt import logger
from rac_runtime.errors import require, summary
from rac_runtime.plan import Part, Plan


class EngineBuilder:
    """TensorRT where it is installed, and otherwise TensorRT-RTX, which builds with no GPU."""

    def __init__(self, max_batch: int) -> None:
        library: Literal["tensorrt", "tensorrt_rtx"] = "tensorrt"
        if not find_spec("tensorrt") and find_spec("tensorrt_rtx"):
            library = "tensorrt_rtx"
        self._trt: ModuleType = require(library)
        self.build = TensorRtBuild(library, self._trt.__version__, max_batch)
        try:
            self._builder = self._trt.Builder(logger(self._trt))
        except TypeError as error:  # how the bindings report a null builder
            raise RacError(
                "TensorRT cannot start: it needs a CUDA GPU and driver to build engines"
            ) from error

    def engine(self, plan: Plan, part: Part, onnx_model: bytes) -> bytes:
        trt, builder = self._trt, self._builder
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger(trt))
        if not parser.parse(onnx_model):
            cause = parser.get_error(0).desc() if parser.num_errors else "no reason given"
            raise RacError(f"TensorRT cannot read part {part.name}: {summary(RacError(cause))}")
        profile = builder.create_optimization_profile()
        for name in part.inputs:
            if name in plan.tensors:
                # Tuned for one image, the usual call on a device and what is left after an exit.
                one, most = (plan.layout(name, batch)[0] for batch in (1, self.build.max_batch))
                profile.set_shape(name, one, one, most)
        config = builder.create_builder_config()
        config.add_optimization_profile(profile)
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and not the FP32 that was asked for
        config.max_aux_streams = 0  # the scheduler owns the streams
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise RacError(f"TensorRT cannot build part {part.name}: if memory is short, lower --max-batch")
        return bytes(engine)
