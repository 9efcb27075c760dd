"""Finding images and their classes in folders."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from rac_runtime.errors import RacError

# HEIC is listed so that such photos are reported as unreadable rather than passed over.
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)
Sample = tuple[Path, int]


def _visible(folder: Path) -> tuple[list[str], set[str]]:
    """The names in order, and those of them that are folders."""
    names, folders = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith((".", "__MACOSX")):
                names.append(entry.name)
                if entry.is_dir():
                    folders.add(entry.name)
    return sorted(names), folders


def image_files(folder: Path, _parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The images at any depth under a folder, in name order."""
    real = folder.resolve()
    if real in _parents:  # a link that loops
        return
    names, folders = _visible(folder)
    for name in names:
        path = folder / name
        if name in folders:
            yield from image_files(path, _parents | {real})
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def class_names(root: Path) -> list[str]:
    """The class folders in the order that torchvision's ImageFolder gives them."""
    if not root.is_dir():
        raise RacError(f"there is no folder {root}")
    names = sorted(_visible(root)[1])
    if not names:
        raise RacError(f"{root} has no class folders: put the images in {root / 'CLASS'} for each class")
    folded = set(map(_loosely, names))
    if "train" in folded and folded <= {"train", "val", "valid", "validation", "test"}:
        raise RacError(f"{root} holds splits, not classes: name one of them, such as {root / 'train'}")
    return names


def labelled_files(root: Path, classes: Sequence[str]) -> list[Sample]:
    """Each image under `root/CLASS`, with that class's position in `classes`."""
    samples: list[Sample] = []
    for name in class_names(root):
        if files := list(image_files(root / name)):
            label = class_label(name, classes, f"folder {root / name}")
            samples += [(path, label) for path in files]
    if not samples:
        raise RacError(f"there are no images in the class folders of {root}")
    return samples


def class_label(name: str, classes: Sequence[str], subject: str) -> int:
    """The position of a class, whose name may be in another letter case."""
    if name in classes:
        return classes.index(name)
    matches = [label for label, known in enumerate(classes) if _loosely(known) == _loosely(name)]
    if len(matches) != 1:
        shown = ", ".join(classes[:12]) + (", ..." if len(classes) > 12 else "")
        raise RacError(f"{subject} names none of the model's classes ({shown})")
    return matches[0]


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
