"""Engines run one part on buffers that the scheduler owns."""

from typing import Literal, NamedTuple

from rac_runtime.engines.base import EngineFactory
from rac_runtime.engines.fused import with_fused_gates
from rac_runtime.engines.onnxruntime import onnx_engine
from rac_runtime.engines.openvino import OpenVinoEngine
from rac_runtime.engines.tensorrt import TensorRtEngine
from rac_runtime.errors import RacError, missing_package

Processor = Literal["cpu", "gpu"]


class KnownEngine(NamedTuple):
    factory: EngineFactory | None
    """None where it needs more than the runtime may import, and so arrives through an entry point."""
    devices: tuple[Processor, ...]
    """What it runs on. A bundle that is exported for it is meant for the first."""
    package: str


KNOWN_ENGINES = {
    "onnx": KnownEngine(onnx_engine, ("cpu", "gpu"), "onnxruntime"),
    "openvino": KnownEngine(OpenVinoEngine, ("cpu",), "openvino"),
    "trt": KnownEngine(TensorRtEngine, ("gpu",), "tensorrt"),
    "torch": KnownEngine(None, ("gpu", "cpu"), "torch"),
}
ENGINES = tuple(KNOWN_ENGINES)
CPU_ENGINES = tuple(name for name, engine in KNOWN_ENGINES.items() if engine.devices[0] == "cpu")
"""Those that bundles for a CPU are exported for."""


def runs_on(name: str, device: Processor) -> bool:
    """Another project's engine is free to try either."""
    return name not in KNOWN_ENGINES or device in KNOWN_ENGINES[name].devices


def engine_named(name: str) -> EngineFactory:
    built_in = KNOWN_ENGINES[name].factory if name in KNOWN_ENGINES else None
    return with_fused_gates(built_in or _from_entry_point(name))


def _from_entry_point(name: str) -> EngineFactory:
    from importlib.metadata import entry_points  # slow to import

    plugins = entry_points(group="rac_edge.engines")
    if name not in plugins.names:
        built_in = [known for known, engine in KNOWN_ENGINES.items() if engine.factory]
        raise RacError(f"there is no engine {name}: choose from {', '.join([*built_in, *plugins.names])}")
    try:
        factory: EngineFactory = plugins[name].load()
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    return factory
