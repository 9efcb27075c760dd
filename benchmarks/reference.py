"""Regenerates benchmarks/results: each reference workload through every command, with default settings.

Usage: python benchmarks/reference.py --cifar10 FOLDER --models FOLDER --work FOLDER [WORKLOAD...]
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click

from rac_runtime.commands import PATH, choice, command
from rac_runtime.folders import class_names, image_files
from rac_runtime.storage import to_json, write_file

RESULTS = Path(__file__).parent / "results"
_TIMED = ((1, 1), (64, 1), (1, 2), (64, 2))  # batch, threads
_AGREEMENT_BATCHES = (1, 7, 64)


class Workload(NamedTuple):
    builder: str
    weights: str
    mean: str
    std: str
    trained_on_val: bool


WORKLOADS = {
    "vgg16-cifar10": Workload(
        "vgg16", "vgg16_cifar10.safetensors", ".4914,.4822,.4465", ".247,.2435,.2616", trained_on_val=False
    ),
    "resnet56-cifar10": Workload(
        "resnet56_cifar10", "resnet56_cifar10.th", ".485,.456,.406", ".229,.224,.225", trained_on_val=True
    ),
}


def run_command(name: str, *arguments: object) -> dict[str, float]:
    """Wall time and peak resident memory. This process stays small, since a child's peak starts from it."""
    began = time.perf_counter()
    process = subprocess.Popen([Path(sys.executable).with_name(name), *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{name} failed")
    return {
        "seconds": round(time.perf_counter() - began),
        "peak_memory_mb": round(usage.ru_maxrss * 1024 / 1e6),
    }


def halves(test: Path, work: Path) -> tuple[Path, Path]:
    """The even and the odd positions of each class's sorted files."""
    folders = work / "even", work / "odd"
    for name in class_names(test):
        for position, file in enumerate(image_files(test / name)):
            (folders[position % 2] / name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folders[position % 2] / name / file.name)
    return folders


def agreement(run: Path, bundle: Path, test: Path) -> dict[int, float]:
    """By batch size, the percentage of images on which the bundle decides as PyTorch does."""
    import numpy as np

    from rac_calibration.run import Run
    from rac_runtime import Classifier

    reference = Run.load(run)
    images = np.stack([reference.manifest.preprocessing.prepare(file) for file in image_files(test)])
    expected = reference.decide(images)
    shares = {}
    for batch in _AGREEMENT_BATCHES:
        with Classifier(bundle, max_batch=batch) as classifier:
            shares[batch] = 100 * float(classifier.classify(images).same_decision(expected).mean())
    return shares


def measure(workload: Workload, cifar10: Path, models: Path, work: Path) -> dict[str, Any]:
    val, test = (
        halves(cifar10 / "test", work) if workload.trained_on_val else (cifar10 / "val", cifar10 / "test")
    )
    run, bundle, report = work / "run", work / "bundle", work / "report.json"
    model = [
        "--model",
        f"{models / 'architectures.py'}:{workload.builder}",
        "--weights",
        models / workload.weights,
    ]
    pixels = ["--size", 32, "--mean", workload.mean, "--std", workload.std]
    figures: dict[str, Any] = {
        "calibrate": run_command(
            "rac-calibrate", *model, *pixels, "--data", cifar10 / "train", "--val", val, "-o", run
        ),
        "export": run_command("rac-export", run, "-o", bundle),
        "bench": [],
    }
    for batch, threads in _TIMED:
        run_command(
            "rac-bench", bundle, "--data", test, "--batch", batch, "--threads", threads, "--json", report
        )
        figures["bench"].append(json.loads(report.read_text()))
    with ProcessPoolExecutor(1) as worker:
        figures["agreement_with_pytorch"] = worker.submit(agreement, run, bundle, test).result()
    return figures


@command
@click.option("--cifar10", type=PATH, required=True, help="Holds train, val and test as class folders.")
@click.option("--models", type=PATH, required=True, help="Holds architectures.py and the weights.")
@click.option("--work", type=PATH, required=True, help="Where runs and bundles go.")
@click.argument("names", type=choice(*WORKLOADS), nargs=-1)
def main(cifar10: Path, models: Path, work: Path, names: tuple[str, ...]) -> None:
    """Measure the named workloads, or all of them."""
    for name in names or WORKLOADS:
        write_file(RESULTS / f"{name}.json", to_json(measure(WORKLOADS[name], cifar10, models, work / name)))


if __name__ == "__main__":
    main()
