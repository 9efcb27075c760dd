"""rac-train"""

from pathlib import Path
from typing import Any

import click

from rac_runtime.commands.base import PATH, choice, command
from rac_runtime.commands.quantities import fraction, rate
from rac_runtime.commands.table_options import table_options
from rac_runtime.format.storage import check_place
from rac_training.options import MODELS, PIXEL_OPTIONS, given_pixels, model_options


@command
@click.option("--model", required=True, help=MODELS)
@click.option("--data", type=PATH, required=True, help="Labelled images: class folders, .csv or .npz.")
@click.option("-o", "--output", type=PATH, required=True, help="The .safetensors file to write.")
@click.option("--weights", type=PATH, help="A checkpoint to fine-tune, in place of a zoo's weights.")
@model_options
@click.option("--fine-tune/--from-scratch", default=None, help="[default: fine-tune what has weights]")
@click.option("--width", type=click.IntRange(1, 512), default=64, help="Maps in a built-in's first layer.")
@click.option("--epochs", type=click.IntRange(1), help="[default: 30, or 5 to fine-tune]")
@click.option("--batch", type=click.IntRange(2), help="[default: 128, or 32 to fine-tune]")
@click.option("--learning-rate", type=rate, help="[default: 0.1, or 2e-4 to fine-tune]")
@click.option(
    "--val-fraction",
    type=fraction(0.5),
    help="The share of each class to hold out for calibration.  [default: 0.1, or up to 0.3 to fine-tune]",
)
@click.option("--flip/--no-flip", default=True, help="Mirror images; turn off for digits and text.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--device", type=choice("cpu", "cuda"), default="cpu")
@table_options("data")
def main(data: Path, output: Path, device: str, **options: Any) -> None:
    """Train or fine-tune a classifier on labelled images. Repeat the command to resume it."""
    check_place(output)
    from rac_training.train import Recipe, train_trunk

    rest = {name: value for name, value in options.items() if name not in PIXEL_OPTIONS}
    accuracy = train_trunk(data, output, Recipe(pixels=given_pixels(options), **rest), device)
    click.echo(f"Wrote {output}: {accuracy:.2f}% on the held-out images")
