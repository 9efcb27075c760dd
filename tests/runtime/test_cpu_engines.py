import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from rac_runtime import Classifier, RacError
from rac_runtime.format.bundle import Bundle
from tests.support import STORED, rewrite

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")


@needs_openvino
@pytest.mark.parametrize("name", ["version1", "version2-compound", "version3"])
@pytest.mark.parametrize("batch", [1, 8, 32])
def test_openvino_decides_as_onnx_runtime_does(images, name, batch):
    path = STORED / name / "bundle"
    with Classifier(path, engine="openvino", max_batch=batch) as one, Classifier(path) as other:
        result, expected = one.classify(images[:301]), other.classify(images[:301])
    assert len(set(expected.exit)) > 1
    assert result.same_decision(expected).mean() >= (0.95 if one.precision == "int8" else 0.999)


@needs_openvino
def test_a_part_that_openvino_cannot_read_is_named(bundle_copy):
    rewrite(bundle_copy, "parts/whole.onnx", b"nonsense")
    with pytest.raises(RacError, match="OpenVINO cannot load part whole"):
        Classifier(bundle_copy, engine="openvino", whole=True)
    with pytest.raises(RacError, match="needs the device cpu"):
        Classifier(bundle_copy, "cuda", engine="openvino")


def test_another_project_s_engine_arrives_through_the_entry_point(
    bundle, images, expected, tmp_path, monkeypatch
):
    (metadata := tmp_path / "theirs-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[rac_edge.engines]\ntheirs = rac_runtime.engines.onnxruntime:onnx_engine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with Classifier(bundle, engine="theirs") as classifier:
        assert classifier.classify(images).same_decision(expected).mean() >= 0.999
    with pytest.raises(RacError, match=r"choose from .*theirs"):
        Classifier(bundle, engine="magic")


@pytest.mark.parametrize("engine", ["onnx", pytest.param("openvino", marks=needs_openvino)])
def test_no_engine_starts_its_telemetry(bundle, tmp_path, engine):
    """Each one stores an identifier in the home folder before it sends anything."""
    script = (
        "import sys; from rac_runtime import Classifier; "
        "Classifier(sys.argv[1], engine=sys.argv[2]); assert 'openvino_telemetry' not in sys.modules; "
        "import os; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, bundle, engine], env=environment, check=True)
    assert not list(tmp_path.iterdir())


def test_joined_stages_give_what_their_parts_give(bundle, bundle_copy, images):
    joined = [name for name in Bundle(bundle).checksums if name.endswith("_stage.cpu.onnx")]
    assert len(joined) == 2
    index = (bundle_copy / "index.json").read_text()
    (bundle_copy / "index.json").write_text(index.replace("_stage.cpu", "_unused"))
    for name in joined:
        (bundle_copy / name).rename(bundle_copy / name.replace("_stage.cpu", "_unused"))
    with Classifier(bundle) as together, Classifier(bundle_copy) as apart:
        np.testing.assert_allclose(together.classify(images[:200]), apart.classify(images[:200]), atol=1e-4)
