"""rac-train"""

from pathlib import Path
from typing import Any

import click

from rac_runtime.commands import PATH, choice, command, image_size, numbers


@command
@click.option("--model", required=True, help="vgg16, resnet18, resnet34 or file.py:builder.")
@click.option("--data", type=PATH, required=True, help="A folder with one folder of images per class.")
@click.option("-o", "--output", type=PATH, required=True, help="The .safetensors file to write.")
@click.option("--size", type=image_size, default="32", help="Input size: SIDE or HEIGHTxWIDTH.")
@click.option("--mean", type=numbers(float), help="Per channel, on pixels from 0 to 1.  [default: measured]")
@click.option("--std", type=numbers(float), help="Per channel.  [default: measured]")
@click.option("--crop", type=float, default=1.0, help="The central fraction of a photo to keep.")
@click.option("--width", type=click.IntRange(1, 512), default=64, help="Maps in the first layer.")
@click.option("--epochs", type=click.IntRange(1), default=30)
@click.option("--batch", type=click.IntRange(2), default=128)
@click.option("--learning-rate", type=click.FloatRange(0, min_open=True), default=0.1)
@click.option(
    "--val-fraction",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.1,
    help="The share of each class to hold out for calibration.",
)
@click.option("--flip/--no-flip", default=True, help="Mirror images; turn off for digits and text.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0)
@click.option("--device", type=choice("cpu", "cuda"), default="cpu")
def main(data: Path, output: Path, device: str, **recipe: Any) -> None:
    """Train a classifier on class folders. Repeat the command to resume it."""
    from rac_training.trunk import Recipe, train_trunk

    accuracy = train_trunk(data, output, Recipe(**recipe), device)
    click.echo(f"Wrote {output}: {accuracy:.2f}% on the held-out images")
