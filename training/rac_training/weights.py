"""Reading checkpoints without running code from them, and writing ours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import summary
from rac_runtime.storage import write_file

_RECORD_KEY = "rac-edge"
_WRAPPERS = ("module", "_orig_mod")


class TrainingRecord(msgspec.Struct, frozen=True):
    """What rac-train stores beside the weights, so that calibration needs no flags."""

    model: str
    width: int
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    held_out: tuple[str, ...]
    """Fingerprints of the images kept out of training."""


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    copies = {n: t.detach().cpu().clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def save_weights(path: Path, model: nn.Module, record: TrainingRecord) -> None:
    write_file(path, tensor_bytes(model.state_dict(), {_RECORD_KEY: msgspec.json.encode(record).decode()}))


def read_metadata(path: Path) -> dict[str, str]:
    """Empty for anything but a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError:
        return {}


def read_record(path: Path) -> TrainingRecord | None:
    if not path.is_file():
        raise RacError(f"there is no weights file {path}")
    text = read_metadata(path).get(_RECORD_KEY)
    try:
        return None if text is None else msgspec.json.decode(text, type=TrainingRecord)
    except msgspec.DecodeError as error:
        raise RacError(f"the training record in {path} is damaged: {error}") from error


def load_weights(model: nn.Module, path: Path) -> None:
    """Every weight must match by name and shape."""
    given = {_unwrapped(name): tensor for name, tensor in _read_state(path).items()}
    wanted = {_unwrapped(name): tensor for name, tensor in model.state_dict().items()}
    missing = [name for name in wanted if name not in given and not name.endswith("num_batches_tracked")]
    problems = {
        "missing": missing,
        "not in the model": [name for name in given if name not in wanted],
        "of another shape": [
            f"{name}: {list(given[name].shape)} for {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    if found := [f"{len(names)} {kind} (such as {names[0]})" for kind, names in problems.items() if names]:
        raise RacError(f"the weights in {path} do not fit the model: {'; '.join(found)}")
    model.load_state_dict({n: given.get(_unwrapped(n), t) for n, t in model.state_dict().items()})


def _read_state(path: Path) -> Mapping[str, Tensor]:
    state: Any
    try:
        if path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # the unpickler raises whatever a damaged file leads it to
        cause = (
            summary(error) if isinstance(error, SafetensorError) else "it is damaged or holds pickled code"
        )
        raise RacError(f"{path} is not a safetensors file or a saved state_dict: {cause}") from error
    for key in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise RacError(f"{path} holds no state_dict")
    return state


def _unwrapped(name: str) -> str:
    return ".".join(word for word in str(name).split(".") if word not in _WRAPPERS)
