"""What the runtime itself costs: starting, scheduling and cutting. Each runs in a fresh process."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from rac_export.checks.reference import Reference
from rac_runtime import Classifier
from rac_runtime.format.bundle import Bundle

_START = """
import json, sys, time
began = time.perf_counter()
import numpy
from rac_runtime import Classifier
classifier = Classifier(sys.argv[1], threads=1, engine=sys.argv[2], thresholds=json.loads(sys.argv[4]))
classifier.classify(numpy.load(sys.argv[1] + "/reference.npz")["images"][int(sys.argv[3])], prepared=True)
print(time.perf_counter() - began)
"""
_CALLS = 20_000
_CUT_SECONDS = 6


def start_seconds(bundle: Path, engine: str) -> dict[str, float]:
    """Import, load and first answer, for the reference images that leave soonest and latest."""
    cases = Reference.read(Bundle(bundle)).cases
    ways = [(stage, row, json.dumps(own)) for own, result in cases for row, stage in enumerate(result.exit)]
    figures = {}
    for name, choose in (("easy", min), ("hard", max)):
        _, row, thresholds = choose(ways, key=lambda way: way[0])
        line = [sys.executable, "-c", _START, str(bundle), engine, str(row), thresholds]
        figures[name] = float(np.median([float(subprocess.check_output(line)) for _ in range(3)]))
    return figures


def scheduler_microseconds(bundle: Path) -> float:
    """A stage's share of `classify` on one image, with engines that do nothing, so that none leaves."""
    idle = SimpleNamespace(bind=lambda *_: lambda: None)
    with patch("rac_runtime.execute.session.engine_named", return_value=lambda *_: idle):
        classifier = Classifier(bundle, threads=1)
    image, began = Bundle(bundle).reference()[0][0], time.perf_counter()
    for _ in range(_CALLS):
        classifier.classify(image, prepared=True)
    return 1e6 * (time.perf_counter() - began) / _CALLS / len(Bundle(bundle).manifest.plan.stages)


def cut_trunk_ratio(bundle: Path, engine: str) -> float:
    """The trunk's stages, with their banks and gates and no exit, over the whole model, at batch 1."""
    stages = Bundle(bundle).manifest.plan.stages
    trunk = [i for i, stage in enumerate(stages) if any(p.name.startswith("segment") for p in stage.parts)]
    image, ratios = Bundle(bundle).reference()[0][:1], []
    options = {"threads": 1, "max_batch": 1, "engine": engine}
    with Classifier(bundle, **options) as ours, Classifier(bundle, whole=True, **options) as whole:
        end = time.perf_counter() + _CUT_SECONDS
        while time.perf_counter() < end:
            cut, uncut = ([side.time_stages(image) for _ in range(4)][1:] for side in (ours, whole))
            ratios.append(np.array(cut)[:, trunk].sum() / np.sum(uncut))
    return float(np.median(ratios))
