"""Our use of TensorRT, from building to rechecking, with a stand-in on the simulated driver."""

import json
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

from rac_export.cli import main as export
from rac_export.convert import tensorrt_build
from rac_runtime import Classifier, RacError
from rac_runtime.format.bundle import Bundle
from tests.simulation.tensorrt import real_api, stand_in, unknown_to
from tests.support import STORED, contents, error_of, rewrite, succeeds

INT8 = STORED / "version3" / "bundle"


@pytest.fixture
def board(simulation, monkeypatch):
    @contextmanager
    def with_tensorrt(library="tensorrt", **settings):
        with simulation.running() as driver:
            trt = stand_in(driver, library=library, **settings)
            monkeypatch.setitem(sys.modules, library, trt)
            monkeypatch.setattr(tensorrt_build, "find_spec", lambda name: name == library)
            yield driver, trt

    return with_tensorrt


@pytest.mark.parametrize(("library", "bindings"), [("tensorrt", "tensorrt_bindings"), ("tensorrt_rtx",) * 2])
def test_engines_are_built_and_run_with_calls_that_the_real_bindings_have(
    board, bundle, images, expected, tmp_path, library, bindings
):
    if not find_spec(bindings):
        pytest.skip(f"{bindings} is not installed")
    api = real_api(bindings)
    with board(library) as (_, trt):
        output = succeeds(
            export, bundle, "--engine", "trt", "--max-batch", 6, "--workspace", "1G", "-o", tmp_path / "b"
        )
        assert "pass on the trt engine" in output.stderr
        assert {config._workspace for config in trt.configs} == {1 << 30}
        trt.contexts.clear()
        with Classifier(tmp_path / "b", "cuda") as classifier:
            assert (classifier.engine, classifier.schedule) == ("trt", "conditional")
            assert (
                classifier.classify(images[:200])
                .same_decision(type(expected)(*(c[:200] for c in expected)))
                .all()
            )
    profiles = {(next(iter(c._shapes.values()))[0], c._profile) for c in trt.contexts}
    assert profiles == {(1, 0), (2, 1), (4, 1), (6, 1)}
    assert len(trt.used) > 20 and unknown_to(api, trt.used) == []
    wrong = [("Builder", "create_network", 3), ("Builder", "nothing", None)]
    assert unknown_to(api, wrong) == wrong


def test_timings_are_kept_for_the_next_build_on_the_same_gpu(board, bundle, tmp_path):
    line = [bundle, "--engine", "trt", "--max-batch", 1, "-o", tmp_path / "b"]
    with board() as (driver, trt):
        succeeds(export, *line)
        succeeds(export, *line)
        assert trt.caches == [b"", b"Simulated GPU"]
        assert len({id(config._cache) for config in trt.configs}) == 2, "one cache serves all parts"
        driver.name = b"Another GPU"
        assert "starts afresh" in succeeds(export, *line).stderr


def test_engines_from_elsewhere_are_recognised_before_loading(board, bundle, tmp_path, monkeypatch):
    path = tmp_path / "my bundle"
    with board() as (driver, trt):
        succeeds(export, bundle, "--engine", "trt", "--max-batch", 1, "-o", path)
        del trt.Runtime

        def refused(cause):
            with pytest.raises(RacError, match=f"{cause}.*`rac-export '{path}' --engine trt -o"):
                Classifier(path, "cuda")

        driver.attributes["MULTIPROCESSOR_COUNT"] = 16
        refused(
            r"built for Simulated GPU \(compute capability 8.7, 8 multiprocessors\), and this .* 16 multi"
        )
        manifest = json.loads((path / "manifest.json").read_text())
        del manifest["tensorrt"]["gpu"]["multiprocessors"]  # as format 4 has it
        rewrite(path, "manifest.json", json.dumps(manifest).encode())
        with pytest.raises(AttributeError, match="Runtime"):  # accepted, and on the way to being loaded
            Classifier(path, "cuda")
        driver.name = b"Orin"
        refused(r"built for Simulated GPU \(compute capability 8.7\), and this is Orin")
        manifest["tensorrt"]["system"] = "Windows AMD64"
        rewrite(path, "manifest.json", json.dumps(manifest).encode())
        refused("built on Windows AMD64")
        trt.__version__ = "11.4.0"
        refused("tensorrt 10.3.0, and this is 11.4.0")
        monkeypatch.setitem(sys.modules, "tensorrt", None)
        refused("not installed")


def test_a_failed_build_gives_tensorrt_s_reason(board, bundle, tmp_path):
    with board():
        message = error_of(export, bundle, "--engine", "trt", "--workspace", 1, "-o", tmp_path / "b")
    assert "cannot build part segment0 (no tactic fits the workspace)" in message


def test_an_old_tensorrt_is_refused(board, bundle, tmp_path):
    with board(version="8.6.2"):
        assert "8.6.2 is too old" in error_of(export, bundle, "--engine", "trt", "-o", tmp_path / "b")


@pytest.mark.parametrize("broken", ["logits", "verdict"])
def test_a_wrong_engine_fails_the_build_and_keeps_the_old_bundle(board, bundle, bundle_copy, broken):
    with board() as (_, trt):
        trt.distort = lambda name, value: value * np.float32(0.97) if name == broken else value
        message = error_of(export, bundle, "--engine", "trt", "--max-batch", 2, "-o", bundle_copy)
    assert f"disagrees with the reference in part {'whole' if broken == 'verdict' else 'segment3'}" in message
    assert contents(bundle_copy) == contents(bundle)


def certified(bundle, device):
    with Classifier(bundle, device) as classifier:
        return classifier.points["balanced"].certified


def test_int8_engines_are_certified_only_by_a_recheck_on_them(board, data, tmp_path):
    assert Bundle(INT8).manifest.plan.points["balanced"].certified
    line = ["--engine", "trt", "--max-batch", 16]
    with board():
        assert "no point is certified" in succeeds(export, INT8, *line, "-o", tmp_path / "built").stderr
        assert not certified(tmp_path / "built", "cuda") and certified(tmp_path / "built", "cpu")
        succeeds(export, tmp_path / "built", *line, "--val", data / "test", "-o", tmp_path / "checked")
        manifest = Bundle(tmp_path / "checked").manifest
        assert certified(tmp_path / "checked", "cuda") and not certified(tmp_path / "checked", "cpu")
        succeeds(export, tmp_path / "checked", *line, "-o", tmp_path / "rebuilt")
        assert not certified(tmp_path / "rebuilt", "cuda")
        record = manifest.calibration.recheck
        assert (record.on, record.images) == ("the trt engine in int8", 1000)
        files = sorted((data / "test").rglob("*.png"))
        with Classifier(tmp_path / "checked", "cuda") as classifier:
            right = classifier.classify(files).label == [manifest.classes.index(f.parent.name) for f in files]
    assert 100 * right.mean() == pytest.approx(record.points["balanced"].accuracy, abs=0.11)


def test_an_old_bundle_can_be_rechecked_and_then_rebuilt(board, data, tmp_path):
    with board():
        line = ["--engine", "trt", "--max-batch", 16, "-o", tmp_path / "b"]
        succeeds(export, STORED / "version2" / "bundle", "--val", data / "test", *line)
        assert "pass on the trt engine" in succeeds(export, tmp_path / "b", *line).stderr
