"""A stand-in for the tensorrt module, which runs ONNX on the simulated driver and notes each use of it.

Run as a program, it prints the names and signatures of the real bindings, loaded with empty libraries.
"""

import ctypes
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

import numpy as np

_TYPES = {"uint8": np.uint8, "int8": np.int8, "float16": np.float16, "float": np.float32}
_NVIDIA_SYMBOL = rb"U ((?:get|create|init)[A-Z]\w+)"


class _Noted:
    """Notes (class, attribute, number of arguments or None) in `used`."""

    used = None

    def __getattribute__(self, name):
        value = object.__getattribute__(self, name)
        if name.startswith("_") or name == "used":
            return value
        if not callable(value):
            self.used.add((type(self).__name__, name, None))
            return value
        return lambda *given: (self.used.add((type(self).__name__, name, len(given))), value(*given))[1]

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            self.used.add((type(self).__name__, name, None))
        object.__setattr__(self, name, value)


def stand_in(driver, version="10.3.0", library="tensorrt"):
    import onnxruntime

    trt = ModuleType(library)
    trt.__spec__, trt.__version__ = ModuleSpec(library, None), version
    trt.used, trt.configs, trt.caches, trt.contexts, trt.distort = (
        set(),
        [],
        [],
        [],
        lambda name, value: value,
    )
    noted = type("Noted", (_Noted,), {"used": trt.used})

    def exported(kind):
        setattr(trt, kind.__name__, kind)
        return kind

    for name, member in (
        ("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION"),
        ("MemoryPoolType", "WORKSPACE"),
        ("NetworkDefinitionCreationFlag", "STRONGLY_TYPED"),
        ("ExecutionContextAllocationStrategy", "USER_MANAGED"),
        ("DynamicShapesKernelSpecializationStrategy", "EAGER"),
    ):
        setattr(trt, name, type(name, (noted,), dict.fromkeys(member.split(), 1))())
    trt.ILogger = type("ILogger", (), {"ERROR": 1})

    class ITimingCache(noted):
        def __init__(self, content):
            self._content = content
            trt.caches.append(content)

        def serialize(self):
            return driver.name

    class IOptimizationProfile(noted):
        def __init__(self):
            self._shapes = {}

        def set_shape(self, name, *shapes):
            self._shapes[name] = shapes

    class IBuilderConfig(noted):
        def __init__(self):
            self._profiles, self._workspace, self._cache = [], None, None

        def clear_flag(self, flag):
            pass

        set_flag = clear_flag

        def set_memory_pool_limit(self, pool, size):
            self._workspace = size

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shapes)

        def create_timing_cache(self, content):
            return ITimingCache(content)

        def set_timing_cache(self, cache, ignore_mismatch):
            self._cache = cache
            return cache._content in (b"", driver.name)

    @exported
    class Builder(noted):
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags):
            return []

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            trt.configs.append(config)
            if config._workspace == 1 << 20:
                self._logger.log(1, "no tactic fits the workspace")
                return self._logger.log(2, "a mere warning")
            return pickle.dumps((network[0], config._profiles))

    @exported
    class OnnxParser(noted):
        def __init__(self, network, logger):
            self._network = network

        def parse(self, model):
            self._network.append(model)
            return True

    class IExecutionContext(noted):
        def __init__(self, engine):
            self._engine, self._shapes, self._addresses, self._ran = engine, {}, {}, False
            trt.contexts.append(self)

        def set_optimization_profile_async(self, profile, stream):
            self._profile = profile
            return True

        def set_input_shape(self, name, shape):
            assert not self._ran, "a change would spoil the graphs recorded from this context"
            self._shapes[name] = shape
            low, _, high = self._engine._profiles[self._profile].get(name, [shape] * 3)
            return low <= shape <= high

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return True

        def set_device_memory(self, address, size):
            assert address % 256 == 0
            self._scratch = driver.block_of(address, size)

        def is_stream_capturable(self, stream):
            return True

        def execute_async_v3(self, stream):
            assert self._ran or not driver.objects[stream].capture, "a context must run before it is captured"
            self._ran = True
            driver.queue(stream, self._run)
            return bool(self._scratch)

        def _run(self):
            session, inputs = self._engine._session, {}
            for end in session.get_inputs():
                array = inputs[end.name] = np.empty(self._shapes[end.name], _TYPES[end.type[7:-1]])
                ctypes.memmove(array.ctypes.data, self._addresses[end.name], array.nbytes)
            for end, value in zip(session.get_outputs(), session.run(None, inputs), strict=True):
                value = np.ascontiguousarray(trt.distort(end.name, value))
                driver.block_of(self._addresses[end.name], value.nbytes)
                ctypes.memmove(self._addresses[end.name], value.ctypes.data, value.nbytes)

    class IRuntimeConfig(noted):
        def create_runtime_cache(self):
            return object()

        def set_runtime_cache(self, cache):
            pass

        set_execution_context_allocation_strategy = set_runtime_cache

    class ICudaEngine(noted):
        device_memory_size_v2 = 4096

        def __init__(self, model, profiles):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            # So that it computes exactly what the graph says.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._session, self._profiles = onnxruntime.InferenceSession(model, options), profiles
            self.num_optimization_profiles = len(profiles)

        def get_tensor_profile_shape(self, name, profile):
            return self._profiles[profile][name]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, settings):
            return IExecutionContext(self)

    @exported
    class Runtime(noted):
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, content):
            return ICudaEngine(*pickle.loads(content))

    return trt


def unknown_to(api, used):
    """The uses that no signature in the real bindings fits."""

    def fits(kind, name, count):
        doc = api.get(kind, {}).get(name)
        if doc is None or count is None:
            return doc is not None
        overloads = (
            re.findall(r"\w+: (?:[^,\[]|\[.*?\])+", s) for s in re.findall(rf"{name}\((self: .*)\) ->", doc)
        )
        return any(sum(" = " not in p for p in given) <= count + 1 <= len(given) for given in overloads)

    return sorted((use for use in used if not fits(*use)), key=str)


def real_api(package):
    return json.loads(
        subprocess.run(
            [sys.executable, "-m", __spec__.name, package],
            capture_output=True,
            check=True,
            cwd=Path(__file__).parents[2],
        ).stdout
    )


def _load_without_libraries(package):
    path = Path(find_spec(package).origin).with_name("tensorrt.so")
    with tempfile.TemporaryDirectory() as folder:
        content = path.read_bytes()
        wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", path])
        stubs = b"".join(b"int %s() { return 0; }" % name for name in re.findall(_NVIDIA_SYMBOL, wanted))
        for name in set(re.findall(rb"libnv\w+\.so\.\d+", content)):
            library, soname = Path(folder, name.decode()), f"-Wl,-soname,{name.decode()}"
            subprocess.run(["g++", "-shared", soname, "-x", "c", "-", "-o", library], input=stubs, check=True)
            ctypes.CDLL(library)
    sys.setdlopenflags(os.RTLD_LAZY)
    return module_from_spec(spec_from_file_location("tensorrt", path))


if __name__ == "__main__":
    package = sys.argv[1]
    real = __import__(package) if package == "tensorrt_rtx" else _load_without_libraries(package)
    if package != "tensorrt_rtx":
        real.__spec__.loader.exec_module(real)
    kinds = {name: kind for name, kind in vars(real).items() if isinstance(kind, type)}
    print(json.dumps({n: {a: getattr(k, a, None).__doc__ or "" for a in dir(k)} for n, k in kinds.items()}))
