"""Regenerates benchmarks/results and the docs' tables for the reference workloads, with default settings.

Usage: python benchmarks/reference.py --data FOLDER --models FOLDER --work FOLDER [WORKLOAD...]
"""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import click
import numpy as np

from overheads import cut_trunk_ratio, scheduler_microseconds, start_seconds
from rac_benchmarks.bench.samples import labels_of, reporting_set, shuffled_samples
from rac_benchmarks.bench.yardstick import Yardstick
from rac_runtime import Classifier
from rac_runtime.commands.base import choice, command
from rac_runtime.engines import CPU_ENGINES
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import to_json, write_file
from tables import write_tables
from workloads import (
    RESULTS,
    TITLES,
    Folders,
    Workload,
    bench,
    folder_options,
    make,
    once,
    run_command,
    settings_of,
)

# The torch engine's parts are there so that PyTorch can be one of the peers.
_EXPORTS = {"fp32": ("bundle", "--engine", "torch"), "int8": ("bundle-int8", "--precision", "int8")}
_BATCHES, _THREADS = (1, 8, 64), (1, 2)
_TIMED_IMAGES = {32: 1024, 224: 128}  # by image height
_HEADLINE_FACTOR = 4  # at batch 1 on one thread
_RUN_FACTOR = 2
_LATENCY_LIMIT = 1.2
_LONG_RUNS = (10_000, 100_000)


def point_quality(bundle: Path, test: Path) -> dict[str, Any]:
    """Each operating point on every test image, beside max-softmax declining as many images."""
    samples = reporting_set(test).samples(Bundle(bundle).manifest.classes)
    yardstick, labels = Yardstick.of(bundle, samples), labels_of(samples)
    whole = yardstick.model
    errors_by_confidence = (whole.label != labels)[whole.confidence.argsort()]
    figures = {}
    with Classifier(bundle) as classifier:
        for name, point in classifier.points.items():
            classifier.set_point(name)
            result, quality = yardstick.measure(classifier)
            wrong = errors_by_confidence[np.count_nonzero(~result.decided) :].sum()
            figures[name] = {
                "point": point,
                "quality": quality.ours,
                "exit_shares": quality.exit_shares,
                "whole_accuracy": quality.whole.accuracy,
                "max_softmax_wrong_at_equal_no_decision": 100 * int(wrong) / len(labels),
                "worst_class_recall_change": min(
                    100 * (c.right - c.trunk_right) / c.images for c in quality.classes
                ),
            }
    return figures


def apart(record: Path, function: Callable[..., Any], *arguments: object) -> Any:
    """In another process, since this one must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return once(record, lambda: worker.submit(function, *arguments).result())


@contextmanager
def folder_of(bundle: Path, test: Path, count: int) -> Iterator[Path]:
    """Links to that many test images, repeated as needed."""
    samples = shuffled_samples(test, Bundle(bundle).manifest, count)
    with tempfile.TemporaryDirectory(dir=bundle.parent) as folder:
        for number, (path, _) in enumerate(islice(cycle(samples), count)):
            Path(folder, f"{number:06}{path.suffix}").symlink_to(path.resolve())
        yield Path(folder)


def through_rac_run(bundle: Path, test: Path, count: int, *options: object) -> Any:
    def step() -> dict[str, float]:
        with folder_of(bundle, test, count) as folder:
            return {"images": count, **run_command("rac-run", bundle, folder, *options, quiet=True)}

    return once(bundle.with_name(f"{bundle.name}{''.join(map(str, options))}-run{count}.json"), step)


def timings(bundle: Path, test: Path) -> Iterator[dict[str, Any]]:
    images = _TIMED_IMAGES[Bundle(bundle).manifest.preprocessing.height]
    for batch, threads in product(_BATCHES, _THREADS):
        setting = ["--batch", batch, "--threads", threads]
        limit = images * (_HEADLINE_FACTOR if batch == threads == 1 else 1)
        figures = bench(bundle, test, *setting, "--engine", "all", "--limit", limit)
        run = through_rac_run(bundle, test, images * _RUN_FACTOR, *setting, "--engine", figures["engine"])
        kept = ("batch", "threads", "speed_up", "ours", "whole", "engines", "peers", "machine")
        yield {key: figures[key] for key in kept} | {"images": limit, "rac_run": run}


def latency_limited(work: Path, test: Path) -> dict[str, Any]:
    run, bundle = work / "limited", work / "limited-bundle"
    make("rac-calibrate", run, "--from", work / "run", "--max-latency", _LATENCY_LIMIT)
    make("rac-export", bundle, run)
    images = _HEADLINE_FACTOR * _TIMED_IMAGES[Bundle(bundle).manifest.preprocessing.height]
    figures = bench(bundle, test, "--threads", 1, "--engine", "all", "--limit", images)
    return {key: figures[key] for key in ("speed_up", "ours", "whole")}


def measure(workload: Workload, with_long_runs: bool) -> dict[str, Any]:
    options, test, work = workload
    figures = {"calibrate": make("rac-calibrate", work / "run", *options)}
    for precision, (name, *flags) in _EXPORTS.items():
        bundle = work / name
        figures[precision] = {
            "export": make("rac-export", bundle, work / "run", *flags),
            "calibration": settings_of(Bundle(bundle).manifest),
            "points": apart(work / f"{name}-points.json", point_quality, bundle, test),
            "bench": list(timings(bundle, test)),
            "scheduler_microseconds": apart(work / f"{name}-scheduler.json", scheduler_microseconds, bundle),
            "start_seconds": {
                e: apart(work / f"{name}-start-{e}.json", start_seconds, bundle, e) for e in CPU_ENGINES
            },
            "cut_trunk_ratio": {
                e: apart(work / f"{name}-cut-{e}.json", cut_trunk_ratio, bundle, e) for e in CPU_ENGINES
            },
        }
    if figures["fp32"]["calibration"]["expected_worst_latency"] > _LATENCY_LIMIT:
        figures["latency_limited"] = latency_limited(work, test)
    if with_long_runs:
        figures["long_runs"] = [through_rac_run(work / "bundle-int8", test, count) for count in _LONG_RUNS]
    return figures


@command
@folder_options
@click.argument("names", type=choice(*TITLES), nargs=-1)
def main(names: tuple[str, ...], **folders: Path) -> None:
    """Measure the named workloads, or all of them."""
    for name in names or TITLES:
        figures = measure(Folders(**folders).workload(name), with_long_runs=name == "vgg16-cifar10")
        write_file(RESULTS / f"{name}.json", to_json(figures))
    write_tables()


if __name__ == "__main__":
    main()
