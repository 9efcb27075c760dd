"""Calibration's time and memory on 5,000 photos, on ten times as many, and on 1,000 classes.

Usage: python benchmarks/scale.py --data FOLDER --work FOLDER
"""

import random
from collections.abc import Iterable
from pathlib import Path

import click

from families import FINE_TUNED, calibrated
from rac_runtime.commands.base import PATH, command
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled.folders import image_files
from rac_runtime.pixels.images import decode
from rac_training.data.holdout import fingerprint
from reference import apart
from tables import write_tables
from workloads import RESULTS, make

_FAMILY = "MobileNetV3"


def write_crops(photos: Iterable[tuple[Path, Path]], count: int) -> None:
    """Of each photo, into its folder: squares of 50% to 100% of its shorter side, at 288 px."""
    for path, folder in photos:
        folder.mkdir(parents=True, exist_ok=True)
        image, draws = decode(path), random.Random(path.name)
        for number in range(count):
            side = min(image.size) * draws.uniform(0.5, 1)
            left, top = (draws.uniform(0, size - side) for size in image.size)
            crop = image.resize((288, 288), box=(left, top, left + side, top + side))
            crop.save(folder / f"{path.stem}-{number}.jpg", quality=90)


def ten_times(photos: Path, weights: Path, root: Path) -> None:
    """Crops of the photos that fine-tuning held out are the validation images."""
    from rac_training.models.weights import read_record

    held_out = set(read_record(weights).held_out)
    splits = ((path, "val" if fingerprint(path) in held_out else "train") for path in image_files(photos))
    write_crops(((path, root / split / path.parent.name) for path, split in splits), 10)


def thousand_classes(photos: Path, root: Path) -> None:
    """One photo a class, so both splits are crops of the same: fit to measure cost, and not accuracy."""
    write_crops(((path, root / "train" / path.stem) for path in image_files(photos)), 5)
    for path in image_files(root / "train"):
        if path.stem.endswith(("-3", "-4")):
            (root / "val" / path.parent.name).mkdir(parents=True, exist_ok=True)
            path.rename(root / "val" / path.parent.name / path.name)


@command
@click.option("--data", type=PATH, required=True, help="Holds imagenette2-320 and imagenet-sample-images.")
@click.option("--work", type=PATH, required=True, help="As for families.py.")
@click.option("--prepare", is_flag=True, help="Stop before the timing, which needs an idle machine.")
def main(data: Path, work: Path, prepare: bool) -> None:
    """For MobileNetV3 at 224 px."""
    weights, many, wide = work / _FAMILY / "trunk.safetensors", work / "many", work / "wide"
    figures = {"5,000 photos, 10 classes": calibrated(_FAMILY, data, work)[0]}
    apart(work / "many-written.json", ten_times, work / "photos", weights, many)
    apart(work / "wide-written.json", thousand_classes, data / "imagenet-sample-images", wide)
    pretrained = ["--model", FINE_TUNED[_FAMILY], "--data", wide, "--time-budget", 4]
    cost = make("rac-calibrate", work / "wide-run", *pretrained)
    if prepare:
        return
    options = ["--weights", weights, "--data", many, "--time-budget", 10]
    figures["50,000 photos, 10 classes"] = make("rac-calibrate", work / "many-run", *options)
    figures["5,000 photos, 1,000 classes"] = {"peak_memory_mb": cost["peak_memory_mb"]}
    write_file(RESULTS / "scale.json", to_json(figures))
    write_tables()


if __name__ == "__main__":
    main()
