"""Puts the simulated driver under the real cuda-bindings, and runs parts on it with the CPU's engine."""

import ctypes
import shutil
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from rac_runtime import engines
from rac_runtime.engines.base import Placement
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.execute.gpu import compiler, kernels
from tests.simulation import generated

_NO_DEVICE = 100
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 11)


class Simulation:
    """Outside `running`, the driver finds no device. It stays loaded, since the bindings never let go."""

    def __init__(self, path):
        from tests.simulation.driver import SimulatedDriver

        self._kind, self.driver, self._functions = SimulatedDriver, None, []
        self._library = ctypes.CDLL(path)
        self._export("find_function", self._find, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
        self._export("set_condition", self._set_condition, None, ctypes.c_uint64, ctypes.c_uint)

    @contextmanager
    def running(self, seed=0, **settings):
        """The driver's `ran` lists each part and batch that has run on the `simulated` engine."""
        self.driver = driver = self._kind(self._library, seed, **settings)
        driver.ran, driver.scratch = [], {}
        try:
            with pytest.MonkeyPatch.context() as patch:
                simulated = engines.KnownEngine(partial(QueuedEngine, driver), ("gpu",), "onnxruntime")
                patch.setitem(engines.KNOWN_ENGINES, "simulated", simulated)
                patch.setattr(compiler, "machine_code", generated.noted(compiler.machine_code))
                yield driver
        finally:
            self.driver = None
            if driver.faults:
                raise driver.faults[0]
        assert (driver.stack, driver.blocks.keys() - driver.foreign) == ([], set())

    def _export(self, name, function, *types):
        self._functions.append(ctypes.CFUNCTYPE(*types)(function))
        ctypes.c_void_p.in_dll(self._library, name).value = _address(self._functions[-1])

    def _find(self, name, version):
        name = name.decode()
        if not hasattr(self._kind, name):
            return None

        def call(*arguments):
            return self.driver.call(name, arguments, version) if self.driver else _NO_DEVICE

        self._functions.append(_FUNCTION(call))
        return _address(self._functions[-1])

    def _set_condition(self, handle, value):
        self.driver.conditions[handle] = value


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class QueuedEngine:
    capturable = True

    def __init__(self, driver, bundle, part, placement):
        self._driver, self._part, self._stream = driver, part, placement.stream
        self._engine = OnnxRuntimeEngine(bundle, part, Placement())
        self.scratch_bytes = 1000 + part.macs // 1000

    def bind(self, buffers, scratch):
        driver, name, launch = self._driver, self._part.name, self._engine.bind(buffers, 0)
        driver.scratch[name] = driver.block_of(scratch, self.scratch_bytes)
        batch = buffers[self._part.outputs[0]].shape[0]
        return lambda: driver.queue(self._stream, lambda: (launch(), driver.ran.append((name, batch))))


def has_a_real_driver():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "run_grid")
    except OSError:
        return False


def simulation_in(folder):
    path = folder / "libcuda.so.1"
    flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{Path(kernels.__file__).parent}"]
    subprocess.run(["g++", *flags, Path(__file__).with_name("libcuda.cpp"), "-o", path], check=True)
    return Simulation(str(path))


@pytest.fixture(scope="session")
def simulation(tmp_path_factory):
    pytest.importorskip("cuda.bindings.driver")
    if not shutil.which("g++"):
        pytest.skip("the simulated driver needs g++")
    if has_a_real_driver():
        pytest.skip("a real NVIDIA driver is installed")
    return simulation_in(tmp_path_factory.mktemp("driver"))
