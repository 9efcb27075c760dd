"""rac-stress"""

from pathlib import Path
from typing import Any

import click

from rac_benchmarks.stress.robustness import ATTACKED_IMAGES, robustness_text, stress
from rac_runtime import RacError
from rac_runtime.commands.base import PATH, command, runtime_options
from rac_runtime.commands.outputs import OutputFile, json_with
from rac_runtime.commands.table_options import table_options
from rac_runtime.errors import printable
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled.folders import image_files

_MOST_ATTACKED = 1000
_FIGURES = OutputFile(json_with("softmax_threshold", "corruptions", "foreign", "attacks"))


@command
@click.argument("bundle", type=PATH)
@click.option("--data", type=PATH, required=True, help="Test images: class folders, .csv or .npz.")
@click.option("--foreign", type=PATH, multiple=True, help="A folder of images of other things; repeatable.")
@click.option("--attack", type=PATH, help="The bundle's run, from which to make Carlini-Wagner examples.")
@click.option("--attacked-images", type=click.IntRange(1, _MOST_ATTACKED), default=ATTACKED_IMAGES)
@click.option("--limit", type=click.IntRange(1), help="Use only this many test images, drawn at random.")
@click.option("--json", "json_path", type=_FIGURES, help="Also write the figures here.")
@runtime_options
@table_options("data")
def main(bundle: Path, data: Path, foreign: tuple[Path, ...], json_path: Path | None, **options: Any) -> None:
    """Measure BUNDLE beside max-softmax on corrupted, foreign and adversarial images."""
    for folder in foreign:
        if not folder.is_dir() or not any(image_files(folder)):
            raise RacError(f"--foreign takes a folder of images, and {folder} is not one")
    report = stress(bundle, data, foreign={printable(str(f)): image_files(f) for f in foreign}, **options)
    click.echo(robustness_text(report))
    if json_path:
        write_file(json_path, to_json(report))
