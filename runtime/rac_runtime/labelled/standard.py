"""CIFAR-10, CIFAR-100 and the MNIST family, in the files that their makers and torchvision store."""

import gzip
import pickle
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import RacError, summary
from rac_runtime.labelled.arrays import from_arrays
from rac_runtime.labelled.sets import LabelledSet, Split, Splits

Reader = Callable[[Path, Split], LabelledSet]
_CIFAR_BYTES = 3 * 32 * 32
_MAX_IDX_BYTES = 1 << 30
_NUMPY = {
    ("multiarray", "_reconstruct"),
    ("numeric", "_frombuffer"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
}
_DAMAGE = (pickle.UnpicklingError, gzip.BadGzipFile, zlib.error, EOFError, LookupError, TypeError, ValueError)


def splits(root: Path) -> Splits:
    """Empty unless the files are in `root`, or where torchvision puts them under it."""
    found = [
        (folder, read)
        for pattern in (".", "cifar-10*", "raw", "*MNIST/raw")
        for folder in ([root] if pattern == "." else sorted(root.glob(pattern)))
        for markers, read in _LAYOUTS
        if all((folder / marker).is_file() for marker in markers)
    ]
    folders = list(dict.fromkeys(folder for folder, _ in found))
    if len(folders) > 1:
        raise RacError(f"{root} holds several data sets: give one, such as {folders[0]} or {folders[1]}")
    both: tuple[Split, ...] = ("train", "test")
    return {split: partial(_read, *found[0], split) for split in both} if found else {}


def _read(folder: Path, read: Reader, split: Split) -> LabelledSet:
    try:
        return read(folder, split)
    except _DAMAGE as error:
        raise RacError(f"the {split} files in {folder} are damaged: {summary(error)}") from error


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        in_numpy = module.partition(".")[0] == "numpy" and (module.rpartition(".")[2], name) in _NUMPY
        if not in_numpy and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"they hold pickled code ({module}.{name})")
        return super().find_class(module, name)


def _unpickled(path: Path) -> Any:
    with path.open("rb") as file:
        return _ArraysOnly(file, encoding="latin1").load()


def _cifar(folder: Path, planes: NDArray[np.uint8], labels: Any, names: Sequence[str]) -> LabelledSet:
    return from_arrays(folder, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.asarray(labels), names)


def _cifar10_files(split: Split) -> list[str]:
    return ["test_batch"] if split == "test" else [f"data_batch_{number}" for number in range(1, 6)]


def _cifar_pickles(meta: str, kind: str, folder: Path, split: Split) -> LabelledSet:
    batches = [_unpickled(folder / name) for name in ([split] if kind else _cifar10_files(split))]
    planes, labels = (np.concatenate([batch[key] for batch in batches]) for key in ("data", f"{kind}labels"))
    return _cifar(folder, planes, labels, _unpickled(folder / meta)[f"{kind}label_names"])


def _cifar_binary(meta: str, label_bytes: int, folder: Path, split: Split) -> LabelledSet:
    names = [split] if label_bytes == 2 else _cifar10_files(split)
    rows = np.concatenate([np.fromfile(folder / f"{name}.bin", np.uint8) for name in names])
    rows = rows.reshape(-1, label_bytes + _CIFAR_BYTES)
    return _cifar(
        folder, rows[:, label_bytes:], rows[:, label_bytes - 1], (folder / meta).read_text().split()
    )


def _mnist(ending: str, folder: Path, split: Split) -> LabelledSet:
    def idx(kind: str, dimensions: int) -> NDArray[np.uint8]:
        path = folder / f"{'t10k' if split == 'test' else split}-{kind}{ending.format(dimensions)}"
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(_MAX_IDX_BYTES)
        shape = np.frombuffer(content, ">u4", dimensions, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)

    return from_arrays(folder, idx("images", 3), idx("labels", 1), None)


_LAYOUTS: list[tuple[list[str], Reader]] = [
    (["batches.meta"], partial(_cifar_pickles, "batches.meta", "")),
    (["meta", "train"], partial(_cifar_pickles, "meta", "fine_")),
    (["batches.meta.txt"], partial(_cifar_binary, "batches.meta.txt", 1)),
    (["fine_label_names.txt", "train.bin"], partial(_cifar_binary, "fine_label_names.txt", 2)),
    *(
        ([f"train-images{ending.format(3)}"], partial(_mnist, ending))
        for ending in ("-idx{}-ubyte", "-idx{}-ubyte.gz", ".idx{}-ubyte")
    ),
]
