import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from rac_calibration.graph.capture import capture
from rac_calibration.run import Run, plan_of
from rac_export.cli import main
from rac_export.convert import onnx_parts
from rac_export.convert.precision import narrowed, quantise
from rac_export.convert.precision.half import to_half
from rac_export.convert.precision.survey import Range
from rac_export.convert.simplify import simplified
from rac_export.export import export
from rac_runtime import Classifier, RacError
from rac_runtime.engines.openvino import import_openvino
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import IMAGES, TensorSpec
from rac_training.models.normalise import Normalise
from tests.models import PIXELS, random_images, scrambled
from tests.support import STORED, contents, error_of, succeeds

FOLDERS = {"rac": "run_folder", "auto": "auto_folder", "compound": "compound_folder"}


@pytest.fixture(
    scope="module", params=[(policy, p) for policy in FOLDERS for p in ("fp16", "int8")], ids="-".join
)
def narrow(request, tmp_path_factory):
    policy, precision = request.param
    path = tmp_path_factory.mktemp(precision) / "bundle"
    succeeds(main, request.getfixturevalue(FOLDERS[policy]), "--precision", precision, "-o", path)
    return Bundle(path)


def test_nvidia_s_builder_builds_every_part(narrow, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    succeeds(main, narrow.path, "--engine", "trt", "--max-batch", 4, "-o", tmp_path / "trt")
    built = Bundle(tmp_path / "trt")
    assert built.manifest.precision == narrow.manifest.precision
    assert all(len(built.read(f"parts/{part.name}.engine")) > 1000 for part in built.manifest.parts)


def test_maps_cross_cuts_narrow_and_gates_stay_exact(narrow):
    plan, precision = narrow.manifest.plan, narrow.manifest.precision
    for name, spec in plan.tensors.items():
        kind = {"fp16": "float16", "int8": "int8"}[precision] if len(spec.shape) > 1 else "float32"
        assert name == IMAGES or spec.dtype == kind
    for part in plan.parts:
        model = onnx.load_from_string(narrow.read(f"parts/{part.name}.onnx"))
        onnx.checker.check_model(model, full_check=True)
        types = {tensor.data_type for tensor in model.graph.initializer}
        assert bool(types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8}) == plan.reads_maps(part)


def test_the_recheck_records_what_the_bundle_gives(narrow, images, caplog):
    with Classifier(narrow.path) as ours, Classifier(narrow.path, whole="fp32") as original:
        result, trunk = ours.classify(images), original.classify(images)
        assert (ours.precision, original.precision) == (narrow.manifest.precision, "fp32")
    assert ("may compute this fp16 bundle in fp32" in caplog.text) == (ours.precision == "fp16")
    figures = narrow.manifest.calibration.recheck.points["balanced"]
    assert 100 * (result.exit < len(narrow.manifest.plan.stages) - 1).mean() == pytest.approx(
        figures.early, abs=7
    )
    assert (result.label == trunk.label).mean() > 0.8


def test_a_precision_that_breaks_the_target_is_refused_with_its_figures(auto_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(quantise, "balanced_rounding", lambda rows: np.rint(rows / 110) * 110)
    monkeypatch.setattr("rac_export.checks.verifier._check_parts", lambda *_: None)
    message = error_of(main, auto_folder, "--precision", "int8", "-o", tmp_path / "out")
    assert (
        "in int8 breaks the" in message
        and "against the model's" in message
        and "limit is 3 points" in message
    )
    assert not list(tmp_path.iterdir())


def test_a_bundle_keeps_its_precision(bundle, run_folder, tmp_path):
    output = ["--precision", "int8", "-o", tmp_path / "out"]
    assert "rac-export RUN --precision int8" in error_of(main, bundle, "--val", tmp_path, *output)
    assert "fp32 only" in error_of(main, run_folder, "--engine", "torch", *output)


class Mobile(nn.Module):
    """Depthwise and signed maps, a squeeze-excite gate, padding, LayerNorm, a dead channel, a large head."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.stem = nn.Sequential(
            Normalise(PIXELS), nn.Conv2d(3, 16, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(16)
        )
        self.inner = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU(), nn.Conv2d(16, 16, 1), nn.ReLU6()
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(
            nn.Flatten(), nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 3)
        )
        self.inner[2].weight.data[0] = 0
        self.gain = gain

    def forward(self, images):
        x = self.stem(images) * self.gain
        y = nn.functional.pad(self.inner(x)[:, :, 1:], (0, 0, 0, 1))
        return self.head(torch.cat([x + y, y * self.gate(y)], 1))


def converted(model, precision):
    graph = capture(model, {IMAGES: TensorSpec(PIXELS.shape, "uint8")}, ["scores"])
    images, plan = random_images(64), plan_of([{"net": graph}], {}, {}, {})
    _, files = narrowed(plan, {"net": onnx_parts.to_onnx("net", graph)}, precision, images.numpy())
    protos = {name: ir.to_proto(model) for name, model in files.items()}
    return protos, images.numpy(), graph(images)[0].numpy()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("int8", 0.08)])
def test_other_kinds_of_layer_keep_their_scores_in_each_form(precision, tolerance):
    torch.manual_seed(0)
    files, images, expected = converted(scrambled(Mobile()), precision)
    for name, model in files.items():
        onnx.checker.check_model(model, full_check=True)
        options = onnxruntime.SessionOptions()
        if "cpu" not in name:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        (scores,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
            None, {IMAGES: images}
        )
        assert 0 < np.std(scores - expected) < tolerance * np.std(expected)


class Dense(nn.Module):
    """Joins maps that are never negative to maps that may be."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(Normalise(PIXELS), nn.Conv2d(3, 32, 3, padding=1), nn.ReLU())
        self.grown = nn.Conv2d(32, 32, 3, padding=1)
        self.head = nn.Sequential(nn.Conv2d(64, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, images):
        x = self.stem(images)
        return self.head(torch.cat([x, self.grown(x)], 1))


@pytest.mark.parametrize("build", [Dense, Mobile])
def test_openvino_keeps_the_scores_of_int8_maps_that_are_joined(build):
    torch.manual_seed(0)
    files, images, expected = converted(scrambled(build()), "int8")
    core = import_openvino().Core()
    model = core.read_model(files["parts/net.cpu.onnx"].SerializeToString(), b"")
    scores = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images)[0]
    assert np.std(scores - expected) < 0.08 * np.std(expected)


def test_a_sign_reaches_the_maps_that_an_earlier_part_sends_to_a_join():
    def part(text):
        return ir.from_onnx_text(f'<ir_version: 8, opset_import: ["" : 18]> part {text}')

    first = part(
        "(float x) => (float sent) { a = Relu(x) b = Relu(x) sent = MaxPool <kernel_shape = [2]> (a) }"
    )
    second = part("(float sent) => (float y) { b = Neg(sent) y = Concat <axis = 1> (sent, b) }")
    positive, negative = Range(), Range()
    negative.low = -1.0
    ranges = [dict.fromkeys(("a", "b", "sent"), positive), {"b": negative}]
    assert quantise.signed_tensors([first, second], ranges, {"sent"}) == [{"a", "sent"}, {"b"}]


def test_fp16_widens_a_map_that_is_read_after_the_last_weights():
    text = "(float[1, 2, 3, 3] sent) => (float[1, 18] y) { y = Flatten(sent) }"
    original = ir.from_onnx_text(f'<ir_version: 8, opset_import: ["" : 18]> part {text}')
    before, model = ir.to_proto(original), to_half(original, {"sent"})
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert [node.op_type for node in model.graph] == ["Cast", "Flatten"]
    assert ir.to_proto(original) == before


@pytest.mark.parametrize("guard", [torch.add, torch.clamp_min])
def test_an_epsilon_survives_export_and_fp16(guard):
    class Unit(nn.Module):
        def forward(self, x):
            return x / guard(x.abs(), 1e-12)

    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), Unit(), nn.Conv2d(4, 3, 6), nn.Flatten()
    files, _, _ = converted(nn.Sequential(Normalise(PIXELS), *layers).eval(), "fp16")
    constants = map(onnx.numpy_helper.to_array, files["parts/net.onnx"].graph.initializer)
    assert [c.item() for c in constants if c.size == 1 and c.dtype == np.float16] == [2**-14]


def test_a_recheck_keeps_the_bundle_s_engine(auto_folder, data, tmp_path):
    succeeds(main, auto_folder, "--engine", "openvino", "-o", tmp_path / "b")
    succeeds(main, tmp_path / "b", "--val", data / "test", "-o", tmp_path / "b")
    assert Bundle(tmp_path / "b").manifest.calibration.recheck.on == "the openvino engine in fp32"


def test_images_that_chose_anything_never_certify(auto_folder, tmp_path):
    run = Run.load(auto_folder)
    assert len(run.labels) - run.tuning == run.manifest.calibration.certifying_images < len(run.labels)
    assert len(run.samples) == 512
    assert not {image.tobytes() for image in run.samples} & {image.tobytes() for image in run.images}
    with pytest.raises(RacError, match="give --val"):
        export(replace(run, images=run.images[:9], labels=run.labels[:9]), tmp_path / "b", precision="int8")


def test_int8_ranges_do_not_depend_on_the_validation_images(tmp_path):
    run = Run.load(STORED / "version2" / "run")
    assert np.array_equal(run.samples, run.images[: run.tuning])
    darker = np.concatenate([run.samples, run.images[run.tuning :] // 8 * 7])
    for name, images in (("same", run.images), ("darker", darker)):
        export(replace(run, images=images), tmp_path / name, precision="int8")
    assert contents(tmp_path / "same" / "parts") == contents(tmp_path / "darker" / "parts")


def test_a_certificate_holds_only_where_it_was_earned(auto_folder, auto_bundle, tmp_path, caplog):
    def certified(bundle, engine):
        with Classifier(bundle, engine=engine) as classifier:
            return classifier.points["balanced"].certified

    output = succeeds(main, auto_folder, "--precision", "int8", "--engine", "openvino", "-o", tmp_path / "b")
    assert "The certificate holds for the openvino engine on the CPU, in int8" in output.stderr
    assert certified(tmp_path / "b", "openvino") and certified(auto_bundle, "openvino")
    assert "not certified" not in caplog.text
    assert not certified(tmp_path / "b", "onnx") and "not certified" in caplog.text


def test_fp16_on_a_cpu_is_never_called_certified(auto_folder, tmp_path):
    output = succeeds(main, auto_folder, "--precision", "fp16", "-o", tmp_path / "b").stderr
    assert "no point is certified" in output and output.count(" uncertified") == 3
    assert not any(point.certified for point in Bundle(tmp_path / "b").manifest.plan.points.values())


def test_fp16_is_refused_where_it_would_overflow():
    with pytest.raises(RacError, match=r"overflow in part net: values reach \d+,\d+"):
        converted(Mobile(gain=3e4).eval(), "fp16")


@pytest.mark.parametrize("sign", [1, -1])
def test_batch_norm_moves_ahead_of_pooling_only_where_that_changes_nothing(sign):
    layers = Normalise(PIXELS), nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.ReLU()
    model = scrambled(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model[3].weight.data.abs_()[0] *= sign
    graph = capture(model, {IMAGES: TensorSpec(PIXELS.shape, "uint8")}, ["scores"])
    images, simple = random_images(5), simplified(graph)
    torch.testing.assert_close(simple(images), graph(images))
    assert len(graph.nodes) - len(simple.nodes) == (sign > 0)


@given(arrays(np.float64, (3, 9), elements=st.floats(-127, 127)))
def test_balanced_rounding_keeps_each_kernel_s_sum(rows):
    rounded = quantise.balanced_rounding(rows)
    assert (rounded == np.rint(rounded)).all() and np.abs(rounded - rows).max() <= 1
    assert np.abs((rounded - rows).sum(1)).max() <= 0.5 + 1e-9


def test_a_lone_outlier_is_clipped_and_an_even_spread_is_not():
    random, even, tailed = np.random.default_rng(0), Range(), Range()
    even.add(random.uniform(0, 1, 1_000_000).astype(np.float32), 50)
    tailed.add(np.append(random.uniform(0, 1, 999_999), 3).astype(np.float32), 50)
    assert even.best_limit(127) > 0.97 and tailed.best_limit(127) < 2


def test_a_recheck_counts_each_image_once(data, tmp_path):
    for path in data.glob("test/*/00[0-3].png"):
        (folder := tmp_path / "val" / path.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(25):
            shutil.copy(path, folder / f"{path.stem} ({copy}).png")
    output = succeeds(main, STORED / "version3" / "bundle", "--val", tmp_path / "val", "-o", tmp_path / "out")
    manifest = Bundle(tmp_path / "out").manifest
    assert "Left out 960 images" in output.stderr and manifest.calibration.recheck.images == 40
    assert not manifest.plan.points["balanced"].certified


def test_a_recheck_never_certifies_on_images_that_trained_or_tuned(auto_bundle, data, tmp_path):
    output = ["-o", tmp_path / "out"]
    assert "images were used in training or tuning" in error_of(
        main, auto_bundle, "--val", data / "train", *output
    )
    assert (
        "Left out 200 images that were used"
        in succeeds(main, auto_bundle, "--val", data / "test", *output).stderr
    )
    assert Bundle(tmp_path / "out").manifest.calibration.recheck.images == 800
    assert "were used in training" in error_of(main, tmp_path / "out", "--val", data / "train", *output)
