"""Folders and files that are written whole or not at all, and checked when read."""

import ctypes
import hashlib
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import msgspec

from rac_runtime.errors import RacError

Kind = Literal["run", "bundle"]
FORMAT_VERSION = 5
INDEX = "index.json"
REPORT = "report.html"
"""In a run, with no checksum: moving or changing it must not cost anyone their training."""
MAX_JSON_BYTES = 16 << 20
_CHUNK = 4 << 20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _Header(msgspec.Struct):
    """The fields that every format version shares."""

    format: str
    version: int


class _Index(_Header):
    sha256: dict[str, str]


class StoredFolder:
    """A run or bundle on disk. Each file is checked against its checksum when read."""

    def __init__(self, path: str | os.PathLike[str], kind: Kind) -> None:
        self.path = Path(path)
        self.kind = kind
        found = stored_kind(self.path)
        if found != kind:
            raise RacError(f"{self.path} is a {found}, not a {kind}")
        index = _read_index(self.path)
        version = msgspec.json.decode(index, type=_Header).version
        self.is_current = version == FORMAT_VERSION
        if version > FORMAT_VERSION:
            raise RacError(f"{kind} {self.path} has format version {version}: upgrade rac-edge to open it")
        try:
            self.checksums = msgspec.json.decode(index, type=_Index).sha256
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.damaged(f"{INDEX}: {error}") from error
        root = self.path.resolve()
        for name in self.checksums:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise self.damaged(f"{name} points outside the folder")
            if not os.path.isfile(root / name):  # noqa: PTH113 (Path's raises on a name that is too long)
                raise self.damaged(f"{name} is missing")
            if root not in (root / name).resolve().parents:
                raise self.damaged(f"{name} is a link that points outside the folder")

    def read(self, name: str, limit: float = math.inf) -> bytes:
        if name not in self.checksums:
            raise self.damaged(f"{name} is missing")
        if (self.path / name).stat().st_size > limit:
            raise self.damaged(f"{name} is over the limit of {limit / 2**20:g} MB")
        content = (self.path / name).read_bytes()
        self._check(name, [content])
        return content

    @contextmanager
    def verifying(self) -> Iterator[None]:
        """Checks every file on another thread, while the block loads the few that it needs."""

        def verify() -> None:
            for name in self.checksums:
                with (self.path / name).open("rb") as file:
                    self._check(name, iter(partial(file.read, _CHUNK), b""))

        with ThreadPoolExecutor(1, "rac-verifier") as verifier:
            verified = verifier.submit(verify)
            yield
            verified.result()

    def _check(self, name: str, chunks: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        if digest.hexdigest() != self.checksums[name]:
            raise self.damaged(f"{name} does not match its checksum")

    def damaged(self, cause: str) -> RacError:
        return RacError(f"{self.kind} {self.path} is damaged: {cause}")


def _read_index(folder: Path) -> bytes:
    if (folder / INDEX).stat().st_size > MAX_JSON_BYTES:
        raise RacError(f"{folder / INDEX} is over the limit of {MAX_JSON_BYTES >> 20} MB")
    return (folder / INDEX).read_bytes()


def stored_kind(path: Path) -> str:
    if not path.is_dir():
        raise RacError(f"there is no folder {path}")
    if not (path / INDEX).is_file():
        raise RacError(f"{path} is not a rac-edge run or bundle, or is damaged: it has no {INDEX}")
    try:
        header = msgspec.json.decode(_read_index(path), type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RacError(f"{path / INDEX} is damaged: {error}") from error
    return header.format.removeprefix("rac-edge-")


class FolderDraft:
    """A folder being written, which can be opened for checking before it takes its final place."""

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path = path
        self._index = _Index(f"rac-edge-{kind}", FORMAT_VERSION, {})

    def write(self, name: str, content: bytes) -> None:
        _write_durably(self.path / name, content)
        if name != REPORT:
            self._index.sha256[name] = hashlib.sha256(content).hexdigest()
        _write_durably(self.path / INDEX, to_json(self._index))


def check_place(path: Path) -> None:
    """Refuses an output that could not be written, or that would become part of a run or bundle."""
    parents = [folder for folder in path.resolve().parents if folder.exists()]
    if parents and not (parents[0].is_dir() and os.access(parents[0], os.W_OK)):
        raise RacError(f"{path} cannot be written: {parents[0]} is not a folder that you may write in")
    for folder in parents:
        try:
            kind = stored_kind(folder)
        except (RacError, OSError):
            continue
        if kind in get_args(Kind):
            raise RacError(f"{path} would be inside the {kind} {folder}: choose an output outside it")


def check_replaceable(path: Path, kind: Kind) -> None:
    """Refuses an output folder that holds anything we did not write."""
    if path.resolve() == Path.cwd() or os.path.ismount(path.resolve()):
        raise RacError(f"the folder {path} cannot be replaced: choose another output, such as {path / kind}")
    check_place(path)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        index = msgspec.json.decode(_read_index(path), type=_Index)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        index = None
    if index is None or index.format != f"rac-edge-{kind}":
        raise RacError(f"{path} exists and is not a {kind}: choose another output, or remove it")
    ours = {INDEX, ".DS_Store", *index.sha256, *[REPORT] * (kind == "run")}
    for file in path.rglob("*"):
        name = file.relative_to(path).as_posix()
        if name not in ours and (file.is_symlink() or not file.is_dir()):
            raise RacError(
                f"{path} holds {name}, which rac-edge did not write: move it or choose another output"
            )


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder on the same file system as `path`, so that renames are atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as scratch:
        yield Path(scratch)


@contextmanager
def writing_folder(path: Path, kind: Kind) -> Iterator[FolderDraft]:
    """Replaces `path` with the draft only if the block succeeds."""
    check_replaceable(path, kind)
    target = path.resolve()
    with scratch_beside(target) as scratch:
        draft = FolderDraft(scratch / target.name, kind)
        yield draft
        check_replaceable(path, kind)
        if _exchanged(draft.path, target):
            return
        # Outside the scratch folder, so that no failure between the renames can delete it.
        previous = scratch.with_name(f"{scratch.name}.previous")
        replacing = target.exists()
        if replacing:
            target.rename(previous)
        try:
            draft.path.rename(target)
        except BaseException:
            if replacing and not target.exists():
                previous.rename(target)
            raise
        if replacing:
            shutil.rmtree(previous)


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can, so that a kill finds one or the other in place."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(swap and not swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE))


def write_file(path: Path, content: bytes) -> None:
    target = path.resolve()
    with scratch_beside(target) as scratch:
        _write_durably(scratch / target.name, content)
        (scratch / target.name).replace(target)


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def _write_durably(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
