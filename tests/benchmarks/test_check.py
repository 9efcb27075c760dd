import sys

import numpy as np
import pytest

from rac_benchmarks.check import conflicts, main
from rac_runtime.format.bundle import Bundle, pack_arrays
from tests.simulation.tensorrt import stand_in
from tests.support import invoke, rewrite, succeeds


def test_the_built_in_bundle_passes_on_the_cpu():
    output = succeeds(main, "--device", "cpu").stdout
    assert "ok      onnx on the CPU" in output and "CPUExecutionProvider" in output and "numpy: " in output


@pytest.mark.no_gpu
@pytest.mark.parametrize(("device", "cause"), [("cuda", "no CUDA GPU"), ("jetson", "not a Jetson")])
def test_a_device_that_was_asked_for_must_be_there(device, cause):
    result = invoke(main, "--device", device)
    assert result.exit_code == 1 and any(
        cause in line for line in result.stdout.splitlines() if "FAILED" in line
    )


def test_wrong_results_fail(bundle_copy):
    scores = Bundle(bundle_copy).arrays("reference-scores.npz")
    rewrite(
        bundle_copy, "reference-scores.npz", pack_arrays(**scores | {"logits": np.roll(scores["logits"], 1)})
    )
    result = invoke(main, bundle_copy, "--device", "cpu")
    assert result.exit_code == 1 and "FAILED  onnx on the CPU" in result.stdout


def test_the_gpu_self_test_builds_engines_and_tries_each_schedule(simulation, monkeypatch):
    with simulation.running() as driver:
        monkeypatch.setitem(sys.modules, "tensorrt", stand_in(driver))
        driver.refusals = {"cuGraphConditionalHandleCreate": "NOT_SUPPORTED"}
        lines = succeeds(main, "--device", "cuda").stdout.splitlines()
    outcomes = [(line.split()[0], line.split()[5]) for line in lines if "trt on the GPU" in line]
    assert outcomes == [("absent", "conditional"), ("ok", "stages"), ("ok", "streams")]


def test_known_conflicts_are_named():
    assert not list(conflicts({"onnxruntime": "1.23", "tensorrt": "10.3.0"}, jetson=True))
    found = list(
        conflicts({"onnxruntime": "1.23", "onnxruntime-gpu": "1.23", "tensorrt": "8.6.2"}, jetson=True)
    )
    assert ["overwrite" in found[0], "too old" in found[1]] == [True, True]
    assert "--system-site-packages" in next(conflicts({}, jetson=True))
