"""Regenerates benchmarks/results/policies.json: what auto's parts give on VGG16/CIFAR-10, and its guarantee.

Usage: python benchmarks/policies.py --data FOLDER --models FOLDER --work FOLDER
"""

import runpy
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rac_calibration.auto import AutoPolicy
from rac_calibration.auto.cascade import Trial
from rac_calibration.auto.pool import KINDS, TRUNK, Pool
from rac_calibration.auto.selection import stage_costs
from rac_calibration.calibrate import auto_record
from rac_calibration.parts.features import Features
from rac_calibration.parts.small_nets import shallow_net
from rac_calibration.parts.teaching import Budget, distilled_targets, teach
from rac_calibration.prepare.job import prepared_job
from rac_calibration.run import Run
from rac_runtime.commands.base import command
from rac_runtime.costs import CostProfile
from rac_runtime.format.plan import DEFAULT_POINT, IMAGES
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled import read_labelled
from rac_runtime.quality import measure
from rac_training.models.weights import load_weights
from tables import write_tables
from workloads import RESULTS, Folders, folder_options, load_images, once

_SPLITS = 200
_SMALL_NET_OPS = 0.15
_FRONT_SHARE = 0.63  # of auto's time budget
_MACS = CostProfile("arithmetic", 0, 1, 0)


class CachedSearch:
    """The auto run's candidates on the validation and test images, so that a search needs no network."""

    def __init__(self, run: Run, images: Tensor, labels: Tensor) -> None:
        self._run, self._trunk, self.pool = run, run.trunk, Pool.from_files(run.files)
        self._costs = auto_record(run).cost_profile
        layers = list({self._trunk.layers[c.layer] for c in self.pool.candidates if c.layer})
        tapped, logits = self._trunk.tapped(layers, logits=True), {name: [] for name in self.pool.logits}
        for batch in images.split(32):
            values = dict(zip(tapped.structure.outputs, tapped(batch), strict=True)) | {IMAGES: batch}
            logits[TRUNK] += values[self._trunk.logits].tolist()
            for name, graph in self.pool.graphs.items():
                logits[name] += graph(values[graph.structure.inputs[0]])[0].tolist()
        self.test = replace(self.pool, logits={n: torch.tensor(v) for n, v in logits.items()}, labels=labels)

    def outcome(self, calibrating: Pool, parts: tuple[str, ...], *reporting: Pool) -> tuple[Any, ...]:
        """The parts chosen, the no-decision budget, and the default point's quality on each reporting set."""
        policy = AutoPolicy(parts=parts)
        cascade, certification = policy.choose(
            calibrating, self._trunk, self._run.manifest.classes, self._costs
        )
        thresholds = certification.points[DEFAULT_POINT].thresholds
        ops = stage_costs(cascade.members, self.pool, self._trunk, _MACS)
        trials = ((Trial(cascade, pool.logits, slice(None)), pool.labels.numpy()) for pool in reporting)
        qualities = (measure(t.result(thresholds), labels, t.trunk_labels, ops) for t, labels in trials)
        return [member.name for member in cascade.members], 100 * certification.budget, *qualities

    def ablations(self) -> dict[str, Any]:
        tries = {"+".join(kinds): (self.pool, kinds) for kinds in (*zip(KINDS), ("front", "bank"), KINDS)}
        tries["1000 validation images"] = rows_of(self.pool, torch.arange(1000)), KINDS
        outcomes = {name: self.outcome(pool, kinds, self.test) for name, (pool, kinds) in tries.items()}
        return {name: {"parts": parts, "quality": quality} for name, (parts, _, quality) in outcomes.items()}

    def splits(self, images: int) -> dict[str, float]:
        """Draws with replacement from all held-out images, which are then exactly the population.

        The images never drawn make a test set too, but add a sampling error of their own.
        """
        pools = self.pool, self.test
        logits = {name: torch.cat([pool.logits[name] for pool in pools]) for name in self.pool.logits}
        everything = replace(self.pool, logits=logits, labels=torch.cat([pool.labels for pool in pools]))
        trunk_right = 100.0 * (logits[TRUNK].argmax(1) == everything.labels).double()
        rows = []
        for seed in range(_SPLITS):
            drawn = np.random.default_rng(seed).integers(len(trunk_right), size=images)
            rest = np.setdiff1d(np.arange(len(trunk_right)), drawn)
            _, budget, ours, unseen = self.outcome(
                rows_of(everything, drawn), ("front",), everything, rows_of(everything, rest)
            )
            drops = (
                float(trunk_right.mean()) - ours.accuracy,
                float(trunk_right[rest].mean()) - unseen.accuracy,
            )
            rows.append([*drops, ours.no_decision - budget, ours.ops])
        drop, unseen_drop, excess, ops = np.array(rows).T
        return {
            "splits": _SPLITS,
            "drop_over_limit": int((drop > 0.5).sum()),
            "drop_over_limit_on_images_not_drawn": int((unseen_drop > 0.5).sum()),
            "no_decision_over_budget": int((excess > 0).sum()),
            "median_ops": float(np.median(ops)),
            "ops_at_most_0.6": int((ops <= 0.6).sum()),
        }


def rows_of(pool: Pool, rows: Any) -> Pool:
    return replace(pool, logits={name: v[rows] for name, v in pool.logits.items()}, labels=pool.labels[rows])


def small_net(folders: Folders, run: Run, images: Tensor, labels: Tensor) -> dict[str, float]:
    """One net on its own, distilled as auto's fronts are, in the time that the larger one gets."""
    manifest, model = run.manifest, runpy.run_path(str(folders.models / "architectures.py"))["vgg16"]()
    load_weights(model, folders.models / "vgg16_cifar10.safetensors")
    sets = (
        read_labelled(folders.data / "cifar10" / split, []).samples(manifest.classes)
        for split in ("train", "val")
    )
    torch.manual_seed(0)
    with (
        tempfile.TemporaryDirectory(dir=folders.work) as scratch,
        prepared_job(model, *sets, (), manifest.classes, manifest.preprocessing, None, Path(scratch)) as job,
    ):
        teacher = Features(job, "training", [job.training], [], logits=True).logits
        net = shallow_net(manifest.preprocessing, 32, _SMALL_NET_OPS * job.trunk.macs, len(manifest.classes))
        targets = distilled_targets(job.training.labels, teacher)
        teach(
            net, job, targets, mirror=True, allowance=Budget(None, job).take(_FRONT_SHARE), title="small net"
        )
    guesses = torch.cat([net(batch).argmax(1) for batch in images.split(256)])
    return {
        "accuracy": 100 * float((guesses == labels).double().mean()),
        "ops": net.macs(images[:1]) / job.trunk.macs,
    }


@command
@folder_options
def main(**places: Path) -> None:
    """Run reference.py for vgg16-cifar10 first."""
    folders = Folders(**places)
    _, test, work = folders.workload("vgg16-cifar10")
    run = Run.load(work / "run")
    pixels, labels = load_images(test, run.manifest)
    tensors = torch.from_numpy(pixels), torch.from_numpy(labels)

    def searches() -> dict[str, Any]:
        search = CachedSearch(run, *tensors)
        return {"ablations": search.ablations(), "splits": {n: search.splits(n) for n in (300, 1000, 5000)}}

    figures = once(work / "searches.json", searches)
    figures["small net"] = once(work / "small-net.json", lambda: small_net(folders, run, *tensors))
    write_file(RESULTS / "policies.json", to_json(figures))
    write_tables()


if __name__ == "__main__":
    main()
