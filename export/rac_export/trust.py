"""Checks a bundle's engines where they will run, with no torch."""

from collections.abc import Iterable

import numpy as np

from rac_export.agreement import check_decisions, check_scores
from rac_export.workbench import workbench
from rac_runtime import Classifier, Result
from rac_runtime.bundle import REFERENCE_SCORES, Bundle, Manifest
from rac_runtime.images import Pixels
from rac_runtime.quality import Labels


def describe(bundle: Bundle, engine: str) -> str:
    return f"the {engine} engine in {bundle.manifest.precision}"


def verify_engines(bundle: Bundle, engine: str, on_gpu: bool, schedule: str | None = None) -> None:
    """Each net against PyTorch's scores on the reference images, and then the scheduler's decisions."""
    manifest, subject = bundle.manifest, describe(bundle, engine)
    (images, pytorch), scores = bundle.reference(), {}
    if REFERENCE_SCORES in bundle.checksums:
        scores = bundle.arrays(REFERENCE_SCORES)
    thresholds = manifest.plan.defaults | {
        n: float(scores[n][0]) for n in scores.keys() & manifest.plan.thresholds
    }
    for plan in manifest.plans:
        with workbench(bundle, plan, engine, on_gpu) as bench:
            own = {name: thresholds[name] for name in plan.thresholds}
            got = bench.values(images, own, scores.keys() & plan.tensors.keys())
            check_scores(
                plan, got, scores, "fp32" if plan is manifest.original else manifest.precision, subject
            )
            if plan is manifest.plan:
                part_by_part = bench.decide(bench.evidence(images), own)
    device = "cuda" if on_gpu else "cpu"
    with Classifier(
        bundle.path, device, engine=engine, thresholds=thresholds, schedule=schedule
    ) as classifier:
        for result in (classifier.classify(images), Result.join(list(map(classifier.classify, images)))):
            if manifest.precision == "fp32":
                check_decisions(result, pytorch, subject)
            else:
                check_decisions(result, part_by_part, subject, "its own parts", rounded=True)


def rechecked(
    bundle: Bundle, engine: str, on_gpu: bool, batches: Iterable[tuple[Pixels, Labels]]
) -> Manifest:
    """The manifest with thresholds that meet its targets on these images, against the FP32 model."""
    from rac_calibration.recheck import Recheck

    manifest = bundle.manifest
    with (
        workbench(bundle, manifest.plan, engine, on_gpu) as ours,
        workbench(bundle, manifest.original or manifest.whole, engine, on_gpu) as trunk,
    ):
        seen = [
            (ours.evidence(x), trunk.decide(trunk.evidence(x), {}).label, labels) for x, labels in batches
        ]
        values, answers, truths = zip(*seen, strict=True)
        evidence = {name: np.concatenate([batch[name] for batch in values]) for name in values[0]}
        trunk_labels, labels = np.concatenate(answers), np.concatenate(truths)
        recheck = Recheck(
            manifest, lambda thresholds: ours.decide(evidence, thresholds), labels, trunk_labels
        )
        return recheck.manifest(describe(bundle, engine))
