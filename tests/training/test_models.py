"""Each way of naming a model gives that model, and the preprocessing that it carries."""

import io
import sys
import zipfile

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

from rac_benchmarks.demo import write_images
from rac_runtime import Preprocessing, RacError
from rac_training.cli import main
from rac_training.models.building import build_model, names_no_file
from rac_training.models.normalise import Normalise
from rac_training.models.weights import load_weights, read_record
from rac_training.models.zoos import carried_preprocessing, may_rescale_input, settle_input_rescaling
from rac_training.options import complete, known_pixels
from tests.models import SmallNet, random_images, scrambled, trunk_of
from tests.support import error_of, succeeds


@pytest.mark.parametrize("name", ["timm:mobilenetv3_small_050.lamb_in1k", "torchvision:MobileNet_V3_Small"])
def test_a_zoo_s_model_sees_the_pixels_that_its_own_transform_gives(name):
    model = build_model(name, 7)
    theirs = (
        timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        if name.startswith("timm")
        else torchvision.models.MobileNet_V3_Small_Weights.DEFAULT.transforms()
    )
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 36, 3), np.uint8)).resize(
        (960, 640)
    )
    pixels = complete(carried_preprocessing(model))
    ours = Normalise(pixels)(torch.tensor(pixels.prepare(photo))[None])
    torch.testing.assert_close(ours[0], theirs(photo), atol=0.02, rtol=0)
    assert model.eval()(ours).shape == (1, 7)


def test_options_replace_what_a_model_carries():
    carried = carried_preprocessing(build_model("timm:test_resnet", 2))
    assert complete(known_pixels({"height": 64, "width": 64}, None, carried)).crop == carried["crop"] < 1
    own = {"height": 64, "width": 64, "mean": (0.5,), "std": (0.5,)}
    assert complete(known_pixels(own, None, carried)) == Preprocessing(**own)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("timm:resnet_18", "the nearest are resnet18"),
        ("torchvision:mobilenetv2", "the nearest are mobilenet_v2"),
        ("torchvision:resnet18.V9", "V9"),
        ("resnet50", "give timm:NAME"),
        ("nowhere.pt2", "no model file"),
    ],
)
def test_an_unknown_model_is_named(name, cause):
    with pytest.raises(RacError, match=cause):
        build_model(name, 2)


def test_a_builder_in_a_file_imports_its_neighbours_and_brings_a_timm_model_s_preprocessing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_settings.py").write_text("NAME = 'test_resnet'")
    (tmp_path / "my net.py").write_text(
        "import timm, my_settings\nbuild = lambda: timm.create_model(my_settings.NAME)"
    )
    model = build_model(f"{tmp_path / 'my net.py'}:build", None)
    assert carried_preprocessing(model)["height"] == timm.get_pretrained_cfg("test_resnet").input_size[1]


def test_only_plain_names_are_taken_from_weights():
    assert all(map(names_no_file, ["vgg16", "timm:resnet18.a1_in1k", "torchvision:vgg11"]))
    assert not any(map(names_no_file, ["a.py:b", "os:abort", "a.pt2", "timm:local-dir:x", "timm:hf-hub:a/b"]))


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "data", per_class=4)
    return ["--data", tmp_path / "data", "--epochs", 1, "-o", tmp_path / "w.safetensors"]


def test_fine_tuning_keeps_a_zoo_s_weights_and_records_its_preprocessing(photos, tmp_path, monkeypatch):
    """torchvision finds these weights in its cache, so nothing is downloaded."""
    source, cache = torchvision.models.shufflenet_v2_x0_5(), tmp_path / "hub" / "checkpoints"
    cache.mkdir(parents=True)
    name = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url.rpartition("/")[2]
    torch.save(source.state_dict(), cache / name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    succeeds(main, "--model", "torchvision:shufflenet_v2_x0_5", "--size", 32, *photos)
    record, tuned = read_record(photos[-1]), torchvision.models.shufflenet_v2_x0_5(num_classes=10)
    load_weights(tuned, photos[-1])
    assert 0 < (tuned.conv1[0].weight - source.conv1[0].weight).abs().max() < 1e-3
    assert record.preprocessing == Preprocessing(32, 32, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.875)
    assert len(record.classes) == len(record.held_out) == 10


def test_a_checkpoint_with_other_classes_is_fine_tuned_with_a_new_head(photos, tmp_path):
    source = timm.create_model("test_resnet", num_classes=3)
    torch.save(source.state_dict(), tmp_path / "start.pth")
    succeeds(main, "--model", "timm:test_resnet", "--weights", tmp_path / "start.pth", "--size", 32, *photos)
    load_weights(tuned := timm.create_model("test_resnet", num_classes=10), photos[-1])
    assert (tuned.conv1[0].weight - source.conv1[0].weight).abs().max() < 1e-3


def exported(model, path, batch=1, **options):
    torch.export.save(torch.export.export(model, (torch.zeros(batch, 3, 32, 32),), **options), path)
    return str(path)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: scrambled(SmallNet()), {}),
        (lambda: scrambled(SmallNet()), {"batch": 4}),
        (lambda: scrambled(SmallNet()), {"batch": 2, "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}),
        (lambda: timm.create_model("test_vit", num_classes=10, img_size=32).eval(), {}),
    ],
)
def test_a_pt2_file_takes_any_batch_and_knows_its_size(tmp_path, build, options):
    model = build()
    loaded = build_model(exported(model, tmp_path / "model.pt2", **options), None)
    pixels = complete(carried_preprocessing(loaded) | {"mean": (0.5,) * 3, "std": (0.3,) * 3})
    images = random_images(5, preprocessing=pixels)
    (logits,) = trunk_of(loaded, 10, pixels).graph(images)
    torch.testing.assert_close(logits, model(Normalise(pixels)(images)), atol=1e-4, rtol=1e-4)


def test_a_pt2_file_is_fine_tuned(photos, tmp_path):
    name = exported(source := SmallNet().eval(), tmp_path / "model.pt2")
    assert "give --mean, --std" in error_of(main, "--model", name, *photos)
    succeeds(main, "--model", name, "--mean", ".5,.5,.5", "--std", ".3,.3,.3", *photos)
    load_weights(tuned := SmallNet(), photos[-1])
    assert 0 < (tuned.grow.weight - source.grow.weight).abs().max() < 1e-3


def test_a_pt2_file_from_training_mode_or_cut_short_is_refused(tmp_path):
    name = exported(SmallNet(), tmp_path / "model.pt2", batch=2)
    with pytest.raises(RacError, match="exported in training mode"):
        build_model(name, None)
    (tmp_path / "model.pt2").write_bytes((tmp_path / "model.pt2").read_bytes()[:5000])
    with pytest.raises(RacError, match=r"not a model from torch\.export\.save"):
        build_model(name, None)


def test_a_pt2_file_s_pickles_never_run(tmp_path):
    class Calls:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save(Calls(), payload := io.BytesIO())
    name = exported(nn.Conv2d(3, 2, 32), tmp_path / "model.pt2")

    def changed(change):
        with zipfile.ZipFile(name) as source, zipfile.ZipFile(tmp_path / "changed.pt2", "w") as copy:
            for entry in source.namelist():
                copy.writestr(entry, change(entry, source.read(entry)))
        return str(tmp_path / "changed.pt2")

    build_model(changed(lambda entry, content: payload.getvalue() if "sample" in entry else content), None)
    with pytest.raises(RacError, match="pickled objects"):
        build_model(changed(lambda _, content: content.replace(b'pickle": false', b'pickle": true')), None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "as_model", "as_weights"),
    [
        ("net.onnx", "is an ONNX file: give the PyTorch model", "is an ONNX file: give the PyTorch weights"),
        ("frozen.pt2", "is a TorchScript file.*as --weights", "frozen TorchScript"),
        ("exported.pt", r"rename it to end in \.pt2", "give it as --model"),
        ("state.pt2", "is a checkpoint.*as --weights", "do not fit the model"),
        ("net.py", r"net\.py:build", "not a safetensors file"),
    ],
)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, name, as_model, as_weights):
    model = nn.Conv2d(3, 2, 32).eval()
    write = {
        "net.onnx": lambda path: onnx.save(onnx.helper.make_model(onnx.GraphProto()), path),
        "frozen.pt2": lambda path: torch.jit.freeze(torch.jit.script(model)).save(path),
        "exported.pt": lambda path: exported(model, path),
        "state.pt2": lambda path: torch.save(model.state_dict(), path),
        "net.py": lambda path: path.write_text("build = None"),
    }
    write[name](tmp_path / name)
    with pytest.raises(RacError, match=as_model):
        build_model(str(tmp_path / name), 2)
    with pytest.raises(RacError, match=as_weights):
        load_weights(SmallNet(), tmp_path / name)


@pytest.mark.parametrize(("name", "rescaled"), [("googlenet", False), ("inception_v3", True)])
def test_googlenet_and_inception_compute_as_they_were_trained(tmp_path, name, rescaled):
    torch.manual_seed(0)
    source = torchvision.models.get_model(name, num_classes=3, transform_input=rescaled, init_weights=False)
    stem, images = next(source.children()), torch.randn(4, 3, 75, 75)
    stem.bn.momentum = 1
    stem(source._transform_input(images))
    torch.save(source.state_dict(), tmp_path / "w.pt")
    load_weights(model := build_model(f"torchvision:{name}", 3), tmp_path / "w.pt")
    assert may_rescale_input(f"torchvision:{name}")
    assert not may_rescale_input(f"torchvision:{name}.IMAGENET1K_V1")
    settle_input_rescaling(model, torch.randn_like(images))
    assert model.transform_input == rescaled
    assert torch.equal(model.eval()(images), source.eval()(images))
