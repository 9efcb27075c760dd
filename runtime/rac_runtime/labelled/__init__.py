"""Labelled images as users keep them: in folders, a table, an .npz file or a standard data set's files."""

import os
from collections.abc import Sequence
from pathlib import Path

from rac_runtime.errors import RacError, log
from rac_runtime.labelled import arrays, class_folders, standard, table
from rac_runtime.labelled.decoding import in_batches, readable
from rac_runtime.labelled.sets import LabelledSet, Sample, Split, Splits
from rac_runtime.labelled.table import Table

__all__ = ["LabelledSet", "Sample", "Table", "in_batches", "read_labelled", "readable", "splits_of"]


def splits_of(path: str | os.PathLike[str]) -> Splits:
    given, path = path, Path(path)
    if path.is_dir():
        return standard.splits(path) or class_folders.splits(path)
    if not path.exists():
        raise RacError(f"there is no file or folder {path}")
    if path.suffix.lower() == ".npz":
        return arrays.splits(path)
    if path.suffix.lower() in table.SUFFIXES:
        return table.splits(given if isinstance(given, Table) else Table(path))
    raise RacError(f"{path} is not a folder, a .csv file or an .npz file: save a spreadsheet as CSV")


def read_labelled(path: str | os.PathLike[str], wanted: Sequence[Split]) -> LabelledSet:
    """All the images, or where they are divided into splits, the first of `wanted` that is there."""
    splits = splits_of(path)
    if None in splits:
        return splits[None]()
    for split in wanted:
        if split in splits:
            if split != wanted[0]:
                log.warning("%s has no labelled %s split, so its %s split is used", path, wanted[0], split)
            return splits[split]()
    raise RacError(f"{path} has no {' or '.join(wanted)} split, only {', '.join(map(str, splits))}")
