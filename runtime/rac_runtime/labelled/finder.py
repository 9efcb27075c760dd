"""From the names in a table to the files that they stand for."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from rac_runtime.errors import RacError
from rac_runtime.labelled.folders import image_files, is_image, shared_depth, subfolders
from rac_runtime.labelled.grid import PROBED_ROWS
from rac_runtime.labelled.sets import words
from rac_runtime.labelled.split_names import NAMES


class Finder:
    """A name may lack its suffix and its folders, as long as only one file answers to it."""

    def __init__(self, table: Path, folder: Path | None) -> None:
        if folder and not folder.is_dir():
            raise RacError(f"there is no folder {folder}")
        self.root = folder or table.parent
        self._table = None if folder else table
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def finds_any(self, names: Sequence[str]) -> bool:
        return any(_exists(found) for found in self.candidates(_probed(names)))

    def files(self, names: Sequence[str]) -> list[Path | None]:
        """None where there is no such image. A missing file with a suffix is reported when it is read."""
        if len(starts := self._starts(names)) > 1:
            raise RacError(
                f"the images of {self._table} could be in {starts[0]} or {starts[1]}: give --image-folder"
            )

        def file(name: str, found: list[Path]) -> Path | None:
            if len(found) > 1:
                remedy = "its suffix in the table" if found[0].parent == found[1].parent else "--image-folder"
                raise RacError(f"{name} could be {found[0]} or {found[1]}: give {remedy}")
            if found:
                return found[0]
            return self.root / _posix(name) if is_image(name) else None

        return list(map(file, names, self.candidates(names)))

    def candidates(self, names: Sequence[str]) -> list[list[Path]]:
        """The files that each name could stand for."""
        if starts := self._starts(names):
            return [[file for start in starts for file in self._under(start, name)] for name in names]
        if not any(map(self._searched, _probed(names))):
            # Paths from another machine: the folders that they all start with are that machine's.
            paths = [_posix(name).split("/") for name in names]
            for dropped in range(1, shared_depth([path[:-1] for path in paths if path[1:]]) + 1):
                rest = ["/".join(path[dropped:]) for path in paths]
                if self._leads(self.root, rest):
                    return [self._under(self.root, name) for name in rest]
        return list(map(self._searched, names))

    def _starts(self, names: Sequence[str]) -> list[Path]:
        """The usual folders from which the names lead to files, and any that has as good a claim."""
        if self._table is None:
            return [self.root] if self._leads(self.root, names) else []
        own = self._table.with_suffix("")
        starts = [start for start in (self.root, own, self.root / "images") if self._leads(start, names)]
        starts = starts or [start for start in [Path()] if self._leads(start, names)]
        if starts and own not in starts:  # val.csv may mean val_images
            near = [folder / name for folder in (self.root, starts[0]) for name in subfolders(folder)]
            starts += [f for f in near if _meaning(f.name) & _meaning(own.name) and self._leads(f, names)]
        distinct: dict[tuple[str, ...], Path] = {}
        for start in starts:  # absolute paths and links lead to the same files from several folders
            files = (file for name in _probed(names) for file in self._under(start, name))
            distinct.setdefault(tuple(map(os.path.realpath, files)), start)
        return list(distinct.values())

    def _leads(self, start: Path, names: Sequence[str]) -> bool:
        return any(_exists(self._under(start, name)) for name in _probed(names))

    def _under(self, start: Path, name: str) -> list[Path]:
        path = start / _posix(name)
        if is_image(name):
            return [path]
        if not name:
            return []
        if path.parent not in self._listings:
            listed = sorted(path.parent.iterdir()) if os.path.isdir(path.parent) else []  # noqa: PTH112
            self._listings[path.parent] = _by_name([file for file in listed if is_image(file.name)])
        return self._listings[path.parent].get(path.name, [])

    def _searched(self, name: str) -> list[Path]:
        """The images at any depth whose path ends in the name."""
        *folders, last = PurePosixPath(_posix(name)).parts or [""]
        files = self._everything.get(last, [])
        return [file for file in files if list(file.parts[-1 - len(folders) : -1]) == folders]

    @cached_property
    def _everything(self) -> dict[str, list[Path]]:
        return _by_name(list(image_files(self.root)))


def _by_name(files: Sequence[Path]) -> dict[str, list[Path]]:
    """With the suffix and without."""
    named: dict[str, list[Path]] = {}
    for file in files:
        for name in (file.name, file.stem):
            named.setdefault(name, []).append(file)
    return named


def _exists(files: Sequence[Path]) -> bool:
    return any(map(os.path.isfile, files))  # Path's own test raises on a name that is too long


def _meaning(name: str) -> set[str]:
    return {NAMES.get(word, word) for word in words(name)}


def _posix(name: str) -> str:
    return name.replace("\\", "/")


def _probed(names: Sequence[str]) -> Sequence[str]:
    return names[:: max(1, len(names) // PROBED_ROWS)]
