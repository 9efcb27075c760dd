"""What the commands share: one-line errors and the spelling of options."""

import logging
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
from PIL import Image

from rac_runtime.engines import ENGINES
from rac_runtime.errors import RacError, log, missing_package, printable
from rac_runtime.execute.gpu.executor import SCHEDULES

DONE_WITH_IMAGES_LEFT_OUT = 3
PATH = click.Path(path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
Callback = TypeVar("Callback", bound=Callable[..., Any])


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise click.UsageError(printable(" ".join(error.format_message().split()))) from error
    except ModuleNotFoundError as error:
        raise click.ClickException(str(missing_package(error))) from error
    except BrokenPipeError:
        raise  # click exits quietly when `head` has read enough
    except (RacError, OSError) as error:
        raise click.ClickException(printable(str(error))) from error


class _Echo(logging.Handler):
    errors = 0
    """Faults that were reported and worked around."""
    warned: set[str]
    """A file that is read twice is remarked on once."""

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR
        self.errors += is_error
        if record.levelno == logging.WARNING:
            if record.getMessage() in self.warned:
                return
            self.warned.add(record.getMessage())
        click.echo("Error: " * is_error + printable(record.getMessage()), err=True)


_TO_STDERR = _Echo()


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        _TO_STDERR.warned = set()
        log.addHandler(_TO_STDERR)
        log.setLevel(logging.INFO)
        # Unwinding on SIGTERM, as on Ctrl-C, removes caches and drafts.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        # Pillow's own limit is under what phones take. Ours applies in its place.
        pillow_s, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        errors = _TO_STDERR.errors
        try:
            with _one_line_errors():
                super().invoke(ctx)
        finally:
            signal.signal(signal.SIGTERM, previous)
            Image.MAX_IMAGE_PIXELS = pillow_s
        if _TO_STDERR.errors > errors:
            ctx.exit(DONE_WITH_IMAGES_LEFT_OUT)


def command(callback: Callable[..., None]) -> Command:
    settings = {"help_option_names": ["-h", "--help"], "show_default": True}
    version = click.version_option(package_name="rac-edge", message="%(package)s %(version)s")
    return version(click.command(cls=Command, context_settings=settings)(callback))


def choice(*names: str) -> Any:
    return click.Choice(names, case_sensitive=False)


class _Numbers(click.ParamType):  # type: ignore[type-arg]  # click 8.1's is not generic
    name = "n,n,..."

    def __init__(self, kind: type[int] | type[float]) -> None:
        self._kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return tuple(map(self._kind, re.split(r"[\s,;xX]+", value.strip("()[],; "))))
        except ValueError:
            self.fail(f"{value!r} is not a list of {self._kind.__name__}s separated by commas", param, ctx)


class _ImageSize(_Numbers):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        sides = super().convert(value, param, ctx)
        if re.fullmatch(r"\d,\d{3}", str(value).strip()):
            advice = f"write {value.replace(',', '')}, or HEIGHTxWIDTH"
            self.fail(f"the comma in {value!r} is ambiguous: {advice}", param, ctx)
        if len(sides) > 2:
            self.fail(f"{value!r} is neither SIDE nor HEIGHTxWIDTH", param, ctx)
        return sides[0], sides[-1]


def numbers(kind: type[int] | type[float]) -> Callable[[str], tuple[Any, ...]]:
    """An option type for lists as people type them: `7,8`, `7 8`, `[7, 8]` or `224x160`."""
    return _Numbers(kind)


image_size = _ImageSize(int)


def runtime_options(callback: Callback) -> Callback:
    """The options of every command that opens a bundle."""
    options = [
        click.option("--device", type=choice("cpu", "cuda", "jetson"), default="cpu"),
        click.option("--engine", help=f"One of {', '.join(ENGINES)}.  [default: as exported, or onnx]"),
        click.option(
            "--schedule", type=choice(*SCHEDULES), help="On a GPU.  [default: the first that works]"
        ),
        click.option("--threads", type=click.IntRange(1), help="CPU threads.  [default: one per core]"),
        click.option("--point", help="An operating point: fast, balanced or careful.  [default: balanced]"),
        click.option(
            "--delta",
            "thresholds",
            type=float,
            callback=lambda _context, _option, delta: None if delta is None else {"delta": delta},
            help="Confidence threshold in place of the calibrated one.",
        ),
    ]
    for option in reversed(options):
        callback = option(callback)
    return callback
