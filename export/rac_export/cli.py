"""rac-export"""

from pathlib import Path
from typing import Any

import click

from rac_export.export import PRECISIONS, export
from rac_runtime.commands.base import PATH, choice, command
from rac_runtime.commands.quantities import megabytes
from rac_runtime.commands.table_options import table_options
from rac_runtime.engines import ENGINES
from rac_runtime.format.bundle import DEFAULT_BATCH, MAX_BATCH


@command
@click.argument("source", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The bundle folder to write.")
@click.option("--engine", type=choice(*ENGINES), help="[default: onnx for a run; a bundle keeps its own]")
@click.option(
    "--precision", type=choice(*PRECISIONS), help="[default: fp32 for a run; a bundle keeps its own]"
)
@click.option(
    "--val", "validation", type=PATH, help="Labelled images on which to recheck the thresholds here."
)
@click.option(
    "--max-batch",
    type=click.IntRange(1, MAX_BATCH),
    help=f"The largest batch that TensorRT engines take.  [default: {DEFAULT_BATCH}, or the bundle's]",
)
@click.option(
    "--workspace", "workspace_mb", type=megabytes, help="TensorRT's scratch memory: 256, 256M or 1G."
)
@table_options("validation")
def main(source: Path, output: Path, **options: Any) -> None:
    """Export the run in SOURCE as a bundle, checked against PyTorch.

    With --engine trt or --val, SOURCE may be a bundle, and torch is not needed.
    """
    export(source, output, **options)
    click.echo(f"Wrote {output}")
