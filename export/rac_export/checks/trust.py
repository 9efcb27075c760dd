"""Checks a bundle's engines where they will run, with no torch."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from rac_export.checks.agreement import check_decisions, check_scores
from rac_export.checks.made_up import made_up_images
from rac_export.checks.reference import Reference, forcing_each_exit, score_names
from rac_export.checks.workbench import Values, Workbench, workbench
from rac_runtime import Classifier, Result
from rac_runtime.errors import log
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import Plan
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels
from rac_training.data.copies import Likeness

_CANDIDATES = 48
_STORED = "the reference"


def describe(bundle: Bundle, engine: str) -> str:
    return f"the {engine} engine in {bundle.manifest.precision}"


def verify_engines(bundle: Bundle, engine: str, on_gpu: bool, schedule: str | None = None) -> None:
    """Each part against the bundle's reference, and then the scheduler's decisions at each exit."""
    manifest, subject, reference = bundle.manifest, describe(bundle, engine), Reference.read(bundle)
    narrow, cases = manifest.precision != "fp32", reference.cases
    for plan in manifest.plans:
        with workbench(bundle, plan, engine, on_gpu) as bench:
            _check_parts(bench, plan, manifest, reference, subject)
            if plan is manifest.plan and narrow:  # this engine's rounding may tip many images
                evidence = bench.evidence(reference.images)
                cases = [(thresholds, bench.decide(evidence, thresholds)) for thresholds, _ in cases]
    device = "cuda" if on_gpu else "cpu"
    with Classifier(bundle.path, device, engine=engine, schedule=schedule) as classifier:
        for thresholds, expected in cases:
            for name, value in thresholds.items():
                classifier.set_threshold(name, value)
            classify, images = partial(classifier.classify, prepared=True), reference.images
            for result in (classify(images), Result.join(list(map(classify, images)))):
                check_decisions(result, expected, subject, "its own parts" if narrow else _STORED, narrow)


def without_photos(bundle: Bundle, engine: str, on_gpu: bool, photos: Reference) -> Reference:
    """What an engine makes of made-up images, once it has agreed with PyTorch on the user's own."""
    manifest, scores = bundle.manifest, Values()
    for plan in manifest.plans:  # the FP32 model comes last, so its verdicts are the ones kept
        with workbench(bundle, plan, engine, on_gpu) as bench:
            _check_parts(bench, plan, manifest, photos, describe(bundle, engine))
            if plan is manifest.plan:
                images, cases = forcing_each_exit(bench, plan, made_up_images(photos.images, _CANDIDATES))
            scores |= bench.values(images, plan.defaults, score_names(plan))
    return Reference(images, scores, cases, made_up=True)


def _check_parts(
    bench: Workbench, plan: Plan, manifest: Manifest, reference: Reference, subject: str
) -> None:
    """The nets on the reference's images, and the gates on its scores."""
    images, scores, cases, made_up = reference
    precision, source = (
        "fp32" if plan is manifest.original else manifest.precision,
        _STORED if made_up else "PyTorch",
    )
    got = bench.values(
        images, {n: cases[0][0][n] for n in plan.thresholds}, scores.keys() & plan.tensors.keys()
    )
    check_scores(plan, got, scores, precision, subject, source)
    if plan is manifest.plan:
        evidence = {name: scores.get(name, own) for name, own in bench.evidence(images).items()}
        for thresholds, expected in cases:
            check_decisions(
                bench.decide(evidence, thresholds), expected, subject, source, precision != "fp32"
            )


def rechecked(
    bundle: Bundle, engine: str, on_gpu: bool, batches: Iterable[tuple[Pixels, Labels]], may_repeat: bool
) -> Manifest:
    """The manifest with thresholds that meet its targets on these images, against the FP32 model."""
    from rac_calibration.proof.recheck import Recheck

    manifest = bundle.manifest
    with (
        workbench(bundle, manifest.plan, engine, on_gpu) as ours,
        workbench(bundle, manifest.original or manifest.whole, engine, on_gpu) as trunk,
    ):
        seen = [
            (ours.evidence(x), trunk.decide(trunk.evidence(x), {}).label, Likeness.of_pixels(x, labels))
            for x, labels in batches
        ]
        values, answers, likenesses = zip(*seen, strict=True)
        images = Likeness.joined(likenesses)
        new = ~images.repeats() if may_repeat else np.ones(len(images.labels), np.bool_)
        if not new.all():
            log.warning("Left out %d images that repeat others", np.count_nonzero(~new))
        evidence = {name: np.concatenate([batch[name] for batch in values])[new] for name in values[0]}
        trunk_labels, labels = np.concatenate(answers)[new], images.labels[new]
        recheck = Recheck(
            manifest, lambda thresholds: ours.decide(evidence, thresholds), labels, trunk_labels
        )
        return recheck.manifest(describe(bundle, engine))
