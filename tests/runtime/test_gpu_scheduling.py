"""The GPU scheduler, its kernels and the real cuda-bindings, on a simulated driver."""

import ctypes
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rac_runtime import Classifier, RacError, Result
from rac_runtime.engines.base import Placement
from rac_runtime.engines.onnxruntime import OnnxCudaEngine
from rac_runtime.execute.gpu import compiler
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.execute.gpu.executor import SCHEDULES
from rac_runtime.execute.gpu.lanes import assign_lanes
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Part, Stage
from tests.simulation.fixtures import QueuedEngine
from tests.support import STORED

COMPOUND = STORED / "version2-compound" / "bundle"


def simulated(bundle, **options):
    return Classifier(bundle, "cuda", engine="simulated", **options)


def rows_of(result, rows):
    return Result(*(column[rows] for column in result))


@pytest.fixture(scope="module", params=["rac", "auto", "compound"])
def policy(request, bundle, images):
    path = {"rac": bundle, "auto": STORED / "version2" / "bundle", "compound": COMPOUND}[request.param]
    with Classifier(path) as cpu:
        result = cpu.classify(images[:150])
    assert len(set(result.exit)) > 1
    return path, result


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=6)
@given(seed=st.integers(0, 10_000), batch=st.integers(1, 12), calls=st.lists(st.integers(0, 40), max_size=3))
def test_any_order_that_cuda_allows_gives_the_cpu_s_results(
    simulation, policy, images, schedule, seed, batch, calls
):
    path, expected = policy
    ends = np.cumsum([1, 1, *calls, 1]).tolist()
    with simulation.running(seed), simulated(path, max_batch=batch, schedule=schedule) as classifier:
        result = Result.join([classifier.classify(piece) for piece in np.split(images[:150], ends)])
        assert classifier.schedule == schedule
    assert result.same_decision(expected).all()
    np.testing.assert_allclose(result.confidence, expected.confidence, atol=1e-4)


@pytest.mark.parametrize("schedule", ["stages", "streams"])
def test_the_simulation_notices_a_missing_wait(simulation, bundle, images, expected, monkeypatch, schedule):
    monkeypatch.setattr(CudaDevice, "wait", lambda *_: None)
    with simulation.running(1), simulated(bundle, max_batch=4, schedule=schedule) as classifier:
        assert not classifier.classify(images[:100]).same_decision(rows_of(expected, slice(100))).all()


@pytest.mark.parametrize(
    ("schedule", "launches", "waits"), [("conditional", 1, 1), ("stages", 2, 2), ("streams", 0, 2)]
)
def test_what_an_image_costs_the_host(simulation, bundle, images, expected, schedule, launches, waits):
    with simulation.running() as driver, simulated(bundle, schedule=schedule) as classifier:
        driver.calls.clear()
        assert classifier.classify(images[expected.exit == 1][0]).exit == [1]
        assert (driver.calls["cuGraphLaunch"], driver.calls["cuStreamSynchronize"]) == (launches, waits)
        assert (driver.calls["cuMemcpyAsync"], driver.calls["cuMemAlloc"]) == (1, 0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_bank_overlaps_the_next_segment_and_nothing_passes_a_gate(
    simulation, bundle, images, expected, schedule
):
    with simulation.running() as driver, simulated(bundle, max_batch=1, schedule=schedule) as classifier:
        orders = []
        for image in images[:60]:
            driver.timeline.finish(SimpleNamespace(last=list(driver.timeline.pending), capture=None))
            driver.ran.clear()
            classifier.classify(image)
            orders.append([name for name, _ in driver.ran])
    assert {order.index("bank0") < order.index("segment1") for order in orders} == {True, False}
    for order, stage in zip(orders, expected.exit, strict=False):
        assert [name for name in order[6:] if not name.startswith("gate")] == ["segment3"] * stage


def test_a_specialist_runs_only_when_its_filter_fires(simulation, images):
    with simulation.running() as driver, simulated(COMPOUND, max_batch=1) as classifier:
        driver.ran.clear()
        result = classifier.classify(images[:100])
    runs = Counter(name.rstrip("0123456789") for name, _ in driver.ran)
    assert np.count_nonzero(result.exit == 0) <= runs["specialist"] < runs["filter"] / 2


def test_survivors_pool_on_the_gpu_until_a_deep_stage_can_run_full(simulation, bundle, images, expected):
    with simulation.running() as driver, simulated(bundle, max_batch=16) as classifier:
        driver.ran.clear()
        result = classifier.classify(images[:400])
    *full, last = (batch for name, batch in driver.ran if name == "segment3")
    assert full == [16] * (-(-result.exit.sum() // 16) - 1) and len(full) > 1 and last <= 16
    assert driver.bytes_to_host == 12 * (400 + result.exit.sum()), "only verdicts leave the GPU"


@pytest.mark.parametrize("delta", [0, 1])
def test_the_rings_hold_when_all_or_none_go_on(simulation, images, delta):
    options = {"max_batch": 3, "thresholds": {"delta": delta}}
    path = STORED / "version2" / "bundle"
    with simulation.running(), simulated(path, **options) as gpu, Classifier(path, **options) as cpu:
        assert gpu.classify(images[:100]).same_decision(cpu.classify(images[:100])).all()


def test_only_parts_on_one_stream_share_activation_memory(simulation, bundle):
    with simulation.running() as driver, simulated(bundle):
        scratch = driver.scratch
    assert scratch["segment0"] == scratch["segment3"]
    assert scratch["bank0"] != scratch["segment1"] and scratch["bank1"] != scratch["segment2"]


def test_the_fastest_schedule_that_works_is_taken(simulation, bundle, images, expected, monkeypatch, caplog):
    def schedule(**options):
        with simulated(bundle, max_batch=2, **options) as classifier:
            assert classifier.classify(images[:9]).same_decision(rows_of(expected, slice(9))).all()
            assert classifier.classify(images[9]).same_decision(rows_of(expected, [9])).all()
            return classifier.schedule

    with simulation.running() as driver:
        assert schedule() == "conditional"
        driver.refusals = {"cuGraphAddNode": "NOT_SUPPORTED"}
        assert schedule() == "stages"
        assert "Trying the stages schedule" in caplog.text and "cuGraphAddNode failed" in caplog.text
        with pytest.raises(RacError, match=r"conditional schedule is not possible.*NOT_SUPPORTED"):
            schedule(schedule="conditional")
        driver.refusals = {"cuGraphInstantiateWithFlags": "INVALID_VALUE"}
        assert schedule() == "streams"
        driver.refusals, bind = {}, QueuedEngine.bind

        def refusing_capture(engine, *arguments):
            run = bind(engine, *arguments)

            def launch():
                if engine._part.name == "bank1" and driver.objects[engine._stream].capture:
                    raise RuntimeError("operation not permitted when stream is capturing")
                run()

            return launch

        monkeypatch.setattr(QueuedEngine, "bind", refusing_capture)
        assert schedule() == "streams"
        monkeypatch.setattr(QueuedEngine, "bind", bind)
        monkeypatch.setattr(QueuedEngine, "capturable", False)
        assert schedule() == "streams"
        with pytest.raises(RacError, match="one of conditional, stages, streams"):
            schedule(schedule="fast")


def test_bindings_newer_than_the_driver_are_named(simulation, bundle):
    with simulation.running(version=11080), pytest.raises(RacError, match=r"cuda-bindings==11\.\*"):
        simulated(bundle)


def test_an_interrupted_call_leaves_nothing_for_the_next(simulation, bundle, images, expected, monkeypatch):
    with simulation.running(), simulated(bundle, max_batch=4) as classifier:
        executor, steps = classifier._session.scheduler.executor, iter(range(5))
        finish = executor.finish
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(executor, "finish", lambda: (next(steps), finish())[1])
            classifier.classify(images[100:200])
        assert len(classifier.time_stages(images[:3])) == 2
        with ThreadPoolExecutor(1) as other_thread:
            result = other_thread.submit(classifier.classify, images[:60]).result()
    assert result.same_decision(rows_of(expected, slice(60))).all()


def on_device(address, shape, **changes):
    interface = {"shape": shape, "typestr": "|u1", "data": (address, False), "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface | changes)


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([1, 30]), st.sampled_from(["handle", "ptr", "own", "default"]))
def test_arrays_on_the_gpu_are_read_after_the_caller_s_stream(
    simulation, bundle, images, expected, seed, count, way
):
    pixels = np.ascontiguousarray(images[:count])
    with simulation.running(seed) as driver, simulated(bundle, max_batch=8) as classifier:
        host_program = CudaDevice()
        with host_program:
            stream = 0 if way == "default" else host_program.stream()
            address = host_program.allocate(pixels.nbytes, stream)
        driver.queue(stream, lambda: ctypes.memmove(address, pixels.ctypes.data, pixels.nbytes))
        array = on_device(address, pixels.shape[count == 1 :], stream=stream if way == "own" else None)
        result = classifier.classify(
            array, stream=SimpleNamespace(**{way: stream}) if way in ("handle", "ptr") else None
        )
        host_program.close()
    assert result.same_decision(rows_of(expected, slice(count))).all()


def test_arrays_that_would_be_misread_are_refused(simulation, bundle):
    with simulation.running() as driver, simulated(bundle, max_batch=1) as gpu, Classifier(bundle) as cpu:
        address, shape = driver.allocate(10_000), (2, 16, 16, 3)
        driver.foreign.add(address)
        for classifier, array, stream, cause in (
            (gpu, on_device(address, shape), None, "autoprimaryctx"),
            (gpu, on_device(address, shape, typestr="<f4"), None, "must be uint8"),
            (gpu, on_device(address, (2, 3, 16, 16)), None, r"\(height, width, 3\)"),
            (gpu, on_device(12345, shape), None, "not CUDA's memory"),
            (gpu, on_device(address, shape, strides=(768, 48, 3, -1)), None, "contiguous"),
            (gpu, on_device(address, shape), "default", "CUDA stream"),
            (cpu, on_device(address, shape), None, "on a GPU"),
        ):
            with pytest.raises(RacError, match=cause):
                classifier.classify(array, stream=stream)
        assert not len(gpu.classify(on_device(0, (0, 16, 16, 3))).label)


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


def test_an_engine_that_fails_to_load_frees_the_device(simulation, bundle):
    """ONNX Runtime on this stream would have to fall back to the CPU."""
    with simulation.running() as driver, pytest.raises(RacError, match="CUDA provider"):
        Classifier(bundle, "cuda")
    assert driver.calls["cuMemFree"] == driver.calls["cuMemAlloc"] > 0


@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_may_not_fall_back_to_the_cpu(bundle, monkeypatch):
    import onnxruntime

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    stored = Bundle(bundle)
    with pytest.raises(RacError, match="could not start its CUDA provider"):
        OnnxCudaEngine(stored, stored.manifest.plan.parts[0], Placement(stream=1))


@pytest.mark.parametrize("compiles", [True, False])
def test_gates_are_kernels_of_their_own_unless_there_is_no_compiler(
    simulation, bundle, images, expected, monkeypatch, caplog, compiles
):
    def refuse(*_):
        raise RacError("NVRTC did not load")

    if compiles and not find_spec("torch"):
        pytest.skip("NVRTC comes with PyTorch")
    monkeypatch.setattr(compiler, "_can_compile", compiler._can_compile.__wrapped__)
    if not compiles:
        monkeypatch.setattr(compiler, "machine_code", refuse)
    with simulation.running() as driver, simulated(bundle, max_batch=4) as classifier:
        assert classifier.classify(images[:50]).same_decision(rows_of(expected, slice(50))).all()
    assert any(name == "gate0" for name, _ in driver.ran) != compiles
    assert ("many launches in place of one, since NVRTC" in caplog.text) != compiles
