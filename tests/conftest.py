"""One small model, really trained, calibrated and exported once for all tests."""

import fcntl
import gc
import hashlib
import os
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from rac_benchmarks.demo import write_images
from rac_calibration.cli import main as calibrate
from rac_export.cli import main as export
from rac_runtime import RacError, Result
from rac_runtime.execute.gpu.device import CudaDevice
from rac_runtime.format.bundle import Bundle
from rac_runtime.labelled.folders import image_files
from rac_training.cli import main as train
from tests.support import succeeds

# Tracing makes millions of small objects, and the collector would walk all of torch's for each few thousand.
gc.set_threshold(100_000, 20, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.simulation.fixtures"]

# A GPU machine may lack the zoos, and none of these tests needs a GPU.
collect_ignore = (
    [] if find_spec("timm") else ["test_families.py", "training/test_models.py", "calibration/test_inputs.py"]
)

MODEL = "tests.models:SmallNet"


def pytest_addoption(parser):
    text = "keep the trained model and its bundle here, or reuse them"
    parser.addoption("--work", type=Path, default=os.environ.get("RAC_TEST_WORK"), help=text)


@cache
def has_gpu():
    try:
        CudaDevice().close()
    except RacError:
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no CUDA GPU")
    if item.get_closest_marker("no_gpu") and has_gpu():
        pytest.skip("checks what happens with no GPU")


@pytest.fixture(scope="session", autouse=True)
def short_training():
    """Plans a fraction of the usual training. A short time budget would tie results to the clock."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("torch"):
            from rac_calibration.parts import teaching

            patch.setattr(teaching, "_MACS_PER_SECOND", teaching._MACS_PER_SECOND / 22.5)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_exports():
    """The exporter builds its table of operations for each part, and many tests export the same parts."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("torch"):
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            from rac_export.convert import onnx_parts

            to_onnx, written = onnx_parts.to_onnx, {}

            def once_for_each_graph(name, graph):
                key = hashlib.sha256(b"".join(graph.to_files().values())).digest()
                written[key] = written.get(key) or to_onnx(name, graph)
                return written[key].clone()

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
            patch.setattr(onnx_parts, "to_onnx", once_for_each_graph)
        yield


@pytest.fixture(scope="session")
def work(tmp_path_factory, pytestconfig):
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(pytestconfig, "workerinput") else own  # among pytest-xdist's workers
    folder = (pytestconfig.getoption("work") or shared / "work").resolve()
    folder.mkdir(exist_ok=True)
    return folder


def once(path, make):
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            make()
    return path


def made(path, command, *arguments):
    return once(path, lambda: succeeds(command, *arguments, "-o", path))


@pytest.fixture(scope="session")
def data(work):
    return once(work / "data", lambda: write_images(work / "data", per_class=150))


@pytest.fixture(scope="session")
def weights(work, data):
    recipe = ["--size", 16, "--epochs", 6, "--batch", 32, "--val-fraction", 0.2, "--learning-rate", 0.05]
    return made(work / "trunk.safetensors", train, "--model", MODEL, "--data", data / "train", *recipe)


@pytest.fixture(scope="session")
def run_folder(work, data, weights):
    """Three banks, cut inside a residual block and before a concatenation, so two tensors cross twice."""
    source = ["--model", MODEL, "--weights", weights, "--data", data / "train"]
    return made(
        work / "run", calibrate, *source, "--policy", "rac", "--layers", "3,4,6", "-k", 8, "--delta", 0.6
    )


@pytest.fixture(scope="session")
def run(run_folder):
    from rac_calibration.run import Run

    return Run.load(run_folder)


@pytest.fixture(scope="session")
def bundle(work, run_folder):
    return made(work / "bundle", export, run_folder, "--engine", "onnx", "--precision", "fp32")


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="session")
def images(data, bundle):
    """The 1,000 test images, preprocessed and shuffled."""
    preprocessing = Bundle(bundle).manifest.preprocessing
    pixels = np.stack([preprocessing.prepare(path) for path in image_files(data / "test")])
    return np.random.default_rng(0).permutation(pixels)


@pytest.fixture(scope="session")
def expected(work, images, request):
    """PyTorch's decisions."""
    path = work / "expected.npz"
    once(path, lambda: np.savez(path, **request.getfixturevalue("run").decide(images)._asdict()))
    result = Result(**np.load(path))
    assert len(set(zip(result.exit, result.decided, strict=True))) == 4, "every branch of the rule must occur"
    return result


@pytest.fixture(scope="session")
def source(data, weights):
    """rac-calibrate's options for the model, with 1,000 validation images."""
    return ["--model", MODEL, "--weights", weights, "--data", data / "train", "--val", data / "test"]


@pytest.fixture(scope="session")
def mac_costs(work):
    """A device on which only arithmetic takes time, so that plans do not depend on this machine."""
    path = work / "costs.json"
    text = '{"target": "an adding machine", "per_part": 0, "per_mac": 1e-9, "per_weight": 0}'
    return once(path, lambda: path.write_text(text))


@pytest.fixture(scope="session")
def auto_folder(work, source, mac_costs):
    options = ["--cost-profile", mac_costs, "--max-accuracy-drop", 3]
    return made(work / "auto", calibrate, *source, *options)


@pytest.fixture(scope="session")
def compound_folder(work, source):
    return made(work / "compound", calibrate, *source, "--unguarded", "--time-budget", 22.5)


@pytest.fixture(scope="session")
def auto_bundle(work, auto_folder):
    return made(work / "auto-bundle", export, auto_folder)


@pytest.fixture(scope="session")
def compound_bundle(work, compound_folder):
    return made(work / "compound-bundle", export, compound_folder)


@pytest.fixture(scope="session")
def exported(work, request):
    """Gives a policy's bundle for an engine."""

    def bundle_for(policy, engine):
        run = request.getfixturevalue("run_folder" if policy == "rac" else f"{policy}_folder")
        return made(work / f"{policy}-on-{engine}", export, run, "--engine", engine)

    return bundle_for
