"""Which split a folder's name, a heading or a value speaks of."""

import re
from collections.abc import Collection

from rac_runtime.labelled.sets import SPLIT_NAMES, Split, words

NAMES: dict[str, Split] = {**SPLIT_NAMES, "dev": "val"}
_FILLERS = frozenset("is set data dataset split image images img imgs".split())
_RUN_TOGETHER = re.compile(f"(?:is)?({'|'.join(NAMES)})(?:set|data)?")


def split_in(text: str) -> Split | None:
    """As in `Training`, `istest` and `seg_train`, but also in `test_tube`."""
    named = {NAMES[found[1]] for word in words(text) if (found := _RUN_TOGETHER.fullmatch(word))}
    return named.pop() if len(named) == 1 else None


def other_words(text: str) -> tuple[str, ...]:
    """What it says beside a split: nothing for `is_test` and `training_set`."""
    return tuple(word for word in words(text) if word not in _FILLERS and not _RUN_TOGETHER.fullmatch(word))


def paired(names: Collection[str]) -> set[str]:
    """Those that differ from another in their split alone, as `seg_train` and `seg_test` do."""
    named = [name for name in names if split_in(name)]
    splits: dict[tuple[str, ...], set[Split | None]] = {}
    for name in named:
        splits.setdefault(other_words(name), set()).add(split_in(name))
    return {name for name in named if len(splits[other_words(name)]) > 1}
