"""rac-run"""

import json
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from rac_runtime.classifier import Classifier
from rac_runtime.commands.base import PATH, command, runtime_options
from rac_runtime.errors import RacError, printable
from rac_runtime.format.bundle import MAX_BATCH
from rac_runtime.format.verdicts import Decision
from rac_runtime.labelled.folders import image_files


class _Files:
    """Lists the images, and reports what cannot be read without stopping."""

    def __init__(self) -> None:
        self.pending: deque[Path] = deque()
        """Listed, and not yet decided."""
        self.failed = False

    def under(self, sources: Sequence[Path]) -> Iterator[Path]:
        for source in sources:
            path = None
            for path in image_files(source) if source.is_dir() else [source]:
                self.pending.append(path)
                yield path
            if path is None:
                self._report(f"there are no images in {source}")

    def skip(self, _position: int, error: RacError) -> None:
        self.pending.popleft()
        self._report(str(error))

    def _report(self, message: str) -> None:
        self.failed = True
        click.echo(f"Error: {printable(message)}", err=True)


@command
@click.argument("bundle", type=PATH)
@click.argument("images", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")
@click.option("--batch", type=click.IntRange(1, MAX_BATCH), help="Images per call.  [default: 64]")
@runtime_options
def main(bundle: Path, images: tuple[Path, ...], as_json: bool, batch: int | None, **options: Any) -> None:
    """Classify IMAGES (files or folders) with BUNDLE.

    Prints a line for each image: file, label, class, decided, confidence, exit.
    """
    files = _Files()
    with Classifier(bundle, max_batch=batch, **options) as classifier:
        for decision in classifier.stream(files.under(images), files.skip, ahead=sys.maxsize):
            click.echo(
                _line(as_json, str(files.pending.popleft()), classifier.classes[decision.label], decision)
            )
    if files.failed:
        raise SystemExit(1)


def _line(as_json: bool, file: str, name: str, decision: Decision) -> str:
    _, label, decided, confidence, stage = decision
    if as_json:
        record = {"file": file, "label": label, "class": name, "decided": decided}
        return json.dumps({**record, "confidence": round(confidence, 6), "exit": stage})
    verdict = "decided" if decided else "no decision"
    # "./" leaves a path as good as it was, and a spreadsheet's own mark for text is an apostrophe.
    file, name = _as_text(file, "./"), _as_text(name, "'")
    return f"{file}\t{label}\t{name}\t{verdict}\t{confidence:.4f}\t{stage}"


def _as_text(name: str, prefix: str) -> str:
    """A cell that neither opens a quote in a CSV reader nor is a formula in a spreadsheet."""
    is_active = name.lstrip(" ").startswith(tuple('"=+-@')) and not re.fullmatch(r"-\d+", name)
    return prefix * is_active + printable(name)
