"""Each row's class, from a column of labels, a pair of numbers and names, or a column for each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rac_runtime.errors import RacError, log
from rac_runtime.labelled.folders import loosely
from rac_runtime.labelled.grid import Grid, Row, flag, heads_labels, whole_number
from rac_runtime.labelled.sets import LabelledSet


def labelled_by(grid: Grid, images: Sequence[Path], columns: Sequence[int]) -> LabelledSet:
    if len(columns) == 1:
        return LabelledSet.named(grid.path, images, _labels(grid, columns[0]))
    if are_flags(grid, columns):
        return _one_hot(grid, images, columns)
    if len(columns) == 2 and (both := _numbers_with_names([labelled_by(grid, images, [c]) for c in columns])):
        return both
    raise RacError(
        f"give --label-column for {grid.path}: beside the images it has {grid.names(columns) or 'no labels'}"
    )


def are_flags(grid: Grid, columns: Sequence[int]) -> bool:
    return len(columns) > 1 and all(grid.header.at(c) and grid.has_flags(c) for c in columns)


def _one_hot(grid: Grid, images: Sequence[Path], columns: Sequence[int]) -> LabelledSet:
    """Classes keep the columns' order, as the outputs of a model that was trained on them do."""

    def name(row: Row) -> str:
        marked = [column for column in columns if flag(row.at(column))]
        if len(marked) != 1:
            cause = f"marks {grid.names(marked) or 'no class'}"
            raise grid.fault(row, f"{cause}: an image has one class, or give --label-column")
        return grid.header.at(marked[0])

    labelled = LabelledSet.named(grid.path, images, list(map(name, grid.rows)))
    if labelled.numbered:
        return labelled
    classes = sorted(labelled.classes, key=grid.header.cells.index)
    return replace(labelled, labels=[label for _, label in labelled.samples(classes)], classes=classes)


def _labels(grid: Grid, column: int) -> list[str]:
    """Whole numbers lose their decimals. A name in several letter cases takes its commonest."""
    labels = grid.values(column)
    if "" in labels:
        raise grid.fault(grid.rows[labels.index("")], f"has no label in {grid.names([column])}")
    heading = grid.header.at(column)  # pandas may head columns with their numbers
    if heading in labels and not heads_labels(heading) and heading != str(column):
        raise grid.fault(grid.header, "has a label, but no image's file name")
    numbers = {label: whole_number(label) for label in set(labels)}
    if None not in numbers.values():
        return [str(numbers[label]) for label in labels]
    spellings: dict[str, str] = {}
    for label, _ in Counter(sorted(labels, reverse=True)).most_common():  # lower case wins a tie
        # A single letter's case is what tells classes of handwriting apart.
        usual = spellings.setdefault(label if len(label) == 1 else loosely(label), label)
        if usual != label:
            log.warning("In %s, the label %s is taken to be %s", grid.path, label, usual)
    return [spellings[label if len(label) == 1 else loosely(label)] for label in labels]


def _numbers_with_names(readings: list[LabelledSet]) -> LabelledSet | None:
    """Two columns that say the same: the numbers give the order, and the names the names."""
    if sorted(reading.numbered for reading in readings) != [False, True]:
        return None
    named, numbered = sorted(readings, key=lambda reading: reading.numbered)
    pairs = sorted(set(zip(numbered.labels, named.labels, strict=True)))
    if not len(pairs) == len(named.classes) == len(numbered.classes):
        return None
    return replace(numbered, classes=[named.classes[name] for _, name in pairs], numbered=False)
