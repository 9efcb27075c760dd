import argparse
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from rac_runtime import RacError
from rac_training.weights import load_weights
from tests.models import SmallNet, scrambled


@pytest.fixture
def state():
    return {
        name: t.half() if t.is_floating_point() else t
        for name, t in scrambled(SmallNet()).state_dict().items()
    }


class AttributeDict(dict):
    pass


ONE = torch.ones(1)
SETTINGS = {
    "args": argparse.Namespace(lr=0.1, data=Path("photos")),
    "recent": deque([1.0]),
    "metric": np.float64(91.2),
    "history": np.arange(3),
    "hyper_parameters": AttributeDict(epochs=3),
}


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def zeroed(state):
    return {name: 0 * tensor for name, tensor in state.items()}


def lightning(state):
    tensors = under("backbone._orig_mod.", state) | under("ema.module.", zeroed(state)) | {"loss.weight": ONE}
    return {"state_dict": tensors, "optimizer_states": [{"state": {0: {"exp_avg": ONE}}}], **SETTINGS}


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
        (lambda s: s.update(extra=torch.zeros(1)), "1 not in the model"),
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
    with pytest.raises(RacError, match=r"1 not in the model \(such as probe.weight"):
        load_weights(SmallNet(), tmp_path / "w.ckpt")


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
    with suppress(RacError):
        load_weights(SmallNet(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_a_pickled_model_is_refused_with_the_way_to_save_it(tmp_path):
    torch.save(nn.Sequential(nn.Linear(2, 2)), tmp_path / "w.pt")
    with pytest.raises(RacError, match=r"save model.state_dict\(\)"):
        load_weights(nn.Sequential(nn.Linear(2, 2)), tmp_path / "w.pt")
