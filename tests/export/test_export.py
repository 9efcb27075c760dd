import shutil

import onnx
import onnx_ir as ir
import pytest

from rac_export.checks.agreement import check_decisions
from rac_export.cli import main
from rac_export.convert import onnx_parts
from rac_runtime import Classifier, RacError
from rac_runtime.engines.base import Placement
from rac_runtime.engines.tensorrt import TensorRtEngine
from rac_runtime.format.bundle import Bundle
from tests.support import contents, error_of, succeeds


def test_each_part_is_a_valid_file_of_its_own_with_a_dynamic_batch(bundle):
    manifest = Bundle(bundle).manifest
    names = [f"{kind}{i}" for kind, count in (("bank", 3), ("gate", 2), ("segment", 4)) for i in range(count)]
    files = (path.stem for path in (bundle / "parts").glob("*.onnx"))
    assert sorted(name for name in files if not name.endswith(".cpu")) == [*names, "whole"]
    for part in manifest.parts:
        model = onnx.load(bundle / "parts" / f"{part.name}.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert [opset.version for opset in model.opset_import] == [18]
        for value in (*model.graph.input, *model.graph.output):
            assert value.name == "delta" or value.type.tensor_type.shape.dim[0].dim_param == "batch"


def test_stored_files_hold_no_path_from_this_machine(bundle, run_folder, work, request):
    for content in (*contents(bundle).values(), *contents(run_folder).values()):
        for trace in (str(work), str(request.config.rootpath), "site-packages"):
            assert trace.encode() not in content


def test_the_reference_is_what_the_bundle_gives(bundle):
    images, expected = Bundle(bundle).reference()
    with Classifier(bundle) as classifier:
        assert classifier.classify(images).same_decision(expected).tolist() == [True] * 16


def test_a_part_that_disagrees_fails_the_export_and_keeps_the_old_bundle(
    run_folder, bundle, bundle_copy, monkeypatch
):
    def slightly_wrong(name, graph):
        model = ir.load(bundle / "parts" / f"{name}.onnx")
        if name == "bank1":
            weights = max(model.graph.initializers.values(), key=lambda value: value.const_value.size)
            weights.const_value = ir.tensor(weights.const_value.numpy() * 1.02)
        return model

    monkeypatch.setattr(onnx_parts, "to_onnx", slightly_wrong)
    assert "disagrees with PyTorch in part bank1" in error_of(main, run_folder, "-o", bundle_copy)
    assert contents(bundle_copy) == contents(bundle)


def test_one_tie_is_allowed_and_two_are_not(expected):
    flipped = expected.decided.copy()
    flipped[0] ^= True
    check_decisions(expected._replace(decided=flipped), expected, "it", "PyTorch")
    flipped[1] ^= True
    with pytest.raises(RacError, match="on 2 of 1000"):
        check_decisions(expected._replace(decided=flipped), expected, "it", "PyTorch")


def test_bad_input_gets_one_line(run_folder, bundle, tmp_path):
    output = ["-o", tmp_path / "out"]
    assert "no folder" in error_of(main, tmp_path / "nowhere", *output)
    assert "a bundle already" in error_of(main, bundle, *output)
    assert "fp32" in error_of(main, run_folder, "--precision", "int4", *output)
    assert "is not a bundle" in error_of(main, run_folder, "-o", run_folder)
    damaged = shutil.copytree(run_folder, tmp_path / "run")
    (damaged / "parts/bank0.safetensors").write_bytes(b"")
    assert "bank0.safetensors does not match" in error_of(main, damaged, *output)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_torch_engine_s_parts_are_the_run_s(run, run_folder, bundle, images, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_parts, "to_onnx", lambda name, _: ir.load(bundle / "parts" / f"{name}.onnx"))
    succeeds(main, run_folder, "--engine", "torch", "-o", tmp_path / "out")
    stored = Bundle(tmp_path / "out")
    assert stored.manifest.engine == "torch"
    with Classifier(stored.path, engine="torch", max_batch=8) as classifier:
        assert classifier.classify(images[:50]).same_decision(run.decide(images[:50])).all()


@pytest.fixture(scope="module")
def trt_bundle(bundle, tmp_path_factory):
    pytest.importorskip("tensorrt_rtx")
    path = tmp_path_factory.mktemp("trt") / "bundle"
    succeeds(main, bundle, "--engine", "trt", "--max-batch", 8, "-o", path)
    return path


def test_nvidia_s_builder_builds_every_part(trt_bundle, images, expected):
    stored = Bundle(trt_bundle)
    engines = {stored.read(f"parts/{part.name}.engine") for part in stored.manifest.parts}
    assert len(engines) == 10
    assert min(map(len, engines)) > 1000
    assert (stored.manifest.engine, stored.manifest.tensorrt.max_batch) == ("trt", 8)
    with Classifier(trt_bundle, "cpu") as classifier:
        assert classifier.classify(images).same_decision(expected).mean() >= 0.999
    with pytest.raises(RacError, match="from 1 to 8"):
        Classifier(trt_bundle, "cuda", max_batch=9)


@pytest.mark.parametrize("name", ["auto_bundle", "compound_bundle"])
def test_nvidia_s_builder_builds_the_other_policies_parts(name, request, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    succeeds(main, request.getfixturevalue(name), "--engine", "trt", "--max-batch", 8, "-o", tmp_path / "trt")
    stored = Bundle(tmp_path / "trt")
    assert all(len(stored.read(f"parts/{part.name}.engine")) > 1000 for part in stored.manifest.parts)


@pytest.mark.no_gpu
def test_engines_that_are_absent_or_do_not_load_give_the_rebuild_command(bundle, trt_bundle):
    for stored in map(Bundle, (bundle, trt_bundle)):
        with pytest.raises(RacError, match=r"rac-export .* --engine trt"):
            TensorRtEngine(stored, stored.manifest.plan.parts[0], Placement(stream=1))
