"""Options that name a file to write. Like `-o`, each replaces only what it wrote itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from rac_runtime.errors import RacError
from rac_runtime.format.storage import check_place

_MOST_BYTES = 64 << 20  # far more than any of them writes


class OutputFile(click.Path):
    """Checks the path before the work starts. `is_ours` tells an earlier output by its content."""

    def __init__(self, is_ours: Callable[[bytes], bool]) -> None:
        super().__init__(dir_okay=False, readable=False, path_type=Path)
        self._is_ours = is_ours

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        assert param and ctx
        path, option = Path(str(super().convert(value, param, ctx))), param.opts[-1]
        check_place(path)
        for taken, other in ctx.meta.setdefault(__name__, {}).items():
            if taken in (path.resolve(), *path.resolve().parents) or path.resolve() in taken.parents:
                raise RacError(f"{other} and {option} would both write {path}: give each its own file")
        ctx.meta[__name__][path.resolve()] = option
        if path.exists() and not self._is_replaceable(path):
            raise RacError(
                f"{path} exists and this command's {option} did not write it: "
                "choose another output, or remove it"
            )
        return path

    def _is_replaceable(self, path: Path) -> bool:
        """An empty file, as `mktemp` makes, has nothing to lose."""
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return False
        content = path.read_bytes()
        return not content or self._is_ours(content)


def json_of(shape: Any) -> Callable[[bytes], bool]:
    """Whether a file's content is JSON of this type, and not empty."""

    def fits(content: bytes) -> bool:
        try:
            return bool(msgspec.json.decode(content, type=shape))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return False

    return fits


def json_with(*keys: str) -> Callable[[bytes], bool]:
    """By a few keys, so that figures from an earlier release count as ours."""
    return json_of(msgspec.defstruct("Keys", list(keys)))
