"""Building the model that a user names."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from rac_runtime import RacError
from rac_runtime.errors import summary
from rac_training.models.architectures import ARCHITECTURES
from rac_training.models.exported import load_exported
from rac_training.models.file_kinds import FileKind, kind_of
from rac_training.models.zoos import ZOOS


def is_built_in(name: str) -> bool:
    return _spelt_plainly(name) in ARCHITECTURES


def is_from_a_zoo(name: str) -> bool:
    return name.partition(":")[0].lower() in ZOOS


def is_exported(name: str) -> bool:
    return name.lower().endswith(".pt2")


def names_no_file(name: str) -> bool:
    """Such a name is safe to take from a file of weights, which must never choose code for us to run."""
    return is_built_in(name) or (is_from_a_zoo(name) and bool(re.fullmatch(r"\w+:[\w.]+", name)))


def build_model(
    name: str, classes: int | None, width: int = 64, channels: int = 3, pretrained: bool = False
) -> nn.Module:
    """With no `classes`, a zoo's model keeps its own head. `pretrained` fetches a zoo's weights."""
    if is_built_in(name):
        return ARCHITECTURES[_spelt_plainly(name)](classes, width, channels)
    if Path(name).is_file():
        _check_runnable(Path(name))
    if is_exported(name):
        return load_exported(Path(name))
    source, _, builder = name.rpartition(":")
    if not source:
        raise RacError(
            f"there is no model {name}: give timm:NAME, torchvision:NAME, file.py:builder, a .pt2 file, "
            f"or one of {', '.join(ARCHITECTURES)}"
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise RacError(f"there is no model file {source}")
    try:
        if is_from_a_zoo(name):
            zoo, _, within = name.partition(":")
            return ZOOS[zoo.lower()](within.strip(), classes, channels, pretrained)
        # As under `python file.py` or `python -m module`, the model's code can import its neighbours.
        sys.path.insert(0, str(Path(source).resolve().parent))
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        model = getattr(module, builder)()
    except RacError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise RacError(f"cannot build model {name}: {type(error).__name__}: {summary(error)}") from error
    if not isinstance(model, nn.Module):
        raise RacError(f"{name} returned {type(model).__name__}, not an nn.Module")
    return model


def _check_runnable(path: Path) -> None:
    """Says what a file is, if it is no .pt2 file, and what to give in its place."""
    kind, code = kind_of(path), "timm:NAME, torchvision:NAME or file.py:builder"
    if kind is FileKind.ONNX:
        raise RacError(f"{path} is {kind.value}: give the PyTorch model that it was made from, as {code}")
    if kind not in (None, FileKind.EXPORTED):
        raise RacError(
            f"{path} is {kind.value}, from which only weights are read: "
            f"give it as --weights, with --model {code}"
        )
    if path.suffix == ".py":
        raise RacError(f"name the function in {path} that builds the model, as in {path}:build")
    if not is_exported(path.name):
        raise RacError(
            f"{path} is {kind.value}: rename it to end in .pt2"
            if kind
            else f"{path} is not a PyTorch model: give a .pt2 file, {code}"
        )


def _spelt_plainly(name: str) -> str:
    return name.lower().replace("-", "")


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_rac_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
