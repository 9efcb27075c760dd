"""Regenerates each reference workload's file in benchmarks/results, with default settings throughout.

Usage: python benchmarks/reference.py --data FOLDER --models FOLDER --work FOLDER [WORKLOAD...]
"""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from rac_runtime import Classifier
from rac_runtime.bundle import Bundle
from rac_runtime.commands import choice, command
from rac_runtime.quality import compare
from rac_runtime.storage import to_json, write_file
from workloads import (
    NAMES,
    RESULTS,
    Folders,
    Workload,
    bench,
    folder_options,
    load_images,
    make,
    once,
    settings_of,
)

_TIMED = ((1, 1), (64, 2))  # batch, threads
_TIMED_IMAGES = {32: 2048, 224: 384}  # by image height


def point_quality(bundle: Path, test: Path) -> dict[str, Any]:
    """Each operating point on every test image, beside max-softmax declining as many images."""
    manifest = Bundle(bundle).manifest
    images, labels = load_images(test, manifest)
    with Classifier(bundle, whole=True) as classifier:
        whole = classifier.classify(images)
    errors_by_confidence = (whole.label != labels)[whole.confidence.argsort()]
    figures = {}
    with Classifier(bundle) as classifier:
        for name, point in classifier.points.items():
            classifier.set_point(name)
            result = classifier.classify(images)
            quality = compare(result, whole, labels, manifest.plan.exit_ops(manifest.whole), 0)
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


def measure(workload: Workload) -> dict[str, Any]:
    run, bundle = workload.work / "run", workload.work / "bundle"
    figures = {
        "calibrate": make("rac-calibrate", run, *workload.options),
        "export": make("rac-export", bundle, run),
    }
    manifest = Bundle(bundle).manifest
    figures["calibration"] = settings_of(manifest)
    with ProcessPoolExecutor(1) as worker:
        figures["points"] = once(
            workload.work / "points.json",
            lambda: worker.submit(point_quality, bundle, workload.test).result(),
        )
    limit = ["--limit", _TIMED_IMAGES[manifest.preprocessing.height]]
    figures["bench"] = [bench(bundle, workload.test, "--batch", b, "--threads", t, *limit) for b, t in _TIMED]
    return figures


@command
@folder_options
@click.argument("names", type=choice(*NAMES), nargs=-1)
def main(names: tuple[str, ...], **folders: Path) -> None:
    """Measure the named workloads, or all of them."""
    for name in names or NAMES:
        write_file(RESULTS / f"{name}.json", to_json(measure(Folders(**folders).workload(name))))


if __name__ == "__main__":
    main()
