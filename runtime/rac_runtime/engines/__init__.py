"""Engines run one part on buffers that the scheduler owns."""

from rac_runtime.engines.base import EngineFactory
from rac_runtime.engines.fused import with_fused_gates
from rac_runtime.engines.onnxruntime import onnx_engine
from rac_runtime.engines.openvino import OpenVinoEngine
from rac_runtime.engines.tensorrt import TensorRtEngine
from rac_runtime.errors import RacError, missing_package

CPU_ENGINES = ("onnx", "openvino")
_BUILT_IN: dict[str, EngineFactory] = {
    "onnx": onnx_engine,
    "openvino": OpenVinoEngine,
    "trt": TensorRtEngine,
}


def engine_named(name: str) -> EngineFactory:
    return with_fused_gates(_factory(name))


def _factory(name: str) -> EngineFactory:
    """Engines that need more than the runtime may import arrive through an entry point."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    from importlib.metadata import entry_points  # slow to import

    plugins = entry_points(group="rac_edge.engines")
    if name not in plugins.names:
        raise RacError(f"there is no engine {name}: choose from {', '.join([*_BUILT_IN, *plugins.names])}")
    try:
        factory: EngineFactory = plugins[name].load()
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    return factory
