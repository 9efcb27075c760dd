"""rac-run"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from rac_runtime.bundle import MAX_BATCH
from rac_runtime.classifier import Classifier, batched
from rac_runtime.commands import PATH, command, printable, runtime_options
from rac_runtime.errors import RacError
from rac_runtime.folders import image_files
from rac_runtime.images import Pixels, Preprocessing


class _Reader:
    """Reports what it cannot read, and goes on."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self.failed = False

    def read(self, sources: Sequence[Path]) -> Iterator[tuple[Path, Pixels]]:
        for source in sources:
            path = None
            for path in image_files(source) if source.is_dir() else [source]:
                try:
                    yield path, self._preprocessing.prepare(path)
                except RacError as error:
                    self._report(str(error))
            if path is None:
                self._report(f"there are no images in {source}")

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
    with Classifier(bundle, max_batch=batch, **options) as classifier:
        reader = _Reader(classifier.preprocessing)
        for group in batched(reader.read(images), classifier.max_batch):
            paths, pixels = zip(*group, strict=True)
            columns = (column.tolist() for column in classifier.classify(np.stack(pixels)))
            lines = [
                _line(as_json, str(path), label, classifier.classes[label], *rest)
                for path, label, *rest in zip(paths, *columns, strict=True)
            ]
            click.echo("\n".join(lines))
    if reader.failed:
        raise SystemExit(1)


def _line(
    as_json: bool, file: str, label: int, name: str, decided: bool, confidence: float, stage: int
) -> str:
    if as_json:
        record = {"file": file, "label": label, "class": name, "decided": decided}
        return json.dumps({**record, "confidence": round(confidence, 6), "exit": stage})
    verdict = "decided" if decided else "no decision"
    return f"{printable(file)}\t{label}\t{printable(name)}\t{verdict}\t{confidence:.4f}\t{stage}"
