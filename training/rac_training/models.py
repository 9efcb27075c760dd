"""Building the model that a user names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from rac_runtime import RacError
from rac_runtime.errors import summary
from rac_training.architectures import ARCHITECTURES


def build_model(name: str, classes: int, width: int = 64, channels: int = 3) -> nn.Module:
    """`name` is a reference architecture, `file.py:builder` or `package.module:builder`."""
    if architecture := ARCHITECTURES.get(name.lower().replace("-", "")):
        return architecture(classes, width, channels)
    source, _, builder = name.rpartition(":")
    if not source:
        raise RacError(f"there is no model {name}: give {', '.join(ARCHITECTURES)} or file.py:builder")
    if source.endswith(".py") and not Path(source).is_file():
        raise RacError(f"there is no model file {source}")
    # As under `python file.py` or `python -m module`, the model's code can import its neighbours.
    sys.path.insert(0, str(Path(source).resolve().parent))
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        model = getattr(module, builder)()
    except Exception as error:  # the user's code may raise anything
        raise RacError(f"cannot build model {name}: {type(error).__name__}: {summary(error)}") from error
    if not isinstance(model, nn.Module):
        raise RacError(f"{name} returned {type(model).__name__}, not an nn.Module")
    return model


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_rac_model_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
