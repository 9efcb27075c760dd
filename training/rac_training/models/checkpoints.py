"""Finds a model's tensors in a checkpoint, wherever its writer put them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from rac_runtime import RacError
from rac_runtime.errors import summary
from rac_training.models.file_kinds import FileKind, kind_of
from rac_training.models.pickles import Saved, State, read_pickled

UNPRUNED = "_orig"
"""What torch's pruning adds to a weight's name, when it puts a mask beside it."""
_WRAPPERS = ("module", "_orig_mod")
# torchvision still publishes DenseNet's and ViT's weights under these names.
_OLD_NAMES = {
    r"(denselayer\d+\.(?:norm|conv))\.(?=\d)": r"\1",
    r"\bmlp\.linear_1\b": "mlp.0",
    r"\bmlp\.linear_2\b": "mlp.3",
}
_USUAL_KEYS = ("", "state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])|EMA|Ema|SWA")


class Found(NamedTuple):
    key: str
    state: State
    """What lies under the key, which may be more or less than the model wants."""
    rest: State
    """The checkpoint's other tensors."""


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """From each name without wrappers and in today's spelling, to the name as it was."""
    names = list(names)
    plain = {_plain(name): name for name in sorted(names, key=len, reverse=True)}
    # Two that differ only by a wrapper are two tensors, such as a weight and its average.
    return {_plain(name) if plain[_plain(name)] == name else name: name for name in names}


def is_averaged(name: str) -> bool:
    return bool(_AVERAGED.search(name))


def find_state(path: Path, wanted: Mapping[str, Tensor], key: str | None = None) -> Found:
    """The tensors under `key`, or else at the place that has most of those `wanted`."""
    saved = _read(path)
    tensors = {plain: saved.tensors[name] for plain, name in plain_names(saved.tensors).items()}
    if not tensors:
        frozen = ": a frozen TorchScript file hides them" * (kind_of(path) is FileKind.TORCHSCRIPT)
        raise RacError(f"{path} holds no named weights{frozen}. Save model.state_dict()")
    places = _best_places(tensors, wanted)
    keys = ", ".join(_as_key(place) for place in places)
    if key is None:
        place = _usual_place(places, tensors, tuple(map(_plain, saved.modules)))
        if place is None:
            raise RacError(f"{path} has several sets of weights: give --weights-key, as one of {keys}")
    else:
        spellings = (key.strip(".") or ".", _plain(key).strip("."))
        place = next((p for spelling in spellings for p in places if _as_key(p) == spelling), None)
        if place is None:
            raise RacError(f"{path} has no weights under the key {key}, but under {keys}")
    others = tuple(other for other in places if not place.startswith(other))
    own = {name for name in tensors if name.startswith(place) and not name.startswith(others)}
    state = {name.removeprefix(place): tensor for name, tensor in tensors.items() if name in own}
    return Found(place.removesuffix("."), state, {n: t for n, t in tensors.items() if n not in own})


def _read(path: Path) -> Saved:
    kind = kind_of(path)
    if kind is FileKind.EXPORTED:
        raise RacError(f"{path} is {kind.value}, with its own weights: give it as --model")
    if kind is FileKind.ONNX:
        raise RacError(f"{path} is {kind.value}: give the PyTorch weights that it was made from")
    refusal = f"{path} is not a safetensors file or a saved state_dict"
    if kind is None:
        raise RacError(f"{refusal}: it is damaged, or of another kind")
    try:
        if kind is FileKind.SAFETENSORS:
            return Saved(safetensors.torch.load_file(path))
        return read_pickled(path)
    except Exception as error:  # a reader raises whatever a damaged file leads it to
        raise RacError(f"{refusal}: {summary(error)}") from error


def _plain(name: str) -> str:
    name = ".".join(word for word in name.split(".") if word not in _WRAPPERS)
    for old, new in _OLD_NAMES.items():
        name = re.sub(old, new, name)
    return name


def _as_key(place: str) -> str:
    return place.removesuffix(".") or "."


def _best_places(tensors: State, wanted: Mapping[str, Tensor]) -> list[str]:
    """The prefixes behind which most of the wanted names are, and of those, most in the wanted shape."""
    shapes = {name.removesuffix(UNPRUNED): tensor.shape[1:] for name, tensor in wanted.items()}
    names, fits = Counter[str](), Counter[str]()
    for name, tensor in {name.removesuffix(UNPRUNED): t for name, t in tensors.items()}.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if name[start:] in shapes:
                names[name[:start]] += 1
                fits[name[:start]] += shapes[name[start:]] == tensor.shape[1:]
    most = max(((names[place], fits[place]) for place in names), default=None)
    return [place for place in names if (names[place], fits[place]) == most] or [""]


def _usual_place(places: Collection[str], tensors: State, modules: tuple[str, ...]) -> str | None:
    """A plain set goes before an averaged one, a state_dict before a pickled module, and then usual keys."""
    places = [place for place in places if not is_averaged(place)] or places
    places = [place for place in places if not place.startswith(modules)] or places
    depth = 0
    while len(places) > 1:
        words = {place: place.split(".")[depth] for place in places}
        usual = next((word for word in _USUAL_KEYS if word in words.values()), None)
        if usual is not None:
            places = [place for place in places if words[place] == usual]
        elif len(set(words.values())) > 1:
            break
        depth += 1
    first, *others = places
    own = {name.removeprefix(first): tensor for name, tensor in tensors.items() if name.startswith(first)}
    copies = all(p + n in tensors and torch.equal(t, tensors[p + n]) for p in others for n, t in own.items())
    return first if copies else None
