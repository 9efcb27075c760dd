"""Each row's class, from a column of labels, a pair of numbers and names, or a column for each class."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from rac_runtime.errors import RacError, log
from rac_runtime.labelled.folders import loosely
from rac_runtime.labelled.grid import Grid, Row, flag, heads_labels, whole_number
from rac_runtime.labelled.sets import MISSING_LABELS, LabelledSet


def labelled_by(grid: Grid, images: Sequence[Path], columns: Sequence[int]) -> LabelledSet:
    if len(columns) == 1:
        doubtful = _doubtful(grid, images, columns[0])
        return LabelledSet.named(grid.path, images, _labels(grid, columns[0], doubtful), doubtful)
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


def check_not_one_of_many(grid: Grid, label: int, others: Sequence[int]) -> None:
    """A class with a column of its own may happen to be called `target`."""
    if not grid.has_flags(label):
        return
    marked = [row for row in grid.rows if flag(row.at(label))]
    rest = [c for c in others if grid.has_flags(c) and not any(flag(row.at(c)) for row in marked)]
    if marked and rest and all(sum(bool(flag(row.at(c))) for c in (label, *rest)) == 1 for row in grid.rows):
        raise RacError(
            f"in {grid.path}, {grid.names([label])} could hold the labels, or be a class beside "
            f"{grid.names(rest)}: give --label-column for it alone, or once for each class"
        )


def _doubtful(grid: Grid, images: Sequence[Path], column: int) -> dict[str, str]:
    """What programs write for no label, with its error. Two classes may well be -1 and 1."""
    several = len(set(grid.values(column))) > 2
    faults: dict[str, str] = {}
    for row, image in zip(grid.rows, images, strict=True):
        label = row.at(column)
        missing = label in MISSING_LABELS or (several and label[:1] == "-" and whole_number(label[1:]))
        if missing and label not in faults and label not in image.parent.parts:
            cause = f"has no label in {grid.names([column])}, only {label}"
            remedy = "if that is a class, name it in --classes, or keep its images in a folder of that name"
            faults[label] = str(grid.fault(row, f"{cause}: {remedy}"))
    return faults


def _labels(grid: Grid, column: int, doubtful: Collection[str]) -> list[str]:
    """Whole numbers lose their decimals. A name in several letter cases takes its commonest."""
    labels = grid.values(column)
    if "" in labels:
        raise grid.fault(grid.rows[labels.index("")], f"has no label in {grid.names([column])}")
    heading, headings = grid.header.at(column), [*filter(None, grid.header.cells)]
    counted = headings == [*map(str, range(len(headings)))]  # pandas may head columns with their numbers
    if heading in labels and not heads_labels(heading) and not counted:
        raise grid.fault(grid.header, "has a label, but no image's file name")
    numbers = {label: whole_number(label) for label in set(labels).difference(doubtful)}
    if None not in numbers.values():
        return [str(numbers.get(label, label)) for label in labels]
    spellings: dict[str, str] = {}
    spelt = {}
    for label, _ in Counter(sorted(labels, reverse=True)).most_common():  # lower case wins a tie
        # A single letter's case is what tells classes of handwriting apart.
        exact = len(label) == 1 or label in doubtful
        spelt[label] = label if exact else spellings.setdefault(loosely(label), label)
        if spelt[label] != label:
            log.warning("In %s, the label %s is taken to be %s", grid.path, label, spelt[label])
    return [spelt[label] for label in labels]


def _numbers_with_names(readings: list[LabelledSet]) -> LabelledSet | None:
    """Two columns that say the same: the numbers give the order, and the names the names."""
    if sorted(reading.numbered for reading in readings) != [False, True]:
        return None
    named, numbered = sorted(readings, key=lambda reading: reading.numbered)
    pairs = sorted(set(zip(numbered.labels, named.labels, strict=True)))
    if not len(pairs) == len(named.classes) == len(numbered.classes):
        return None
    return replace(numbered, classes=[named.classes[name] for _, name in pairs], numbered=False)
