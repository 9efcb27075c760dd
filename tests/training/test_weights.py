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
        (lambda s: s.update(code=nn.ReLU()), "pickled code"),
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
