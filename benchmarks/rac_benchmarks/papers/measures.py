"""The figures behind the tables, on test images. Each is kept as a file, so that none is measured twice."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from scipy.io import loadmat

from rac_benchmarks.bench.measure import benchmark
from rac_benchmarks.bench.samples import reporting_set, shuffled_samples
from rac_benchmarks.bench.yardstick import Yardstick
from rac_benchmarks.papers.published import DELTA
from rac_benchmarks.papers.subject import Subject
from rac_benchmarks.stress.robustness import stress
from rac_calibration.prepare.job import prepared_job
from rac_calibration.prepare.saved_steps import resumable
from rac_calibration.rac import FittedBanks
from rac_calibration.run import Run
from rac_calibration.search import PAPER_DELTAS
from rac_runtime import Classifier
from rac_runtime.errors import log
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.record import CompoundRecord, RacRecord, Record
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled.folders import image_files
from rac_runtime.pixels.images import ImageSource, marked
from rac_runtime.report.summary import selected_classes

_TIMED_IMAGES = 2000
_CORRUPTED_FOR_RAC = 2500  # it runs most of the trunk, and no table of its paper needs these
_SWEPT_LAYERS = range(5, 14)
_SWEPT_KS = (8, 16, 32, 64, 128, 256)
_WEAK_PERCENTILE = 20


def figures(subject: Subject, step: str) -> Any:
    """`step` is a measure and a policy, such as "quality-rac"."""
    path, (measure, policy) = subject.work / f"{step}.json", step.split("-")
    kept = msgspec.json.decode(path.read_bytes()) if path.exists() else None
    if kept and (measure != "robustness" or kept["foreign"].keys() == _foreign(subject.data).keys()):
        log.info("Reusing %s", path)
        return kept
    write_file(path, content := to_json(_MEASURES[measure](subject, policy)))
    return msgspec.json.decode(content)


def _quality(subject: Subject, policy: str) -> dict[str, Any]:
    bundle = subject.bundle(policy)
    manifest = Bundle(bundle).manifest
    record = manifest.calibration
    yardstick = Yardstick.of(bundle, shuffled_samples(subject.test, manifest, None))
    with Classifier(bundle) as ours:
        _, comparison = yardstick.measure(ours)
    accuracies = np.array([row.trunk_right / row.images for row in comparison.classes])
    found = msgspec.to_builtins(msgspec.structs.replace(comparison, classes=[])) | {
        "parameters": sum(parameter.numel() for parameter in subject.inputs.model.parameters()),
        "convolutions": max(Run.load(subject.run(policy)).trunk.layers),
        "weak_classes": int((accuracies <= np.percentile(accuracies, _WEAK_PERCENTILE)).sum()),
        "settings": _choices(record),
    }
    selected = (
        {"selected": selected_classes(record, comparison)} if isinstance(record, CompoundRecord) else {}
    )
    return dict(found, **selected)


def _choices(record: Record) -> dict[str, object]:
    if isinstance(record, CompoundRecord):
        return {"pairs": record.pairs}
    return {"layers": record.layers} | (
        {"k": record.k} if isinstance(record, RacRecord) else {"parts": record.parts}
    )


def _speed(subject: Subject, policy: str) -> dict[str, Any]:
    report = benchmark(
        subject.bundle(policy), subject.test, engine="all", threads=1, limit=_TIMED_IMAGES
    ).report
    return {"ours": report.ours, "whole": report.whole, "machine": report.machine}


def _robustness(subject: Subject, policy: str) -> object:
    return stress(
        subject.bundle(policy),
        subject.test,
        foreign=_foreign(subject.data),
        attack=subject.run(policy),
        corrupted_images=None if policy == "auto" else _CORRUPTED_FOR_RAC,
    )


def _foreign(data: Path) -> dict[str, Iterable[ImageSource]]:
    folders = {"tiny-imagenet-200": data / "tiny-imagenet-200" / "test", "lsun": data / "lsun"}
    folders["scenes"] = data / "scenes"
    found: dict[str, Iterable[ImageSource]] = {
        name: image_files(folder)
        for name, folder in folders.items()
        if folder.is_dir() and any(image_files(folder))
    }
    if "lsun" in found:
        found.pop("scenes", None)
    if (digits := data / "svhn" / "test_32x32.mat").is_file():
        found["svhn"] = list(marked(loadmat(digits)["X"].transpose(3, 0, 1, 2), False))
    return found


def _sweeps(subject: Subject, _: str) -> dict[str, Any]:
    """Nothing is chosen here, so the banks are scored on the test images."""
    inputs, (layers, k) = subject.inputs, subject.setup.banks
    test = reporting_set(subject.test).samples(inputs.classes)
    with (
        resumable(subject.work / "sweeps.resume") as workspace,
        prepared_job(
            inputs.model, inputs.training, test, (), inputs.classes, inputs.preprocessing, None, workspace
        ) as job,
    ):
        swept = [layer for n, layer in job.trunk.layers.items() if n in (*_SWEPT_LAYERS, *layers)]
        ks = sorted({*_SWEPT_KS, k})
        banks = FittedBanks(job, swept, ks)
    sweeps: dict[str, list[tuple[tuple[int, ...], int, list[float]]]] = {
        "layers": [(pair, k, [DELTA]) for pair in pairwise(layer.number for layer in swept)],
        "k": [(layers, each, [DELTA]) for each in ks],
        "delta": [(layers, k, list(PAPER_DELTAS))],
    }
    return {
        name: [asdict(setting) for one in tries for setting in banks.settings(*one)]
        for name, tries in sweeps.items()
    }


_MEASURES = {"quality": _quality, "speed": _speed, "robustness": _robustness, "sweeps": _sweeps}
