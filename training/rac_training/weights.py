"""Putting a checkpoint's weights into a model, and writing ours."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.storage import write_file
from rac_training.checkpoints import read_state, unwrapped

_RECORD_KEY = "rac-edge"


class OtherHead(RacError):
    """The weights fit, but for the number of outputs."""

    def __init__(self, origin: str, outputs: int, wanted: int) -> None:
        super().__init__(f"the weights in {origin} are for {outputs} classes, and the model has {wanted}")
        self.outputs = outputs


class TrainingRecord(msgspec.Struct, frozen=True):
    """What rac-train stores beside the weights, so that calibration needs no flags."""

    model: str
    width: int
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    held_out: tuple[str, ...]
    """Fingerprints of the images kept out of training."""
    from_own_weights: bool = False
    """It started from the user's own model, which may have seen those images."""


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


def load_weights(model: nn.Module, path: Path, key: str | None = None, new_head: bool = False) -> None:
    wanted = {unwrapped(name) for name in model.state_dict() if not _is_a_count(name)}
    load_state(model, read_state(path, wanted, key), str(path), new_head)


def load_state(model: nn.Module, given: Mapping[str, Tensor], origin: str, new_head: bool) -> None:
    """Every weight must match by name and shape. With `new_head`, the outputs may be of another number."""
    wanted = {unwrapped(name): tensor for name, tensor in model.state_dict().items()}
    unlike = [name for name in wanted if name in given and given[name].shape != wanted[name].shape]
    last_layer = head_of(model)
    head = [n for n in unlike if n in last_layer and given[n].shape[1:] == wanted[n].shape[1:]]
    problems = {
        "missing": [name for name in wanted if name not in given and not _is_a_count(name)],
        "not in the model": [name for name in given if name not in wanted],
        "of another shape": [
            f"{name}: {list(given[name].shape)} for {list(wanted[name].shape)}"
            for name in unlike
            if name not in head
        ],
    }
    if found := [f"{len(names)} {kind} (such as {names[0]})" for kind, names in problems.items() if names]:
        raise RacError(f"the weights in {origin} do not fit the model: {'; '.join(found)}")
    if head and not new_head:
        raise OtherHead(origin, len(given[head[0]]), len(wanted[head[0]]))
    if head:
        log.info("%s starts afresh, for %d classes", head[0].rpartition(".")[0], len(wanted[head[0]]))
    kept = wanted | {name: tensor for name, tensor in given.items() if name not in head}
    model.load_state_dict({name: kept[unwrapped(name)] for name in model.state_dict()})


def head_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of the last layer that has a matrix or kernel."""
    named = {unwrapped(name): parameter for name, parameter in model.named_parameters()}
    layers = [name.rpartition(".")[0] for name, parameter in named.items() if parameter.ndim > 1]
    return {name: parameter for name, parameter in named.items() if [name.rpartition(".")[0]] == layers[-1:]}


def _is_a_count(name: str) -> bool:
    return name.endswith("num_batches_tracked")
