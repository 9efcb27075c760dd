"""The commands with the toolkit's packages hidden, as on a device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import STORED

TOOLKIT = ("torch", "onnx", "onnxscript", "safetensors", "tqdm")
HIDING = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {} else find(name, *rest)
"""


@pytest.fixture
def command(tmp_path):
    def run(name, *arguments, hidden=TOOLKIT):
        (tmp_path / "sitecustomize.py").write_text(HIDING.format(hidden))
        line = [Path(sys.executable).with_name(name), *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.run(line, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_run_and_bench_need_only_an_engine(command, bundle, data):
    hidden = (*TOOLKIT, "cuda", "tensorrt_rtx")
    assert len(command("rac-run", bundle, data / "test/bag", hidden=hidden).stdout.splitlines()) == 100
    assert (
        "Speed-up"
        in command("rac-bench", bundle, "--data", data / "test", "--limit", 9, hidden=hidden).stdout
    )


def test_engines_build_from_a_bundle_with_no_torch(command, bundle, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    result = command("rac-export", bundle, "--engine", "trt", "-o", "out", hidden=(*TOOLKIT, "onnxruntime"))
    assert result.returncode == 0, result.stderr
    assert len(list((tmp_path / "out/parts").glob("*.engine"))) == 10


def test_a_missing_package_names_its_extra(command, bundle, run_folder, data, weights):
    photos = data / "test"
    hidden = (*TOOLKIT, "onnxruntime", "cuda", "tensorrt", "tensorrt_rtx")
    for extra, *line in (
        ("[cpu]", "rac-train", "--model", "vgg16", "--data", photos, "-o", "w.safetensors"),
        ("[cpu]", "rac-calibrate", "--weights", weights, "--data", photos, "-o", "out"),
        ("[cpu]", "rac-export", run_folder, "-o", "out"),
        ("[cpu]", "rac-demo"),
        ("[gpu]", "rac-export", bundle, "--engine", "trt", "-o", "out"),
        ("[onnxruntime]", "rac-run", bundle, photos),
        ("[jetpack6]", "rac-run", bundle, photos, "--device", "cuda"),
    ):
        result = command(*line, hidden=hidden)
        assert result.returncode == 1
        (message,) = result.stderr.splitlines()
        assert extra in message


def test_thresholds_are_rechecked_with_no_torch(command, data):
    result = command("rac-export", STORED / "version3" / "bundle", "--val", data / "test", "-o", "out")
    assert result.returncode == 0 and "with 1,000 images" in result.stderr, result.stderr
    assert "ok      onnx on the CPU" in command("rac-check", "out").stdout


@pytest.mark.no_gpu
def test_a_missing_driver_is_one_line(command, bundle, data):
    pytest.importorskip("cuda.bindings")
    result = command("rac-run", bundle, data / "test", "--device", "cuda")
    assert result.stderr.startswith("Error: no CUDA GPU is available") and result.stderr.count("\n") == 1
