"""From the names in a table to the files that they stand for."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from rac_runtime.errors import RacError
from rac_runtime.labelled.folders import image_files, is_image
from rac_runtime.labelled.grid import PROBED_ROWS


class Finder:
    """A name may lack its suffix and its folders, as long as only one file answers to it."""

    def __init__(self, table: Path, folder: Path | None) -> None:
        if folder and not folder.is_dir():
            raise RacError(f"there is no folder {folder}")
        self.root = folder or table.parent
        self._starts = (
            [folder] if folder else [self.root, table.with_suffix(""), self.root / "images", Path()]
        )
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def finds_any(self, names: Sequence[str]) -> bool:
        return bool(self._start(names)) or any(map(self._searched, _probed(names)))

    def files(self, names: Sequence[str]) -> list[Path | None]:
        """None where there is no such image. A missing file with a suffix is reported when it is read."""
        start = self._start(names)

        def file(name: str) -> Path | None:
            found = self._under(start, name) if start else self._searched(name)
            if len(found) > 1:
                remedy = "its suffix in the table" if found[0].parent == found[1].parent else "--image-folder"
                raise RacError(f"{name} could be {found[0]} or {found[1]}: give {remedy}")
            if found:
                return found[0]
            return self.root / _posix(name) if is_image(name) else None

        return list(map(file, names))

    def _start(self, names: Sequence[str]) -> Path | None:
        """The first of the usual folders from which paths lead to files."""
        probed = _probed(names)
        for start in self._starts:
            # Path's own tests raise on a name that is too long.
            if any(os.path.isfile(file) for name in probed for file in self._under(start, name)):  # noqa: PTH113
                return start
        return None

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


def _posix(name: str) -> str:
    return name.replace("\\", "/")


def _probed(names: Sequence[str]) -> Sequence[str]:
    return names[:: max(1, len(names) // PROBED_ROWS)]
