"""Takes each family of models from its name to a measured bundle, with default targets.

Usage: python benchmarks/families.py --data FOLDER --work FOLDER [FAMILY...]
"""

import json
import shutil
from itertools import islice
from pathlib import Path
from typing import Any

import click

from rac_benchmarks.demo import write_images
from rac_runtime.commands.base import PATH, choice, command
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled.folders import image_files, subfolders
from reference import apart, point_quality
from tables import write_tables
from workloads import RESULTS, bench, make, run_command, settings_of

FINE_TUNED = {
    "MobileNetV3": "timm:mobilenetv3_large_100.ra_in1k",
    "EfficientNet": "timm:efficientnet_b0.ra_in1k",
    "ConvNeXt": "timm:convnext_atto.d2_in1k",
}
FROM_SCRATCH = {
    "ResNet": "torchvision:resnet18",
    "VGG": "torchvision:vgg11_bn",
    "MobileNetV2": "torchvision:mobilenet_v2",
    "RegNet": "torchvision:regnet_y_400mf",
    "DenseNet": "torchvision:densenet121",
}
_PHOTOS_PER_CLASS = 500
_TIMED_IMAGES = 512


def five_thousand_photos(data: Path, work: Path) -> Path:
    source, folder = data / "imagenette2-320" / "train", work / "photos"
    for name in subfolders(source):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for path in islice(image_files(source / name), _PHOTOS_PER_CLASS):
            if not (folder / name / path.name).exists():
                shutil.copyfile(path, folder / name / path.name)
    return folder


def calibrated(family: str, data: Path, work: Path) -> tuple[Any, Path]:
    """What calibration cost, and the test images. The run is in the family's folder."""
    weights = work / family / "trunk.safetensors"
    if family in FINE_TUNED:
        images, test = five_thousand_photos(data, work), data / "imagenette2-320" / "test"
        recipe, budget = ["--model", FINE_TUNED[family], "--epochs", 2], []
    else:
        images, test = work / "fashion" / "train", work / "fashion" / "test"
        if not images.exists():
            write_images(images.parent)
        recipe = ["--model", FROM_SCRATCH[family], "--from-scratch", "--size", 32, "--crop", 1]
        recipe += ["--epochs", 2, "--batch", 64, "--learning-rate", 0.02, "--val-fraction", 0.3]
        budget = ["--time-budget", 1]
    if not weights.exists():
        run_command("rac-train", *recipe, "--data", images, "-o", weights)
    return make("rac-calibrate", work / family / "run", "--weights", weights, "--data", images, *budget), test


def measure(family: str, data: Path, work: Path, timed: bool) -> dict[str, Any]:
    (_, test), bundle = calibrated(family, data, work), work / family / "bundle"
    make("rac-export", bundle, work / family / "run")
    points = apart(work / family / "points.json", point_quality, bundle, test)
    speeds = {}
    for point in ("balanced", "fast") if timed else ():
        same = point == "fast" and points[point]["point"] == points["balanced"]["point"]
        options = ["--threads", 1, "--engine", "all", "--limit", _TIMED_IMAGES]
        figures = bench(bundle, test, *options, "--point", "balanced" if same else point)
        speeds[point] = {
            key: figures[key] for key in ("speed_up", "ours", "whole", "engines", "peers", "machine")
        }
    return {
        "model": (FINE_TUNED | FROM_SCRATCH)[family],
        "calibration": settings_of(Bundle(bundle).manifest),
        "points": points,
        "bench": speeds,
    }


@command
@click.option("--data", type=PATH, required=True, help="Holds imagenette2-320.")
@click.option("--work", type=PATH, required=True, help="Finished steps found there are not repeated.")
@click.option("--prepare", is_flag=True, help="Stop before the timing, which needs an idle machine.")
@click.argument("families", type=choice(*FINE_TUNED, *FROM_SCRATCH), nargs=-1)
def main(data: Path, work: Path, prepare: bool, families: tuple[str, ...]) -> None:
    """Measure the named families, or all of them."""
    path = RESULTS / "families.json"
    for family in families or FINE_TUNED | FROM_SCRATCH:
        figures = measure(family, data, work, timed=not prepare)
        if not prepare:
            write_file(
                path, to_json((json.loads(path.read_text()) if path.exists() else {}) | {family: figures})
            )
    if not prepare:
        write_tables()


if __name__ == "__main__":
    main()
