"""rac-export"""

from pathlib import Path

import click

from rac_export.export import ENGINES, export
from rac_runtime.bundle import DEFAULT_BATCH, MAX_BATCH
from rac_runtime.commands import PATH, choice, command


@command
@click.argument("source", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The bundle folder to write.")
@click.option("--engine", type=choice(*ENGINES), default="onnx", help="ONNX parts are always included.")
@click.option("--precision", type=choice("fp32"), default="fp32", expose_value=False)
@click.option(
    "--max-batch",
    type=click.IntRange(1, MAX_BATCH),
    default=DEFAULT_BATCH,
    help="The largest batch that TensorRT engines take.",
)
def main(source: Path, output: Path, engine: str, max_batch: int) -> None:
    """Export the run in SOURCE as a bundle, checked against PyTorch.

    With --engine trt, SOURCE may be a bundle, and torch is not needed.
    """
    export(source, output, engine=engine, max_batch=max_batch)
    click.echo(f"Wrote {output}")
