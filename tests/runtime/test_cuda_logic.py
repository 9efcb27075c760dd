"""The CUDA scheduler's logic, with no GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rac_runtime import RacError, Result
from rac_runtime.bundle import Bundle
from rac_runtime.cuda import CudaExecutor, assign_lanes
from rac_runtime.cuda_device import CudaDevice
from rac_runtime.engines.base import Placement
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.plan import Part, Stage
from tests.runtime.simulated_cuda import SimulatedDevice, simulate


@settings(max_examples=20)
@given(st.integers(0, 10_000), st.integers(1, 24))
def test_any_order_that_streams_allow_gives_the_cpu_s_decisions(bundle, images, expected, seed, batch):
    device = SimulatedDevice(seed)
    result = simulate(bundle, device, images[:100], batch)
    assert result.same_decision(Result(*(column[:100] for column in expected))).all()
    assert device.bytes_to_host == 12 * (100 + result.exit.sum()), "only verdicts leave the device"
    assert device.closed


def test_the_simulation_notices_a_missing_wait(bundle, images, expected):
    device = SimulatedDevice(0)
    device.wait = lambda stream, event: None
    result = simulate(bundle, device, images[:100], 4)
    assert not result.same_decision(Result(*(column[:100] for column in expected))).all()


def test_a_bank_overlaps_the_next_segment_and_nothing_passes_a_gate(bundle, images, expected):
    device = SimulatedDevice(0)
    simulate(bundle, device, images[expected.exit == 1][:40], 1)
    calls = [device.order[start : start + 9] for start in range(0, 360, 9)]
    assert {call.index("bank0") < call.index("segment1") for call in calls} == {True, False}
    assert all(call[-3:] == ["gate0", "segment3", "gate1"] for call in calls)


@given(st.lists(st.sets(st.integers(0, 6), max_size=3), min_size=1, max_size=8))
def test_lanes_order_every_dependency_and_the_gate_comes_last(reads):
    needs = [{n for n in read if n < position} for position, read in enumerate(reads)]
    parts = [Part(f"p{i}", tuple(f"t{n}" for n in need), (f"t{i}",), 0) for i, need in enumerate(needs)]
    slots, before = assign_lanes(Stage(tuple(parts))), []
    for position, slot in enumerate(slots):
        direct = {*slot.after, *(i for i in range(position) if slots[i].lane == slot.lane)}
        before.append(direct.union(*(before[i] for i in direct)))
        assert needs[position] <= before[position]
    assert (slots[-1].lane, before[-1]) == (0, set(range(len(parts) - 1)))


def test_an_engine_that_fails_to_load_frees_the_device(bundle):
    """ONNX Runtime on this stream would have to fall back to the CPU."""
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("onnxruntime-gpu is installed")
    device, stored = SimulatedDevice(0), Bundle(bundle)
    with pytest.raises(RacError, match="no CUDA provider"):
        CudaExecutor(stored, stored.manifest.plan, OnnxRuntimeEngine, 1, device)
    assert device.closed


@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_may_not_fall_back_to_the_cpu(bundle, monkeypatch):
    import onnxruntime

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    stored = Bundle(bundle)
    with pytest.raises(RacError, match="could not start its CUDA provider"):
        OnnxRuntimeEngine(stored, stored.manifest.plan.parts[0], Placement(stream=1))


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("activate", ()),
        ("name", ()),
        ("allocate", (8,)),
        ("pinned", ((2, 3), np.dtype("float32"))),
        ("stream", ()),
        ("event", ()),
        ("copy", (1, 2, 8, 3)),
        ("record", (1, 2)),
        ("wait", (1, 2)),
        ("synchronize", (1,)),
    ],
)
def test_the_real_bindings_accept_each_call_and_fail_only_for_want_of_a_driver(method, arguments):
    device = object.__new__(CudaDevice)
    device._cudart = pytest.importorskip("cuda.bindings.runtime")
    with pytest.raises(RacError, match=r"failed with cudaError(InsufficientDriver|NoDevice)"):
        getattr(device, method)(*arguments)
