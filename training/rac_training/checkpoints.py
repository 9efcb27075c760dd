"""Finds a model's tensors in a checkpoint, wherever its writer put them, and runs no code from it."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from rac_runtime import RacError
from rac_runtime.errors import log, summary

State = dict[str, Tensor]
_WRAPPERS = ("module", "_orig_mod")
_COUNTERS = ("n_averaged",)
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_MAX_DEPTH = 4


class _Inert:
    """Stands in for a class or function that a checkpoint names, such as one of its settings."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _stand_in(name: str) -> type:
    """The safe unpickler fills only plain containers, so a name that suggests one gets one."""
    for pattern, container in ((r"dict$|config$|cfg", OrderedDict), (r"deque$|list$", list)):
        if re.search(pattern, name.rpartition(".")[2].lower()) and "omegaconf" not in name:
            return type("Container", (), {"__new__": lambda *_, container=container: container()})
    return _Inert


class _Place(NamedTuple):
    key: str
    state: State
    beside: list[str]
    """Tensors of the same state_dict that lack the prefix, such as a loss's class weights."""


def unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPERS)


def read_state(path: Path, wanted: Collection[str], key: str | None = None) -> State:
    """The tensors under `key`, or else at the place that has most of the `wanted` names."""
    found = [place for at, state in _state_dicts(_load(path)) for place in _places(at, state, wanted)]
    if not found:
        raise RacError(f"{path} holds no state_dict: if it is a pickled model, save model.state_dict()")
    most = max(len(place.state.keys() & wanted) for place in found)
    best = sorted((place for place in found if len(place.state.keys() & wanted) == most), key=_rank)
    keys = ", ".join(place.key or "." for place in best)
    if key is not None:
        best = [place for place in best if place.key == unwrapped(key).strip(".")]
        if not best:
            raise RacError(f"{path} has no weights under the key {key}, but under {keys}")
    elif most and len(best) > 1:
        if _rank(best[0]) == _rank(best[1]):
            raise RacError(f"{path} has several sets of weights: give --weights-key, as one of {keys}")
        log.info("Of the weights under %s, the first are used; --weights-key takes others", keys)
    if beside := best[0].beside:
        log.info("%d tensors of %s lie outside the model, such as %s", len(beside), path, beside[0])
    return best[0].state


def _rank(place: _Place) -> tuple[bool, int]:
    last = place.key.rpartition(".")[2] or _USUAL_KEYS[0]
    return "ema" in place.key.lower(), (*_USUAL_KEYS, last).index(last)


def _load(path: Path) -> object:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return _without_code(path)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # the unpickler raises whatever a damaged file leads it to
        cause = summary(error)
        if not isinstance(error, SafetensorError):
            cause = "it is damaged, or its pickled code cannot be skipped: save the state_dict() alone"
        raise RacError(f"{path} is not a safetensors file or a saved state_dict: {cause}") from error


def _without_code(path: Path) -> object:
    """A file from before PyTorch 1.6 cannot be listed, so the unpickler names what it lacks, one by one."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    stand_ins = {name: _stand_in(name) for name in names}
    while True:
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            lacked = re.search(r"GLOBAL (\S+) was not an allowed", str(error))
            if not lacked or lacked[1] in stand_ins:
                raise
            stand_ins[lacked[1]] = _stand_in(lacked[1])


def _state_dicts(value: object, at: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], State]]:
    if isinstance(value, Mapping) and len(at) < _MAX_DEPTH:
        tensors = {unwrapped(str(name)): item for name, item in value.items() if isinstance(item, Tensor)}
        if tensors:
            yield at, tensors
        for name, item in value.items():
            yield from _state_dicts(item, (*at, str(name)))


def _places(at: tuple[str, ...], state: State, wanted: Collection[str]) -> Iterator[_Place]:
    """Lightning puts the model's attribute name before every key, and may hold an averaged copy beside it."""
    longest = max(wanted, key=len, default="")
    prefixes = [name.removesuffix(longest) for name in state if f".{name}".endswith(f".{longest}")] or [""]
    for prefix in prefixes:
        others = tuple(other for other in prefixes if not prefix.startswith(other))
        rest = {name: t for name, t in state.items() if not name.startswith(others) and name not in _COUNTERS}
        # A layer outside the prefix is a part of the model that was saved, so it must not pass unnoticed.
        own = {n.removeprefix(prefix): t for n, t in rest.items() if n.startswith(prefix) or t.ndim > 1}
        beside = [name for name in rest if name.removeprefix(prefix) not in own]
        own = {name: tensor for name, tensor in own.items() if name not in _COUNTERS}
        yield _Place(unwrapped(".".join((*at, prefix))).strip("."), own, beside)
