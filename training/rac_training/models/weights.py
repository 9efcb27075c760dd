"""Putting a checkpoint's weights into a model, and writing ours."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.format.storage import write_file
from rac_training.models.checkpoints import UNPRUNED, find_state, is_averaged, plain_names
from rac_training.models.pickles import State

_RECORD_KEY = "rac-edge"
_ONLY_TRAINS = re.compile("loss|criterion|discrim", re.IGNORECASE)
_LEARNT = re.compile(r"weight|bias|gamma|beta|alpha|scale|gain|running_|\bp\b")
_COUNTER_SIZE = 4  # some profilers keep each layer's shape
_GROUPS_IN_A_LINE = 6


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
    wanted = {name: tensor for name, tensor in _state_of(model).items() if not _is_a_count(name)}
    found = find_state(path, wanted, key)
    prefix = f"{found.key}." if found.key else ""
    spare = {prefix + name: found.state[name] for name in load_state(model, found.state, str(path), new_head)}
    layers = spare | {name: t for name, t in found.rest.items() if not name.endswith(tuple(wanted))}
    layers = {name: tensor for name, tensor in layers.items() if name.endswith(".weight") and tensor.ndim > 1}
    outputs = {len(parameter) for parameter in head_of(model).values() if parameter.ndim > 1}
    # A key says that the model is all there is under it.
    suspects = (name for name in layers if not _ONLY_TRAINS.search(name) and (not key or name in spare))
    on_top = [name for name in suspects if layers[name].ndim == 2 and layers[name].shape[1] in outputs]
    if on_top and not new_head:
        settle = f", or --weights-key {found.key} to do without it" * (on_top[0] not in spare)
        raise RacError(
            f"in {path}, {on_top[0]} takes the model's outputs further: "
            f"give a builder with that layer too{settle}"
        )
    if unused := [*spare, *found.rest]:
        log.log(
            logging.WARNING if layers else logging.INFO,  # the model may have been meant to have them
            "Loaded every weight from %s, and passed over the other tensors: %s",
            f"the key {found.key} of {path}" if found.key else path,
            _in_groups(unused, prefix),
        )


def load_state(model: nn.Module, state: Mapping[str, Tensor], origin: str, new_head: bool) -> list[str]:
    """Every weight must match by name and shape. With `new_head`, the outputs may be of another number.

    Returns the names of the tensors that the model has no use for.
    """
    wanted = _state_of(model)
    given = _with_masks_applied(state, wanted)
    unlike = [name for name in wanted if name in given and given[name].shape != wanted[name].shape]
    last_layer = head_of(model)
    head = [n for n in unlike if n in last_layer and given[n].shape[1:] == wanted[n].shape[1:]]
    spare = {name: tensor for name, tensor in given.items() if name not in wanted}
    floats = [name for name, tensor in wanted.items() if name in given and tensor.is_floating_point()]
    if packed := [name for name in floats if not given[name].is_floating_point()]:
        raise RacError(f"{origin} has quantised or sparse weights, such as {packed[0]}: give plain floats")
    problems = {
        "missing": [name for name in wanted if name not in given and not _is_a_count(name)],
        "not in the model": _parts_of_layers(model, spare),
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
    loaded = model.state_dict()  # with the layers' versions, which some of them ask for
    loaded.update({name: kept[plain] for plain, name in plain_names(loaded).items()})
    model.load_state_dict(loaded)
    return list(spare)


def head_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of the last layer that has a matrix or kernel."""
    parameters = dict(model.named_parameters())
    named = {plain: parameters[name] for plain, name in plain_names(parameters).items()}
    layers = [name.rpartition(".")[0] for name, parameter in named.items() if parameter.ndim > 1]
    return {name: parameter for name, parameter in named.items() if [name.rpartition(".")[0]] == layers[-1:]}


def _state_of(model: nn.Module) -> State:
    state = model.state_dict()
    return {plain: state[name] for plain, name in plain_names(state).items()}


def _with_masks_applied(state: Mapping[str, Tensor], wanted: Collection[str]) -> State:
    """A pruned layer computes with its weight times its mask, unless the model keeps that mask itself."""
    given = dict(state)
    for name in wanted:
        weight = name + UNPRUNED if name + UNPRUNED in given else name
        for mask in (f"{name}_mask", re.sub(r"\bweight$", "mask", name)):
            if mask not in wanted and mask in given and _masks(given[mask], given.get(weight)):
                given[name] = given.pop(weight) * given.pop(mask)
    return given


def _masks(mask: Tensor, weight: Tensor | None) -> bool:
    return weight is not None and mask.shape == weight.shape and bool(((mask == 0) | (mask == 1)).all())


def _parts_of_layers(model: nn.Module, spare: State) -> list[str]:
    """The spare tensors which show that another network was saved, such as ResNet-34's for a ResNet-18.

    They lie inside one of the model's layers, or in a layer that differs from one only by its number.
    """

    def family(name: str) -> str:
        return re.sub(r"\d+", "", name.partition(".")[0])

    layers = {family(name) for name in plain_names(name for name, _ in model.named_modules() if name)}
    computed = plain_names(name for name, _ in model.named_buffers())  # the model makes these itself
    return [
        name
        for name, tensor in spare.items()
        if family(name) in layers and name not in computed and not _is_bookkeeping(name, tensor)
    ]


def _is_bookkeeping(name: str, tensor: Tensor) -> bool:
    """A profiler's counter, or a weight's running average."""
    own_name = name.rpartition(".")[2]
    return is_averaged(own_name) or (tensor.numel() <= _COUNTER_SIZE and not _LEARNT.search(own_name))


def _in_groups(names: list[str], prefix: str) -> str:
    """Counts names by their first word that is not the prefix's."""

    def group(name: str) -> str:
        words = name.split(".")
        shared = sum(prefix.startswith(".".join(words[:end]) + ".") for end in range(1, len(words)))
        return ".".join(words[: shared + 1])

    groups = [f"{count} in {name}" for name, count in Counter(map(group, names)).items()]
    return ", ".join(groups[:_GROUPS_IN_A_LINE]) + ", ..." * (len(groups) > _GROUPS_IN_A_LINE)


def _is_a_count(name: str) -> bool:
    return name.endswith("num_batches_tracked")
