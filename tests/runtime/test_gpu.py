"""The CUDA path on real hardware, for each engine that is installed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from rac_benchmarks.bench.cli import main as bench
from rac_benchmarks.check import main as check
from rac_export.export import export
from rac_runtime import Classifier
from rac_runtime.execute.gpu.executor import SCHEDULES
from tests.support import succeeds

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["torch", "onnx", "trt"])
def engine(request):
    import onnxruntime
    import torch

    installed = {
        "torch": torch.cuda.is_available(),
        "onnx": "CUDAExecutionProvider" in onnxruntime.get_available_providers(),
        "trt": find_spec("tensorrt") or find_spec("tensorrt_rtx"),
    }
    if "tests.simulation.rehearsal" in sys.modules:
        installed = {"torch": True}
    if not installed.get(request.param):
        pytest.skip(f"the {request.param} engine has no GPU build here")
    return request.param


@pytest.fixture(scope="module")
def gpu_bundle(engine, exported):
    return exported("rac", engine)


@pytest.mark.parametrize("policy", ["auto", "compound"])
def test_every_policy_and_point_decides_as_on_the_cpu(engine, policy, exported, images):
    path = exported(policy, engine)
    for batch in (1, 7, 64):
        with Classifier(path, "cuda", max_batch=batch) as gpu, Classifier(path) as cpu:
            for point in gpu.points or [None]:
                if point:
                    gpu.set_point(point)
                    cpu.set_point(point)
                assert gpu.classify(images).same_decision(cpu.classify(images)).mean() >= 0.999


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("batch", [1, 7, 64])
def test_cuda_decides_as_the_cpu_does(engine, gpu_bundle, images, batch, schedule):
    if engine == "onnx" and schedule != "streams":
        pytest.skip("ONNX Runtime is not recorded in graphs")
    with (
        Classifier(gpu_bundle, "cuda", max_batch=batch, schedule=schedule) as gpu,
        Classifier(gpu_bundle, "cpu") as cpu,
    ):
        for delta in (0.6, 0.0, 1.0):
            gpu.set_threshold("delta", delta)
            cpu.set_threshold("delta", delta)
            actual, expected = gpu.classify(images), cpu.classify(images)
            same = actual.same_decision(expected)
            assert same.mean() >= 0.999
            np.testing.assert_allclose(actual.confidence[same], expected.confidence[same], atol=1e-3)


def test_another_thread_can_call(gpu_bundle, images, expected):
    with Classifier(gpu_bundle, "cuda") as classifier, ThreadPoolExecutor(1) as pool:
        assert pool.submit(classifier.classify, images).result().same_decision(expected).mean() >= 0.999


def test_the_benchmark_runs_on_cuda(gpu_bundle, data, tmp_path):
    succeeds(bench, gpu_bundle, "--data", data / "test", "--device", "cuda", "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["machine"]["gpu"]
    assert report["quality"]["whole"]["accuracy"] > 60
    assert report["ours"]["schedule"] in SCHEDULES and report["sustained"]["ours"]["images_per_second"] > 0


def test_the_self_test_passes(gpu_bundle):
    assert "on the GPU, streams schedule: gives" in succeeds(check, gpu_bundle, "--device", "cuda").stdout


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_narrow_engines_are_built_verified_and_rechecked(engine, auto_folder, images, tmp_path, precision):
    if engine != "trt":
        pytest.skip("only TensorRT computes in 8 and 16 bits")
    export(auto_folder, tmp_path / "bundle", engine=engine, precision=precision)
    with Classifier(tmp_path / "bundle", "cuda") as gpu, Classifier(tmp_path / "bundle") as cpu:
        assert (gpu.classify(images).label == cpu.classify(images).label).mean() > 0.95


def test_a_torch_program_s_tensors_are_read_after_its_stream(gpu_bundle, images, expected):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    stream, host = torch.cuda.Stream(), torch.from_numpy(images).pin_memory()
    with Classifier(gpu_bundle, "cuda") as classifier, torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        result = classifier.classify(host.cuda(non_blocking=True), stream=stream)
    assert result.same_decision(expected).mean() >= 0.999


def test_the_pycuda_example_gives_the_cpu_s_answers(gpu_bundle, data, request):
    if not find_spec("pycuda"):
        pytest.skip("PyCUDA is not installed")
    photos = sorted((data / "test").rglob("00[0-4].png"))
    line = [sys.executable, request.config.rootpath / "examples" / "pycuda_frames.py", gpu_bundle, *photos]
    answers = [row.split("\t")[1] for row in subprocess.check_output(line, text=True).splitlines()]
    with Classifier(gpu_bundle) as cpu:
        label, decided, *_ = cpu.classify(photos)
    assert answers == np.where(decided, np.take(cpu.classes, label), "no decision").tolist()
