"""Reads the tensors in a file from `torch.save`, and runs no code from it.

A pickle can call only what `find_class` hands it. Ours imports nothing: every name gets a stand-in that
keeps what it is given, but for the few that make tensors, which get functions of this module.
"""

import os
import pickle
import sys
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Tensor]
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
} | {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_OLD_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


class Saved(NamedTuple):
    tensors: State
    """By the keys and attributes that lead to each, joined with dots."""
    modules: tuple[str, ...] = ()
    """How the names start that come from pickled modules."""


def read_pickled(path: Path) -> Saved:
    with path.open("rb") as file:
        is_zip = file.peek(2).startswith(b"PK")
        root = _read_zip(file) if is_zip else _read_stream(file)
    tensors, modules, seen, pending = State(), list[str](), set[int](), deque([("", root)])
    while pending:
        prefix, value = pending.popleft()
        if isinstance(value, Tensor):
            tensors[prefix.removesuffix(".")] = value
        elif isinstance(value, _StandIn) and "_modules" in value.attributes:
            tensors.update(_state_dict(value, prefix))
            modules.append(prefix)
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += ((f"{prefix}{key}.", item) for key, item in _contents(value))
    return Saved(tensors, tuple(modules))


class _StandIn(dict[Any, Any]):
    """An object of any class, or the result of any call."""

    attributes: dict[Any, Any]
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *_: object, **__: object) -> "_StandIn":
        made = super().__new__(cls)
        made.attributes = {}
        return made

    def __init__(self, first: object = None, *_: object) -> None:
        """A compiled module is rebuilt from the one that it wraps, and an fx one from its attributes."""
        self.__setstate__(first.attributes if isinstance(first, _StandIn) else first)

    def __setstate__(self, state: object) -> None:
        self.attributes = state if isinstance(state, dict) else {}

    def __call__(self, *_: object) -> "_StandIn":
        return _StandIn()

    def append(self, item: object) -> None:
        self[len(self)] = item


def _ordered_dict(pairs: Iterable[Any] = ()) -> _StandIn:
    """Python 2 passed the items as an argument."""
    made = _StandIn()
    made.update(pairs)
    return made


def _tensor(storage: object, offset: int, shape: list[int], strides: list[int], *_: object) -> Tensor:
    return storage.as_strided(shape, strides, offset) if isinstance(storage, Tensor) else _opaque_tensor()


def _opaque_tensor(*_: object) -> Tensor:
    """A quantised or sparse one. It has a name, so that it is not called missing, but no values."""
    return torch.empty(0, dtype=torch.uint8)


_MAKERS: dict[str, Callable[..., object]] = {
    "OrderedDict": _ordered_dict,
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": lambda storage, *args: _tensor(Tensor.view(storage, args[5]), *args),
    "_rebuild_from_type_v2": lambda make, _subclass, args, _attributes: make(*args),
    **dict.fromkeys(("_rebuild_qtensor", "_rebuild_sparse_tensor"), _opaque_tensor),
    **dict.fromkeys(("Parameter", "_rebuild_parameter", "_rebuild_parameter_with_state"), lambda t, *_: t),
    "_rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage: Callable[[str, int], Tensor]) -> None:
        """`storage` gives the bytes that have this key and length."""
        super().__init__(file, encoding="latin1")
        self._storage, self._storages = storage, State()

    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # how a nested class is named, whose stand-in must be a class too
            return lambda *_: _StandIn
        if module.partition(".")[0] in ("torch", "collections"):
            if name in _DTYPES:
                return _DTYPES[name]
            if name in _MAKERS:
                # A pickle can set attributes on what it is handed, so that is never our own function.
                return partial(_MAKERS[name])
        return _StandIn

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # the old format keeps each class's source
            return _StandIn
        _, dtype, key, _device, count, *view = saved
        if not isinstance(dtype, torch.dtype):
            return None
        if any(view):
            raise pickle.UnpicklingError("it has views of storages, as before PyTorch 0.4")
        if key not in self._storages:
            self._storages[key] = self._storage(key, count * dtype.itemsize)
        return self._storages[key].view(dtype)


def _read_zip(file: IO[bytes]) -> object:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        for entry in entries.values():
            if not entry.CRC:  # torch can be told to write no checksums
                del entry.CRC
        if "byteorder" in entries and archive.read(entries["byteorder"]).decode() != sys.byteorder:
            raise pickle.UnpicklingError("it was saved on a machine of another byte order")

        def storage(key: str, length: int) -> Tensor:
            with archive.open(entries[f"data/{key}"]) as source:
                return _filled(torch.empty(length, dtype=torch.uint8), source)

        with archive.open(entries["data.pkl"]) as pickled:
            return _Unpickler(pickled, storage).load()


def _read_stream(file: IO[bytes]) -> object:
    """The format from before PyTorch 1.6: five pickles, and then each storage behind its length."""
    storages = State()

    def storage(key: str, length: int) -> Tensor:
        return storages.setdefault(key, torch.empty(length, dtype=torch.uint8))

    if _Unpickler(file, storage).load() != _OLD_MAGIC_NUMBER:
        raise pickle.UnpicklingError("it is a pickle that torch.save did not write")
    _version, _system, root, keys = (_Unpickler(file, storage).load() for _ in range(4))
    if set(keys) != storages.keys():
        raise pickle.UnpicklingError("it has quantised or missing tensors")
    for key in keys:
        file.seek(8, os.SEEK_CUR)
        _filled(storages[key], file)
    return root


def _filled(storage: Tensor, source: Any) -> Tensor:
    if source.readinto(storage.numpy().data) != len(storage):
        raise pickle.UnpicklingError("it is cut short")
    return storage


def _contents(value: dict[Any, Any] | list[Any] | tuple[Any, ...]) -> Iterator[tuple[str | int, object]]:
    items = value.items() if isinstance(value, dict) else enumerate(value)
    attributes = value.attributes.items() if isinstance(value, _StandIn) else ()
    return ((key, item) for key, item in (*attributes, *items) if isinstance(key, str | int))


def _state_dict(module: _StandIn, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for group in ("_parameters", "_buffers", "_modules"):
        for name, member in _contents(module.attributes.get(group, {})):
            if isinstance(member, Tensor):
                yield f"{prefix}{name}", member
            elif isinstance(member, _StandIn):
                yield from _state_dict(member, f"{prefix}{name}.")
