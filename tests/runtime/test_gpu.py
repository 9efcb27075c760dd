"""The CUDA path on real hardware, for each engine that is installed."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from rac_benchmarks.cli import main as bench
from rac_export.export import export
from rac_runtime import Classifier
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
    if not installed[request.param]:
        pytest.skip(f"the {request.param} engine has no GPU build here")
    return request.param


@pytest.fixture(scope="module")
def gpu_bundle(engine, run, tmp_path_factory):
    path = tmp_path_factory.mktemp(engine) / "bundle"
    export(run, path, engine=engine)
    return path


@pytest.mark.parametrize("folder", ["auto_folder", "compound_folder"])
def test_every_policy_and_point_decides_as_on_the_cpu(engine, folder, images, request, tmp_path):
    export(request.getfixturevalue(folder), tmp_path / "bundle", engine=engine)
    for batch in (1, 7, 64):
        with (
            Classifier(tmp_path / "bundle", "cuda", max_batch=batch) as gpu,
            Classifier(tmp_path / "bundle") as cpu,
        ):
            for point in gpu.points or [None]:
                if point:
                    gpu.set_point(point)
                    cpu.set_point(point)
                assert gpu.classify(images).same_decision(cpu.classify(images)).mean() >= 0.999


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_cuda_decides_as_the_cpu_does(gpu_bundle, images, batch):
    with Classifier(gpu_bundle, "cuda", max_batch=batch) as gpu, Classifier(gpu_bundle, "cpu") as cpu:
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
