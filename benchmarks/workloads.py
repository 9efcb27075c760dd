"""The reference workloads, and the commands that the benchmark scripts run on them."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from rac_benchmarks.bench.samples import half_of, reporting_set
from rac_runtime.commands.base import PATH
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled import in_batches
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels

HERE = Path(__file__).parent
RESULTS = HERE / "results"
_IMAGENET = ["--mean", ".485,.456,.406", "--std", ".229,.224,.225"]
_CIFAR = {
    "vgg16-cifar10": ("vgg16", "vgg16_cifar10.safetensors", ".4914,.4822,.4465", ".247,.2435,.2616"),
    "resnet56-cifar10": ("resnet56_cifar10", "resnet56_cifar10.th", *_IMAGENET[1::2]),
    "resnet56-cifar100": (
        "resnet56_cifar100",
        "resnet56_cifar100.pt",
        ".507,.4865,.4409",
        ".2673,.2564,.2761",
    ),
}
TITLES = {
    "vgg16-cifar10": "VGG16/C10",
    "resnet56-cifar10": "R56/C10",
    "resnet56-cifar100": "R56/C100",
    "resnet18-imagenette": "R18/Imagenette",
}


class Workload(NamedTuple):
    options: list[object]
    """For rac-calibrate."""
    test: Path
    work: Path


@dataclass(frozen=True)
class Folders:
    data: Path
    models: Path
    work: Path

    def workload(self, name: str) -> Workload:
        work = self.work / name
        if name not in _CIFAR:
            return self._imagenette(work)
        builder, weights, mean, std = _CIFAR[name]
        images = self.data / name.partition("-")[2]
        if builder == "vgg16":
            val, test = images / "val", images / "test"
        else:  # the ResNets were trained on the whole official training set, so half the test set calibrates
            val, test = (_half_as_files(images / "test", work, parity) for parity in (0, 1))
        model = [
            "--model",
            f"{self.models / 'architectures.py'}:{builder}",
            "--weights",
            self.models / weights,
        ]
        pixels = ["--size", 32, "--mean", mean, "--std", std]
        return Workload([*model, *pixels, "--data", images / "train", "--val", val], test, work)

    def _imagenette(self, work: Path) -> Workload:
        images, weights = self.data / "imagenette2-320", work / "trunk.safetensors"
        code, data = HERE / "imagenette_resnet18.py", ["--data", images / "train"]
        if not weights.exists():
            recipe = ["--epochs", 1, "--batch", 32, "--learning-rate", 0.003, "--val-fraction", 0.3]
            pixels = ["--size", 224, "--crop", 0.95, *_IMAGENET]
            run_command("rac-train", "--model", f"{code}:pretrained", *data, *pixels, *recipe, "-o", weights)
        return Workload(["--model", f"{code}:untrained", "--weights", weights, *data], images / "test", work)


def folder_options(callback: Callable[..., None], required: bool = True) -> Callable[..., None]:
    for name, text in (
        ("--work", "Where runs and bundles go. Finished steps found there are not repeated."),
        ("--models", "Holds architectures.py and the CIFAR weights."),
        ("--data", "Holds cifar10, cifar100 and imagenette2-320, with class folders in each split."),
    ):
        callback = click.option(name, type=PATH, required=required, help=text)(callback)
    return callback


def run_command(name: str, *arguments: object, quiet: bool = False) -> dict[str, float]:
    """Wall time and peak resident memory. This process stays small, since a child's peak starts from it."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(name), *map(str, arguments)],
        stdout=subprocess.DEVNULL if quiet else None,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{name} failed")
    return {
        "seconds": round(time.perf_counter() - began, 2),
        "peak_memory_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


def once(record: Path, step: Callable[[], Any]) -> Any:
    """A step's figures, from an earlier try if that finished."""
    if not record.exists():
        write_file(record, to_json(step()))
    return json.loads(record.read_text())


def make(name: str, output: Path, *arguments: object) -> Any:
    return once(output.with_suffix(".json"), lambda: run_command(name, *arguments, "-o", output))


def bench(bundle: Path, test: Path, *options: object) -> Any:
    report = bundle.with_name(f"{bundle.name}{''.join(map(str, options))}-bench.json")
    if not report.exists():
        run_command("rac-bench", bundle, "--data", test, *options, "--json", report)
    figures = json.loads(report.read_text())
    del figures["calibration"], figures["quality"]["classes"]
    return figures


def settings_of(manifest: Manifest) -> dict[str, Any]:
    record = msgspec.to_builtins(manifest.calibration)
    return {key: value for key, value in record.items() if key not in ("validation", "ladder")}


def load_images(folder: Path, manifest: Manifest) -> tuple[Pixels, Labels]:
    samples = reporting_set(folder).samples(manifest.classes)
    (everything,) = in_batches(samples, manifest.preprocessing, len(samples))
    return everything


def _half_as_files(test: Path, work: Path, parity: int) -> Path:
    """Files, since rac-run is timed on them too."""
    labelled, half = reporting_set(test), work / ("even", "odd")[parity]
    for file, label in half_of(labelled, parity):
        (folder := half / labelled.classes[label]).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.name)
    return half
