"""rac-demo: the whole job on a slice of Fashion-MNIST that ships with the package."""

import shlex
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

from rac_benchmarks.bench.cli import main as bench
from rac_calibration.cli import main as calibrate
from rac_export.cli import main as export
from rac_runtime import RacError
from rac_runtime.cli import main as run
from rac_runtime.commands.base import PATH, command
from rac_runtime.errors import require
from rac_runtime.format.storage import check_place
from rac_training.cli import main as train

DATA = Path(__file__).parent / "data" / "fashion-mnist.npz"
CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
)
_MARKER = ".rac-demo"
_BUDGET_SECONDS_PER_EPOCH = 10


def write_images(folder: Path, per_class: int | None = None) -> None:
    """As SPLIT/CLASS/N.png. The arrays are [class, image, 28, 28]."""
    with np.load(DATA) as splits:
        for split, classes in splits.items():
            for name, images in zip(CLASSES, classes, strict=True):
                (folder / split / name).mkdir(parents=True, exist_ok=True)
                for number, pixels in enumerate(images[:per_class]):
                    Image.fromarray(pixels).save(folder / split / name / f"{number:03}.png")


@command
@click.option("-o", "--output", type=PATH, default="rac-demo-output", help="The folder to work in.")
@click.option("--epochs", type=click.IntRange(1), default=10)
def main(output: Path, epochs: int) -> None:
    """Train, calibrate, export, run and benchmark a slim VGG16 on Fashion-MNIST."""
    began = time.perf_counter()
    for package in ("torch", "onnxscript", "onnxruntime"):
        require(package)
    check_place(output / _MARKER)
    if output.exists() and any(output.iterdir()) and not (output / _MARKER).exists():
        raise RacError(f"{output} exists and rac-demo did not write it: choose another output, or remove it")
    output.mkdir(parents=True, exist_ok=True)
    (output / _MARKER).touch()
    click.echo("Data: Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence, Zalando SE)")
    write_images(output)
    weights, images, tests = output / "trunk.safetensors", output / "train", output / "test"
    recipe = ["--model", "vgg16", "--width", 24, "--epochs", epochs, "--batch", 64, "--val-fraction", 0.18]
    page = output / "report.html"
    budget = ["--time-budget", f"{_BUDGET_SECONDS_PER_EPOCH * epochs}s"]
    steps: list[tuple[str, click.Command, list[object]]] = [
        ("rac-train", train, [*recipe, "--data", images, "-o", weights]),
        ("rac-calibrate", calibrate, ["--weights", weights, "--data", images, *budget, "-o", output / "run"]),
        ("rac-export", export, [output / "run", "-o", output / "bundle"]),
        ("rac-run", run, [output / "bundle", *(tests / name / "000.png" for name in CLASSES[:4])]),
        ("rac-bench", bench, [output / "bundle", "--data", tests, "--threads", 1, "--report", page]),
    ]
    for name, step, values in steps:
        arguments = list(map(str, values))
        click.secho(f"\n$ {name} {shlex.join(arguments)}", bold=True)
        step.main(arguments, name, standalone_mode=False)
    click.echo(f"\nDone in {time.perf_counter() - began:.0f} s. The bundle is {output / 'bundle'}")
