"""What every reader of labelled images gives."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class LabelledSet:
    origin: Path
    images: Sequence[Source]
    labels: Sequence[int]
    """Positions in `classes`."""
    classes: Sequence[str]
    numbered: bool = False
    """The classes are numbers, which may stand for a model's outputs."""

    def __post_init__(self) -> None:
        check_class_count(len(self.classes))
        if not len(self.images):
            raise RacError(f"there are no images in {self.origin}")

    @classmethod
    def named(cls, origin: Path, images: Sequence[Source], names: Sequence[str]) -> "LabelledSet":
        """From each image's class name. Numbers sort by value."""
        numbered = all(name.isdecimal() for name in names)
        classes = sorted(set(names), key=int if numbered else str)
        positions = {name: label for label, name in enumerate(classes)}
        return cls(origin, images, [positions[name] for name in names], classes, numbered)

    def samples(self, classes: Sequence[str] | None = None) -> list[Sample]:
        """With labels that are positions in a model's `classes`, by default the set's own."""
        known = classes or self.classes
        numbers = map(int, known) if all(name.isdecimal() for name in known) else range(len(known))
        by_number = {number: label for label, number in enumerate(numbers)}

        def position(name: str) -> int:
            if self.numbered and int(name) in by_number:
                return by_number[int(name)]
            return class_label(name, known, f"in {self.origin}, {name}")

        positions = {label: position(self.classes[label]) for label in sorted(set(self.labels))}
        return [(image, positions[label]) for image, label in zip(self.images, self.labels, strict=True)]


Splits = Mapping[Split | None, Callable[[], LabelledSet]]
"""Each is read when it is asked for. Images that are not divided have the key None."""


def words(name: str) -> list[str]:
    """Of a heading or a key, however it is spelt: `x_train`, `Image Path`, `classId`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
