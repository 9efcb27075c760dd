"""A table of image paths and labels, as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rac_runtime.errors import RacError, log
from rac_runtime.folders import is_image, loosely
from rac_runtime.labelled.sets import LABEL_WORDS, SPLIT_NAMES, LabelledSet, Split, Splits, words

MAX_BYTES = 512 << 20
_SEPARATORS = " ,;\t|"  # of two that fit alike, the later is taken
_PROBED_ROWS = 200
_IMAGE_WORDS = frozenset("image img photo file filename filepath path name full relative id".split())
_FLAGS: dict[str, Split] = {"false": "train", "0": "train", "true": "val", "1": "val"}  # as in fastai
_LABEL_SUFFIXES = ("", "name", "id", "index", "idx")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def names_an_image(self) -> bool:
        return len(self.cells) > 1 and any(map(is_image, self.cells))


def splits(path: Path) -> Splits:
    header, rows = _table(path)
    columns = [c for c in range(max(len(row.cells) for row in rows)) if any(row.at(c) for row in rows)]
    image = _image_column(path, header, rows[0])
    others = [c for c in columns if not is_image(rows[0].at(c))]
    divides = next((c for c in others if _divides(header.at(c), rows, c)), None)
    # pandas numbers the rows in a column with no heading.
    counts = [0] * (len(header.cells) > 2 and not header.at(0))
    rest = [c for c in others if c not in (divides, *counts)]
    whole = _labelled(path, header, rows, image, [c for c in rest if _heads_labels(header.at(c))] or rest)
    if divides is None:
        return {None: lambda: whole}
    names = _FLAGS if words(header.at(divides)) == ["is", "valid"] else SPLIT_NAMES
    positions: dict[Split | None, list[int]] = {}
    for position, row in enumerate(rows):
        if (split := names.get(loosely(row.at(divides)))) is None:
            raise RacError(
                f"line {row.line} of {path} has the split {row.at(divides)!r}: give {', '.join(names)}"
            )
        positions.setdefault(split, []).append(position)
    return {split: partial(_part, whole, chosen) for split, chosen in positions.items()}


def _image_column(path: Path, header: _Row, first: _Row) -> int:
    """The fullest path, where a table has the bare name too."""
    columns = [column for column, cell in enumerate(first.cells) if is_image(cell)]
    fullest = max(columns, key=lambda column: len(first.at(column)))
    headed = [c for c in columns if header.at(c) and _IMAGE_WORDS.issuperset(words(header.at(c)))]
    same_file = all(first.at(fullest).endswith(first.at(column)) for column in columns)
    if same_file and (fullest in headed or not headed):
        return fullest
    if len(headed) == 1:
        return headed[0]
    raise RacError(f'several columns of {path} name images: head just one "image"')


def _divides(heading: str, rows: list[_Row], column: int) -> bool:
    named = sum(loosely(row.at(column)) in SPLIT_NAMES for row in rows)
    if words(heading) in (["split"], ["is", "valid"]):
        return True
    # "train" may be a label too.
    return named == len(rows) or (
        2 * named > len(rows) and words(heading) in (["set"], ["subset"], ["usage"])
    )


def annotated(path: Path) -> LabelledSet:
    """Tiny-ImageNet's validation images: a name, a class and a box on each line."""
    return _labelled(path, *_table(path), 0, [1])


def _part(whole: LabelledSet, chosen: Sequence[int]) -> LabelledSet:
    return replace(whole, images=[whole.images[i] for i in chosen], labels=[whole.labels[i] for i in chosen])


def _heads_labels(heading: str) -> bool:
    first, *rest = words(heading) or [""]
    return first in LABEL_WORDS - {"y"} and "".join(rest) in _LABEL_SUFFIXES


def text_in(path: Path) -> str:
    from bs4.dammit import UnicodeDammit  # slow to import

    if path.stat().st_size > MAX_BYTES:
        raise RacError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a table")
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _table(path: Path) -> tuple[_Row, list[_Row]]:
    """The rows from the first that names an image, and the one above them, which may be a header."""
    text = text_in(path)

    def rows_by(separator: str) -> Iterator[_Row]:
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        stripped = (_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return (row for row in stripped if any(row.cells))

    def fit(separator: str) -> tuple[int, int]:
        """A wrong separator splits only the rows that happen to hold it, and leaves the right one in them."""
        probed = islice(rows_by(separator), _PROBED_ROWS)
        split = [row for row in probed if row.names_an_image]
        return len(split), _SEPARATORS.index(separator)

    try:
        separator = max(_SEPARATORS, key=fit)
        rows = list(rows_by(separator))
    except csv.Error as error:
        raise RacError(f"{path} is not a table: {error}") from error
    if not fit(separator)[0]:
        raise RacError(f"{path} has no row with an image's file name, suffix included, and a label beside it")
    first = next(i for i, row in enumerate(rows) if row.names_an_image)
    header = rows[first - 1] if first else _Row(0, [])
    return header, [row for row in rows[first:] if row.cells != header.cells]


def _labelled(path: Path, header: _Row, rows: list[_Row], image: int, columns: list[int]) -> LabelledSet:
    for row in rows:
        if not is_image(row.at(image)):
            raise RacError(
                f"line {row.line} of {path} has {row.at(image)!r} in place of an image's file name"
            )
    names = [row.at(image).replace("\\", "/") for row in rows]
    folder = _folder_of(path, names)
    images = [folder / name for name in names]
    readings = [
        LabelledSet.named(path, images, _labels(path, header, rows, c)) for c in columns if len(columns) <= 2
    ]
    labelled = readings[0] if len(readings) == 1 else _numbers_with_names(readings)
    if labelled is None:
        found = ", ".join(header.at(column) or f"column {column + 1}" for column in columns) or "no other"
        raise RacError(f'head just one column of {path} "label": beside the paths it has {found}')
    earlier: dict[str, int] = {}
    for row, name, label in zip(rows, names, labelled.labels, strict=True):
        if earlier.setdefault(name, label) != label:
            raise RacError(f"line {row.line} of {path} gives {name} a second label: an image has one class")
    return labelled


def _labels(path: Path, header: _Row, rows: list[_Row], column: int) -> list[str]:
    """Whole numbers lose their decimals. A name in several letter cases takes its commonest."""
    labels = [row.at(column) for row in rows]
    if "" in labels:
        raise RacError(f"line {rows[labels.index('')].line} of {path} has no label in column {column + 1}")
    heading = header.at(column)  # pandas may head columns with their numbers
    if heading in labels and not _heads_labels(heading) and heading != str(column):
        raise RacError(f"line {header.line} of {path} has a label, but no image's file name")
    numbers = {label: re.fullmatch(r"0*(\d{1,18})([.,]00?)?", label) for label in labels}
    if all(numbers.values()):
        return [number[1] for label in labels if (number := numbers[label])]
    spellings: dict[str, str] = {}
    for label, _ in Counter(sorted(labels, reverse=True)).most_common():  # lower case wins a tie
        # A single letter's case is what tells classes of handwriting apart.
        usual = spellings.setdefault(label if len(label) == 1 else loosely(label), label)
        if usual != label:
            log.warning("In %s, the label %s is taken to be %s", path, label, usual)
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


def _folder_of(path: Path, names: Sequence[str]) -> Path:
    """Paths start from the table's folder, or else one of the usual ones."""
    probed = names[:: max(1, len(names) // _PROBED_ROWS)]
    for folder in (path.parent, path.with_suffix(""), path.parent / "images", Path()):
        if any((folder / name).is_file() for name in probed):
            return folder
    raise RacError(f"the images in {path} are not there: {names[0]} is looked for from {path.parent}")
