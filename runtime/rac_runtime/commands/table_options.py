"""The options with which a command says how to read a table."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, cast

import click

from rac_runtime.commands.base import PATH, Callback
from rac_runtime.errors import RacError
from rac_runtime.labelled.table import NO_SPLIT, SUFFIXES, Table

_OPTIONS = [
    click.option("--image-column", help="In a table: its heading, or its number from 1."),
    click.option("--label-column", multiple=True, help="Repeat it where each class has a column."),
    click.option("--split-column", help=f"The one with train, val and test, or {NO_SPLIT}."),
    click.option("--image-folder", type=PATH, help="Holds a table's images.  [default: found beside it]"),
]
_SECOND_FOLDER = click.option("--val-image-folder", type=PATH, help="The same for --val, if it differs.")


def table_options(*sources: str) -> Callable[[Callback], Callback]:
    """The options named in `sources` reach the command as a `Table` where they are a table's path."""

    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def with_tables(**options: Any) -> None:
            names = ("image_column", "label_column", "split_column", "image_folder", "val_image_folder")
            given = {name: value for name in names if (value := options.pop(name, None))}
            tables = [name for name in sources if _is_table(options[name])]
            for name in given:
                if not (sources[-1] in tables if name == "val_image_folder" else tables):
                    raise RacError(f"--{name.replace('_', '-')} is for labels in a table, and none is given")
            second = {"image_folder": given.pop("val_image_folder")} if "val_image_folder" in given else {}
            for name in tables:
                options[name] = Table(options[name], **given | ({} if name == sources[0] else second))
            callback(**options)

        decorated: Callable[..., None] = with_tables
        for option in reversed(_OPTIONS + [_SECOND_FOLDER] * (len(sources) > 1)):
            decorated = option(decorated)
        return cast(Callback, decorated)

    return decorate


def _is_table(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in SUFFIXES and not path.is_dir()
