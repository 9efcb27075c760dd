"""Finding images in folders, and classes by name."""

import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from rac_runtime.errors import RacError
from rac_runtime.pixels.opening import starts_as_a_photo

IMAGE_SUFFIXES = tuple(
    ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()
)
# What systems and tools leave in folders.
_STRAYS = (
    ".",
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)


def _visible(folder: Path) -> tuple[list[str], set[str]]:
    """The names in order, and those of them that are folders."""
    names, folders = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(_STRAYS):
                names.append(entry.name)
                if entry.is_dir():
                    folders.add(entry.name)
    return sorted(names), folders


def subfolders(folder: Path) -> list[str]:
    """In the order that torchvision's ImageFolder gives them."""
    return sorted(_visible(folder)[1])


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def image_files(folder: Path, _parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The images at any depth under a folder, in name order. They are known by suffix or by content."""
    real = folder.resolve()
    if real in _parents:  # a link that loops
        return
    names, folders = _visible(folder)
    for name in names:
        if name in folders:
            yield from image_files(folder / name, _parents | {real})
        elif is_image(name) or starts_as_a_photo(folder / name):
            yield folder / name


def shared_depth(paths: Collection[Sequence[str]]) -> int:
    """How many leading folders they all have in common."""
    return len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))


def class_label(name: str, classes: Sequence[str], subject: str) -> int:
    """The position of a class, whose name may be in another letter case."""
    if name in classes:
        return classes.index(name)
    matches = [label for label, known in enumerate(classes) if loosely(known) == loosely(name)]
    if len(matches) != 1:
        shown = ", ".join(classes[:12]) + (", ..." if len(classes) > 12 else "")
        raise RacError(f"{subject} names none of the model's classes ({shown})")
    return matches[0]


def as_text(name: str | bytes) -> str:
    r"""A name that can be stored and printed: a byte that is not UTF-8 is spelt out, as in `caf\xe9`."""
    raw = name.encode(errors="surrogateescape") if isinstance(name, str) else name
    return raw.decode(errors="backslashreplace")


def loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", as_text(name)).casefold().rstrip(".")
