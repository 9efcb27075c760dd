"""A table's text as a header and rows of cells."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from rac_runtime.errors import RacError, log
from rac_runtime.labelled.folders import is_image, loosely
from rac_runtime.labelled.sets import LABEL_WORDS, words

PROBED_ROWS = 200
_SEPARATORS = "|\t;, "  # of two that fit alike, the earlier is taken
_IMAGE_WORDS = frozenset("image img photo file filename filepath path name full relative id code".split())
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_LABEL_SUFFIXES = ("", "name", "id", "index", "idx")


def _heads_images(heading: str) -> bool:
    return bool(words(heading)) and _IMAGE_WORDS.issuperset(words(heading))


def heads_labels(heading: str) -> bool:
    first, *rest = words(heading) or [""]
    return first in LABEL_WORDS - {"y"} and "".join(rest) in _LABEL_SUFFIXES


def whole_number(value: str) -> int | None:
    """As `7`, `07`, `7.0` or NumPy's `7.000e+00`. In `7,000` the zeros may be thousands."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d", value) and float(value).is_integer():
        return int(float(value))
    found = re.fullmatch(r"0*(\d{1,18})([.,]00?)?", value)
    return int(found[1]) if found else None


def flag(value: str) -> bool | None:
    number = whole_number(value)
    return _FLAGS.get(loosely(value) if number is None else str(number))


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Grid:
    path: Path
    separator: str
    above: list[Row]
    """Titles and the header."""
    header: Row
    """With no cells, where the table has none."""
    rows: list[Row]

    @classmethod
    def parse(cls, path: Path, text: str, headings: Collection[str], finds: Callable[[str], bool]) -> "Grid":
        """`headings` are those that the user named, which mark the header as the usual ones do.

        `finds` tells whether a cell is the id of an image.
        """

        def known(row: Row) -> int:
            named = {loosely(heading) for heading in headings if not heading.isdecimal()}
            found = sum(_heads_images(c) or heads_labels(c) or loosely(c) in named for c in row.cells)
            return found * (sum(map(bool, row.cells)) > 1 or not row.at(0))  # a lone word is a title

        def fit(separator: str) -> tuple[int, int, int]:
            """A wrong separator splits only the rows that happen to hold it."""
            split = [row for row in islice(_rows(path, text, separator), PROBED_ROWS) if len(row.cells) > 1]
            return (
                sum(any(map(is_image, row.cells)) for row in split),
                max(map(known, split), default=0),
                len(split),
            )

        separator = max(_SEPARATORS, key=fit)
        rows = list(_rows(path, text, separator))
        header, start = _header(rows[:PROBED_ROWS], known, finds)
        body = [row for row in rows[start:] if row.cells != header.cells]
        if not any(len(row.cells) > 1 for row in body):
            raise RacError(f"{path} has no row with an image's name and a label beside it")
        if unsure := [str(row.line) for row in rows[:start] if row != header or not known(row)]:
            log.warning(
                "In %s, taken for a title or header, and not for an image: line %s", path, ", ".join(unsure)
            )
        grid = cls(path, separator, rows[:start], header, body)
        grid._check_widths()
        return grid

    def _check_widths(self) -> None:
        """A separator inside a value would cut it short, and move the values after it."""
        width = len(self.header.cells) or mode(len(row.cells) for row in self.rows)
        for row in self.rows:
            # Between spaces, an empty cell cannot be told from a value that has fewer words than others.
            if any(row.cells[width:]) or (self.separator == " " and len(row.cells) < width):
                raise self.fault(
                    row,
                    f"does not have the table's {width} cells: "
                    f"put quotes around any value with {self.separator!r} in it",
                )

    def filled_columns(self) -> list[int]:
        width = max(len(row.cells) for row in self.rows)
        return [column for column in range(width) if any(row.at(column) for row in self.rows)]

    def column(self, name: str) -> int:
        """By its heading, or else by its number from 1."""
        headed = [c for c, heading in enumerate(self.header.cells) if loosely(heading) == loosely(name)]
        if len(headed) == 1:
            return headed[0]
        if name.isdecimal() and int(name) - 1 in self.filled_columns():
            return int(name) - 1
        raise RacError(f"{self.path} needs one column {name!r}, and has {self.names(self.filled_columns())}")

    def names(self, columns: Collection[int]) -> str:
        return ", ".join(self.header.at(column) or f"column {column + 1}" for column in columns)

    def values(self, column: int) -> list[str]:
        return [row.at(column) for row in self.rows]

    def has_flags(self, column: int) -> bool:
        """An empty cell is a flag that is not set."""
        return all(flag(value) is not None for value in set(self.values(column)) - {""})

    def fault(self, row: Row, cause: str) -> RacError:
        return RacError(f"line {row.line} of {self.path} {cause}")


def _header(rows: list[Row], known: Callable[[Row], int], finds: Callable[[str], bool]) -> tuple[Row, int]:
    """And the position at which the images start. `known` counts a row's familiar headings."""
    above = list(takewhile(lambda row: not any(map(is_image, row.cells)), rows))
    if any(map(known, above)):
        header = max(above, key=known)
        return header, above.index(header) + 1
    start = len(above)
    if start == len(rows):  # with no suffixes, a header is a first row with no image and no value of another
        first = rows[0].cells if rows[1:] else []
        recurs = any(cell and cell == row.at(c) for row in rows[1:] for c, cell in enumerate(first))
        start = int(len(first) > 1 and not recurs and not any(map(finds, first)))
    is_header = start and len(rows[start - 1].cells) == len(rows[start].cells)
    return rows[start - 1] if is_header else Row(0, []), start


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Those that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield Row(line, list(filter(None, stripped)) if separator == " " else stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise RacError(f"line {line} of {path} opens a quote that never closes, or is no table's") from error
