"""A table of images and labels. Where it could be read in two ways, the error names the option to give."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from rac_runtime.errors import RacError, log
from rac_runtime.labelled.finder import Finder
from rac_runtime.labelled.folders import is_image
from rac_runtime.labelled.grid import PROBED_ROWS, Grid, heads_labels
from rac_runtime.labelled.label_columns import are_flags, check_not_one_of_many, labelled_by
from rac_runtime.labelled.sets import LabelledSet, Split, Splits
from rac_runtime.labelled.split_columns import (
    check_unused,
    holds_splits,
    is_headed_as_a_split,
    splits_of_folders,
    splits_of_rows,
)

MAX_BYTES = 512 << 20
SUFFIXES = (".csv", ".tsv", ".txt")
NO_SPLIT = "none"
_NEARLY_ALL = 0.9
_WHERE = "give --image-folder or --image-column"


@dataclass(frozen=True)
class Table:
    """A table's path, with what its text leaves open. A column is a heading, or a number from 1."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    image_column: str | None = None
    label_column: str | Sequence[str] = ()
    """Several, where each class has a column."""
    split_column: str | None = None
    """Or `NO_SPLIT`, where no column divides the rows."""
    image_folder: str | os.PathLike[str] | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return os.fspath(self.path)


def text_in(path: Path) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import

    if path.stat().st_size > MAX_BYTES:
        raise RacError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a table")
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if not (encoding := text.original_encoding or "utf-8").startswith("utf"):
        log.warning("%s is not Unicode, and is read as %s: save it as UTF-8 if that is wrong", path, encoding)
    return text.unicode_markup or ""


def splits(table: Table) -> Splits:
    path = Path(table)
    labels = [table.label_column] if isinstance(table.label_column, str) else table.label_column
    finder = Finder(path, Path(table.image_folder) if table.image_folder else None)
    headings = [name for name in (table.image_column, *labels) if name]
    grid = Grid.parse(path, text_in(path), headings, lambda cell: finder.finds_any([cell]))
    image = grid.column(table.image_column) if table.image_column else _image_column(grid, finder)
    _check_quotes(grid, finder, image)
    grid, images = _with_files(grid, finder, image)
    label_columns, split_columns = _roles(grid, image, list(map(grid.column, labels)), table.split_column)
    whole = labelled_by(grid, images, label_columns)
    if split_columns == [image] or not (split_columns or table.split_column):
        divided = splits_of_folders(grid, image, images, whole.labels, asked=bool(split_columns))
    else:
        divided = splits_of_rows(grid, split_columns)
    _check_repeats(grid, whole, divided)
    return {split: partial(_part, whole, divided, split) for split in dict.fromkeys(divided)}


def annotated(path: Path) -> LabelledSet:
    """Tiny-ImageNet's validation images: a name, a class and a box on each line."""
    return splits(Table(path, image_column="1", label_column="2", split_column=NO_SPLIT))[None]()


def _image_column(grid: Grid, finder: Finder) -> int:
    columns = _naming_images(grid, finder)
    if not columns:
        raise RacError(f"no column of {grid.path} names an image under {finder.root}: {_WHERE}")
    fullest = max(columns, key=lambda column: len(grid.rows[0].at(column)))
    if not all(_abbreviates(grid, finder, column, fullest) for column in columns if column != fullest):
        raise RacError(
            f"several columns of {grid.path} name images ({grid.names(columns)}): give --image-column"
        )
    return fullest


def _naming_images(grid: Grid, finder: Finder) -> list[int]:
    """Only the files can tell ids from other values. A label may name one by chance, but labels repeat."""
    sizes = {column: len(set(grid.values(column))) for column in grid.filled_columns()}
    columns = [c for c in sizes if any(is_image(row.at(c)) for row in grid.rows[:PROBED_ROWS])]
    headed = [c for c in sizes if grid.header.at(c) and not heads_labels(grid.header.at(c))]
    for column in sorted(headed or ([] if columns else [0]), key=lambda c: -sizes.get(c, 0)):
        varied = all(sizes[column] > _NEARLY_ALL * sizes[other] for other in columns)
        if column not in columns and varied and finder.finds_any(grid.values(column)):
            columns.append(column)
    return sorted(columns)


def _abbreviates(grid: Grid, finder: Finder, short: int, full: int) -> bool:
    """As a bare name beside its path does, unless it also fits a file that is not among those paths."""
    shorter, fuller = (
        {*map(os.path.realpath, chain(*finder.candidates(grid.values(column))))} for column in (short, full)
    )
    return shorter <= fuller and all(row.at(short) in row.at(full) for row in grid.rows)


def _check_quotes(grid: Grid, finder: Finder, image: int) -> None:
    """A note may run over several lines, but a quote that is left open takes in the rows below it."""
    for row in (grid.header, *grid.rows):
        for cell in row.cells:
            lines = [line.split(grid.separator) for line in cell.split("\n")[1:]]
            names = [cells[image].strip(' "') for cells in lines if len(cells) > max(1, image)]
            if names and (any(map(is_image, names)) or finder.finds_any(names)):
                raise grid.fault(row, "opens a quote that it does not close")


def _with_files(grid: Grid, finder: Finder, image: int) -> tuple[Grid, list[Path]]:
    names = grid.values(image)
    if not finder.finds_any(names):
        raise RacError(
            f"{grid.path} names {names[0]}, and none of its images is under {finder.root}: {_WHERE}"
        )
    files = finder.files(names + [row.at(image) for row in grid.above])
    pairs = list(zip(grid.rows, files, strict=False))
    for row, file in zip(grid.above, files[len(names) :], strict=True):
        if file and file not in files[: len(names)]:
            raise grid.fault(row, "names an image, but cannot be told from a header: put a header above it")
    for row, file in pairs:
        if file is None:
            log.error("%s", grid.fault(row, f"is left out: there is no image {row.at(image)!r}"))
    return replace(grid, rows=[row for row, file in pairs if file]), [file for _, file in pairs if file]


def _roles(grid: Grid, image: int, labels: list[int], split: str | None) -> tuple[list[int], list[int]]:
    """The columns of labels, and those of splits. Any other is named, since it might have been either."""
    heading = grid.header.at
    others = [c for c in grid.filled_columns() if c != image and not is_image(grid.rows[0].at(c))]
    if len(others) > 1 and grid.header.cells and not heading(0):  # pandas numbers the rows there
        others = [c for c in others if c]
    divides = [] if split is None or split.lower() == NO_SPLIT else [grid.column(split)]
    headed = [
        c for c, text in enumerate(grid.header.cells) if heads_labels(text) and c not in (image, *divides)
    ]
    if not labels and len(headed) == 1:
        spare = [c for c in others if c not in divides and not is_headed_as_a_split(heading(c))]
        check_not_one_of_many(grid, headed[0], spare)
    labels = labels or [c for c in headed if c in others] or headed  # no other stands in for an empty one
    if split is None:
        rest = [c for c in others if c not in labels]
        divides = [c for c in rest if is_headed_as_a_split(heading(c))]
        rest = [c for c in rest if c not in divides]
        if labels or not are_flags(grid, rest):  # among columns for each class, "train" is a class
            divides += [c for c in rest if holds_splits(grid, c)]
    labels = labels or [c for c in others if c not in divides]
    if split is None and (unused := [c for c in others if c not in (*labels, *divides)]):
        classes = [tuple(map(row.at, labels)) for row in grid.rows]
        for column in unused:
            check_unused(grid, column, classes)
        log.warning("In %s, these columns are not used: %s", grid.path, grid.names(unused))
    return labels, divides


def _check_repeats(grid: Grid, whole: LabelledSet, divided: Sequence[Split | None]) -> None:
    earlier: dict[str, tuple[int, Split | None]] = {}
    for row, image, label, split in zip(grid.rows, whole.images, whole.labels, divided, strict=True):
        first_label, first_split = earlier.setdefault(str(image), (label, split))
        if first_label != label:
            raise grid.fault(row, f"gives {image} a second label: an image has one class")
        if first_split != split:
            raise grid.fault(row, f"puts {image} in {split}, and an earlier line in {first_split}")


def _part(whole: LabelledSet, divided: Sequence[Split | None], split: Split | None) -> LabelledSet:
    chosen = [position for position, own in enumerate(divided) if own == split]
    return replace(whole, images=[whole.images[i] for i in chosen], labels=[whole.labels[i] for i in chosen])
