"""What every reader of labelled images gives."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rac_runtime.errors import RacError
from rac_runtime.format.manifest import check_class_count
from rac_runtime.labelled.folders import class_label
from rac_runtime.pixels.images import Pixels

Source = Path | Pixels
Sample = tuple[Source, int]
Split = Literal["train", "val", "test"]
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LABEL_WORDS = frozenset("label labels class classes category target targets y".split())
MISSING_LABELS = frozenset("NA N/A #N/A <NA> nan NaN NULL".split())


@dataclass(frozen=True)
class LabelledSet:
    origin: Path
    images: Sequence[Source]
    labels: Sequence[int]
    """Positions in `classes`."""
    classes: Sequence[str]
    numbered: bool = False
    """The classes are numbers, which may stand for a model's outputs."""
    doubtful: Mapping[str, str] = field(default_factory=dict)
    """Labels such as `NA`, in the positions after `classes`. Each has its error for a model that lacks it."""

    def __post_init__(self) -> None:
        check_class_count(len(self.classes))
        if not len(self.images):
            raise RacError(f"there are no images in {self.origin}")

    @classmethod
    def named(
        cls, origin: Path, images: Sequence[Source], names: Sequence[str], doubtful: Mapping[str, str] = {}
    ) -> "LabelledSet":
        """From each image's class name. Numbers sort by value."""
        sure = set(names) - doubtful.keys()
        numbered = all(name.isdecimal() for name in sure)
        classes = sorted(sure, key=int if numbered else str)
        positions = {name: label for label, name in enumerate([*classes, *doubtful])}
        return cls(origin, images, [positions[name] for name in names], classes, numbered, doubtful)

    def samples(self, classes: Sequence[str] | None = None) -> list[Sample]:
        """With labels that are positions in a model's `classes`, by default the set's own."""
        known = classes or self.classes
        numbers = {int(name): label for label, name in enumerate(known) if re.fullmatch(r"-?\d+", name)}
        named_by_numbers = len(numbers) == len(set(known) - MISSING_LABELS)
        by_number = numbers if named_by_numbers else dict(enumerate(range(len(known))))

        def position(name: str) -> int:
            if name in self.doubtful:
                if name not in known:
                    raise RacError(self.doubtful[name])
            elif self.numbered and int(name) in by_number:
                return by_number[int(name)]
            return class_label(name, known, f"in {self.origin}, {name}")

        names = [*self.classes, *self.doubtful]
        positions = {label: position(names[label]) for label in sorted(set(self.labels))}
        return [(image, positions[label]) for image, label in zip(self.images, self.labels, strict=True)]


Splits = Mapping[Split | None, Callable[[], LabelledSet]]
"""Each is read when it is asked for. Images that are not divided have the key None."""


def words(name: str) -> list[str]:
    """Of a heading or a key, however it is spelt: `x_train`, `Image Path`, `classId`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
