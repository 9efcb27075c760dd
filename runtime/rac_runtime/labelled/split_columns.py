"""The columns that divide a table's rows. One that looks like it is either used or refused."""

from collections import Counter
from collections.abc import Sequence

from rac_runtime.labelled.folders import loosely
from rac_runtime.labelled.grid import Grid, Row, flag
from rac_runtime.labelled.sets import SPLIT_NAMES, Split, words

_NAMES: dict[str, Split] = {**SPLIT_NAMES, "dev": "val"}
_HEADINGS = (["set"], ["subset"], ["phase"], ["usage"])


def is_headed_as_a_split(heading: str) -> bool:
    said = words(heading)
    flags = said[:1] == ["is"] and _split_in(heading) is not None
    return flags or said in _HEADINGS or bool({"split", "partition"} & set(said))


def holds_splits(grid: Grid, column: int) -> bool:
    """Whatever its heading. A class or a note may say "train" too, but not in most rows."""
    counts = Counter(value for value in grid.values(column) if value)
    if _split_in(grid.header.at(column)) and all(flag(value) is not None for value in counts):
        return True
    named = sum(n for value, n in counts.items() if _split_in(value) and not any(map(str.isdigit, value)))
    return 2 * named > counts.total()


def splits_of_rows(grid: Grid, columns: Sequence[int]) -> Sequence[Split | None]:
    """A column names each row's split, or flags the rows of the split in its heading, as `is_test` does."""
    if not columns:
        return [None] * len(grid.rows)
    flagged = {column: _split_in(grid.header.at(column)) for column in columns}
    # Rows that are only known not to be for training are never calibrated on unasked.
    unflagged: Split = "test" if "train" in flagged.values() else "train"

    def said(row: Row, column: int) -> Split | None:
        value = loosely(row.at(column))
        if value in _NAMES:
            return _NAMES[value]
        if flagged[column] and flag(value) is not None:
            return flagged[column] if flag(value) else None
        raise grid.fault(
            row,
            f"has the split {row.at(column)!r} in {grid.names([column])}: "
            f"write {'true or false' if flagged[column] else 'train, val or test'}, "
            "or give --split-column with another column or none",
        )

    def split(row: Row) -> Split:
        named = {name for column in columns if (name := said(row, column))}
        if len(named) > 1:
            raise grid.fault(row, f"has two splits in {grid.names(columns)}: choose with --split-column")
        return named.pop() if named else unflagged

    return list(map(split, grid.rows))


def _split_in(text: str) -> Split | None:
    named = {_NAMES[word] for word in words(text) if word in _NAMES}
    return named.pop() if len(named) == 1 else None
