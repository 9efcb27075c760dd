import argparse
import os
import pickle
import re
from collections import deque
from copy import deepcopy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from rac_runtime import RacError
from rac_training.models.pickles import read_pickled
from rac_training.models.weights import load_weights
from tests.models import Block, SmallNet, scrambled


@pytest.fixture
def state():
    return {
        name: t.half() if t.is_floating_point() else t
        for name, t in scrambled(SmallNet()).state_dict().items()
    }


class AttributeDict(dict):
    class Nested:
        pass


ONE = torch.ones(1)
SETTINGS = {
    "args": argparse.Namespace(lr=0.1, data=Path("photos")),
    "spectrum": torch.ones(2, dtype=torch.complex64),
    "recent": deque([1.0]),
    "metric": np.float64(91.2),
    "history": np.arange(3),
    "hyper_parameters": AttributeDict(epochs=3, schedule=AttributeDict.Nested(), stages={"fit"}),
}


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def zeroed(state):
    return {name: 0 * tensor for name, tensor in state.items()}


def lightning(state):
    tensors = under("backbone._orig_mod.", state) | under("ema.module.", zeroed(state)) | {"loss.weight": ONE}
    return {"state_dict": tensors, "optimizer_states": [{"state": {0: {"exp_avg": ONE}}}], **SETTINGS}


def module_with(state):
    (model := SmallNet().half()).load_state_dict(state)
    return model


def counted(state):
    """As thop and torchstat leave it."""
    counters = {"total_ops": ONE.double(), "total_params": ONE.double(), "input_shape": torch.ones(3).int()}
    layers = [name for name, _ in SmallNet().named_modules()]
    return state | {f"{layer}.{name}".lstrip("."): t for layer in layers for name, t in counters.items()}


def in_parts(state):
    parts = {}
    for name, tensor in state.items():
        part, _, rest = name.partition(".")
        parts.setdefault(part, {})[rest] = tensor
    return parts


WRAPPER = {
    "mean": torch.ones(1, 3, 1, 1),
    "criterion.weight": torch.ones(10),
    "aux.weight": torch.ones(10, 8),
}


def save_as_on_a_gpu(state, path):
    with mock.patch("torch.serialization.location_tag", lambda _: "cuda:3"):
        torch.save(state, path)
    assert b"cuda:3" in path.read_bytes()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.safetensors", safetensors.torch.save_file),
        ("w.pt", torch.save),
        (
            "w.th",
            lambda s, p: torch.save({"best": 9.5, "state_dict": {f"module.{k}": v for k, v in s.items()}}, p),
        ),
        ("w.pth", lambda s, p: torch.save({k: v for k, v in s.items() if "tracked" not in k}, p)),
        ("old.pth", lambda s, p: torch.save({"net": s, **SETTINGS}, p, _use_new_zipfile_serialization=False)),
        (
            "w.bin",
            lambda s, p: torch.save({k.replace(".", "._orig_mod.module.", 1): v for k, v in s.items()}, p),
        ),
        ("ema.pt", lambda s, p: torch.save({"model_ema": under("module.", s) | {"n_averaged": ONE}}, p)),
        ("both.pt", lambda s, p: torch.save({"state_dict_ema": zeroed(s), "state_dict": s, **SETTINGS}, p)),
        (
            "nested.pt",
            lambda s, p: torch.save({"states": {"classifier": s, "optimiser": {0: {"m": ONE}}}}, p),
        ),
        ("epoch=3.ckpt", lambda s, p: torch.save(lightning(s), p)),
        ("gpu.pt", save_as_on_a_gpu),
        ("safetensors.bin", safetensors.torch.save_file),
        ("counted.pt", lambda s, p: torch.save(counted(s), p)),
        ("parts.pt", lambda s, p: torch.save(in_parts(s) | {"epoch": ONE}, p)),
        ("tuple.pt", lambda s, p: torch.save((3, s, {"state": {0: {"step": ONE}}}), p)),
        ("wrapper.pt", lambda s, p: torch.save(under("net.", s) | WRAPPER, p)),
        ("subclass.pt", lambda s, p: torch.save(s | WRAPPER, p)),
        ("shadows.pt", lambda s, p: torch.save(s | {f"{k}_ema": v for k, v in zeroed(s).items()}, p)),
        ("swa.pt", lambda s, p: torch.save(s | AveragedModel(module_with(zeroed(s))).state_dict(), p)),
        ("cinema.pt", lambda s, p: torch.save({"swa": zeroed(s), "cinema": s}, p)),
        ("twice.pt", lambda s, p: torch.save({"last": s, "best": deepcopy(s)}, p)),
        ("new.pt", lambda s, p: torch.save(lightning(s), p, pickle_protocol=5)),
        ("module.pt", lambda s, p: torch.save(nn.DataParallel(module_with(s)), p)),
        ("old module.pt", lambda s, p: torch.save(module_with(s), p, _use_new_zipfile_serialization=False)),
        ("best.pt", lambda s, p: torch.save({"ema": module_with(zeroed(s)), "model": module_with(s)}, p)),
        ("learner.pkl", lambda s, p: torch.save(argparse.Namespace(model=module_with(s), **SETTINGS), p)),
        ("untrained.pt", lambda s, p: torch.save({"model": SmallNet(), "trained": s}, p)),
        ("fx.pt", lambda s, p: torch.save(torch.fx.symbolic_trace(module_with(s)), p)),
        ("scripted.pt", lambda s, p: torch.jit.script(module_with(s)).save(p)),
    ],
)
def test_checkpoints_load_as_people_save_them(state, tmp_path, name, save):
    save(state, tmp_path / name)
    model = SmallNet()
    load_weights(model, tmp_path / name)
    torch.testing.assert_close(dict(model.state_dict()), state, check_dtype=False, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s.pop("grow.bias"), r"1 missing \(such as grow.bias\)"),
        (lambda s: s.update(under("blocks.2.", Block(16, 16).state_dict())), r"\(such as blocks.2.first"),
        (lambda s: s.update({"blocks.0.first.0.bias": torch.ones(8)}), "1 not in the model"),
        (lambda s: s.update({"blocks.0.gamma": ONE}), "1 not in the model"),
        (lambda s: s.update({"grow2.weight": s["grow.weight"]}), "1 not in the model"),
        (lambda s: s.update({"grow.lora_A": torch.ones(2, 16)}), "1 not in the model"),
        (lambda s: s.update({"grow.mask": s["grow.weight"]}), "1 not in the model"),
        (lambda s: s.update({"grow.weight_orig": s.pop("grow.weight")}), "1 missing"),
        (lambda s: s.update({"grow.weight": s["grow.weight"].char()}), "quantised or sparse"),
        (lambda s: s.update({"grow.weight": s["grow.weight"].to_sparse()}), "quantised or sparse"),
        (lambda s: s.update({"grow.bias": torch.zeros(3)}), r"grow.bias: \[3\] for \[8\]"),
        (lambda s: s.update({"head.1.bias": ONE.repeat(7)}), "are for 7 classes, and the model has 10"),
    ],
)
def test_weights_that_do_not_fit_are_refused(state, tmp_path, change, cause):
    change(state)
    torch.save(state, tmp_path / "w.pt")
    with pytest.raises(RacError, match=cause):
        load_weights(SmallNet(), tmp_path / "w.pt")


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_a_truncated_file_is_refused(state, tmp_path, name):
    (torch.save if name == "w.pt" else safetensors.torch.save_file)(state, tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:9000])
    with pytest.raises(RacError, match="not a safetensors file or a saved state_dict"):
        load_weights(SmallNet(), tmp_path / name)


def test_one_of_several_sets_of_weights_is_chosen_by_its_key(state, tmp_path):
    torch.save({"teacher": zeroed(state), "student": state}, tmp_path / "w.pt")
    model = SmallNet()
    with pytest.raises(RacError, match="give --weights-key, as one of teacher, student"):
        load_weights(model, tmp_path / "w.pt")
    with pytest.raises(RacError, match="no weights under the key pupil"):
        load_weights(model, tmp_path / "w.pt", "pupil")
    load_weights(model, tmp_path / "w.pt", "teacher")
    assert not any(parameter.any() for parameter in model.parameters())


def test_a_layer_that_lightning_held_beside_the_model_is_not_dropped(state, tmp_path):
    torch.save(
        {"state_dict": under("model.", state) | {"probe.weight": torch.ones(2, 10)}}, tmp_path / "w.ckpt"
    )
    with pytest.raises(
        RacError, match=r"probe\.weight takes the model's outputs further.*--weights-key state_dict.model"
    ):
        load_weights(SmallNet(), tmp_path / "w.ckpt")
    load_weights(SmallNet(), tmp_path / "w.ckpt", "state_dict.model")


@pytest.mark.parametrize("other", ["criterion", "discriminator", "loss_fn"])
def test_a_layer_that_only_trains_is_no_part_of_the_model(state, tmp_path, other):
    torch.save({"model": state, other: {"0.weight": torch.ones(32, 10)}}, tmp_path / "w.pt")
    load_weights(model := SmallNet(), tmp_path / "w.pt")
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, Path.touch])
def test_pickled_code_never_runs(state, tmp_path, function, zipped):
    checkpoint = {"model": state, "hook": Calls(function, (tmp_path / "ran",))}
    torch.save(checkpoint, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    load_weights(SmallNet(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_reading_imports_nothing(state, tmp_path, monkeypatch):
    (tmp_path / "user_settings.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(
        {"model": state, "args": argparse.Namespace()},
        path := tmp_path / "w.pt",
        _use_new_zipfile_serialization=False,
    )
    path.write_bytes(path.read_bytes().replace(b"argparse\n", b"user_settings\n"))
    load_weights(SmallNet(), path)


@settings(max_examples=25)
@given(
    st.sampled_from([torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.int16, torch.bool]),
    st.lists(st.integers(0, 4), max_size=3),
    st.integers(2, pickle.HIGHEST_PROTOCOL),
    st.booleans(),
)
def test_views_of_any_type_are_read_as_they_were_saved(tmp_path_factory, dtype, shape, protocol, zipped):
    whole = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    saved = {"whole": nn.Parameter(whole, False), "row": whole[1], "turned": whole[1:].transpose(0, -1)}
    path = tmp_path_factory.mktemp("views") / "w.pt"
    torch.save(saved, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_pickled(path).tensors, saved, atol=0, rtol=0)


def test_a_changed_byte_is_noticed_where_the_file_has_checksums(state, tmp_path):
    torch.save(state, path := tmp_path / "w.pt")
    bias = state["grow.bias"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(bias, bias[::-1]))
    with pytest.raises(RacError, match="CRC"):
        load_weights(SmallNet(), path)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(state, path)
    load_weights(SmallNet(), path)


def pruned(model):
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.5)
    prune.l1_unstructured(model.grow, "bias", 0.5)
    return model


@pytest.mark.parametrize(
    ("save", "build"),
    [
        (lambda model: model, SmallNet),
        (lambda model: under("model.", model.state_dict()), SmallNet),
        (lambda model: model.state_dict(), lambda: pruned(SmallNet())),
        (
            lambda model: {
                name.removesuffix("_orig").replace("weight_mask", "mask"): tensor
                for name, tensor in model.state_dict().items()
            },
            SmallNet,
        ),
    ],
)
def test_a_pruned_checkpoint_computes_what_the_pruned_model_did(tmp_path, save, build):
    source, images = pruned(scrambled(SmallNet())), torch.randn(2, 3, 8, 8)
    torch.save(save(source), tmp_path / "w.pt")
    load_weights(model := build().eval(), tmp_path / "w.pt")
    torch.testing.assert_close(model(images), source(images), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("build", "old", "new"),
    [
        (lambda: torchvision.models.DenseNet(4, (2, 1), 8), r"(layer\d\.(?:norm|conv))(\d)", r"\1.\2"),
        (
            lambda: torchvision.models.VisionTransformer(8, 4, 1, 1, 4, 4),
            r"mlp\.(\d)",
            lambda match: "mlp.linear_" + {"0": "1", "3": "2"}[match[1]],
        ),
        (lambda: torchvision.models.MNASNet(0.1, 2), "^", "module."),
    ],
)
def test_torchvision_s_older_names_and_versioned_layers_load(tmp_path, build, old, new):
    state = dict(build().state_dict())
    torch.save(renamed := {re.sub(old, new, name): t for name, t in state.items()}, tmp_path / "w.pth")
    assert renamed.keys() != state.keys()
    load_weights(model := build(), tmp_path / "w.pth")
    torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)


def test_what_is_passed_over_is_reported_in_one_line(state, tmp_path, caplog):
    torch.save({"state_dict": under("net.", state) | WRAPPER, "ema": state}, tmp_path / "w.pt")
    load_weights(SmallNet(), tmp_path / "w.pt")
    (line,) = caplog.messages
    assert "from the key state_dict.net of" in line
    assert line.endswith(f"1 in state_dict.criterion, 1 in state_dict.aux, {len(state)} in ema")


def test_an_averaged_copy_that_differs_only_by_its_wrapper_can_be_chosen(state, tmp_path):
    torch.save(zeroed(state) | under("module.", state), tmp_path / "w.pt")
    load_weights(model := SmallNet(), tmp_path / "w.pt", "module")
    assert torch.equal(model.grow.weight, state["grow.weight"].float())
