"""The columns that divide a table's rows. One that looks like it is either used or refused."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from rac_runtime.errors import RacError
from rac_runtime.labelled.folders import loosely, shared_depth
from rac_runtime.labelled.grid import Grid, Row, flag
from rac_runtime.labelled.sets import Split, words
from rac_runtime.labelled.split_names import NAMES, other_words, paired, split_in

_HEADINGS = (["set"], ["subset"], ["phase"], ["usage"])


def is_headed_as_a_split(heading: str) -> bool:
    said = words(heading)
    flags = heading.lower().startswith("is") and _is_only_a_split(heading)
    return flags or said in _HEADINGS or bool({"split", "partition", "holdout"} & set(said))


def holds_splits(grid: Grid, column: int) -> bool:
    """Whatever its heading. A class or a note may say "train" too, but not in most rows."""
    counts = Counter(value for value in grid.values(column) if value)
    named = sum(n for value, n in counts.items() if split_in(value) and not any(map(str.isdigit, value)))
    return 2 * named > counts.total() or (_is_only_a_split(grid.header.at(column)) and grid.has_flags(column))


def check_unused(grid: Grid, column: int, labels: Sequence[Hashable]) -> None:
    """To pass over a column that may divide the rows could train on test rows."""
    heading = grid.header.at(column)
    if (split := split_in(heading)) and (grid.has_flags(column) or not other_words(heading)):
        raise _doubt(grid, column, f"may mark its {split} rows in {heading}")
    values = set(grid.values(column))
    # Beside the labels, even one plain "test" is more likely a split than not.
    plain = {value for value in values if loosely(value) in NAMES}
    if len(values) > 1 and (said := plain or _splits_among(zip(grid.values(column), labels, strict=True))):
        raise _doubt(grid, column, f"has {min(said)!r} in {grid.names([column])}")


def splits_of_folders(
    grid: Grid, image: int, files: Sequence[Path], labels: Sequence[int], asked: bool
) -> Sequence[Split | None]:
    """A table may have drawn its rows from old splits, so their folders divide it only when `asked`."""
    folders = [file.parent.parts for file in files]
    shared = shared_depth(folders)
    names = _splits_among(
        (name, label) for own, label in zip(folders, labels, strict=True) for name in own[shared:]
    )
    found = [next((split_in(name) for name in own[shared:] if name in names), None) for own in folders]
    if asked and None in found:
        row = grid.rows[found.index(None)]
        raise grid.fault(row, "is in no split's folder: give --split-column with another column or none")
    if not asked and len(set(found)) > 1:
        raise _doubt(grid, image, f"has only some of its images in folders named {min(names)}")
    return found if asked else [None] * len(files)


def splits_of_rows(grid: Grid, columns: Sequence[int]) -> Sequence[Split | None]:
    """A column names each row's split, or flags the rows of the split in its heading, as `is_test` does."""
    if not columns:
        return [None] * len(grid.rows)
    flagged = {column: split_in(grid.header.at(column)) for column in columns}
    only_flags = set(filter(grid.has_flags, columns))
    # Rows that are only known not to be for training are never calibrated on unasked.
    unflagged: Split = "test" if "train" in flagged.values() else "train"

    def said(row: Row, column: int) -> Split | None:
        value = loosely(row.at(column))
        if value in NAMES:
            return NAMES[value]
        if flagged[column] and (column in only_flags or flag(value) is not None):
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


def _is_only_a_split(heading: str) -> bool:
    return split_in(heading) is not None and not other_words(heading)


def _splits_among(labelled: Iterable[tuple[str, Hashable]]) -> set[str]:
    """Of names with their rows' labels. A split has several classes, where `test_tube` is only one."""
    distinct = Counter(name for name, _ in set(labelled))
    return paired(distinct) | {name for name, classes in distinct.items() if classes > 1 and split_in(name)}


def _doubt(grid: Grid, column: int, cause: str) -> RacError:
    return RacError(
        f"{grid.path} {cause}: give --split-column {column + 1} if that divides the rows, "
        "or else --split-column none"
    )
