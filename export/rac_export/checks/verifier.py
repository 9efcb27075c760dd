"""Checks that a bundle gives its reference's results on one engine. Needs no torch."""

from functools import partial

from rac_export.checks.agreement import check_decisions, check_scores
from rac_export.checks.reference import IMAGE_COUNT, Reference
from rac_export.checks.workbench import Workbench, workbench
from rac_runtime import Classifier, Result
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import Plan


def describe(bundle: Bundle, engine: str) -> str:
    return f"the {engine} engine in {bundle.manifest.precision}"


def verify(
    bundle: Bundle, engine: str, on_gpu: bool, schedule: str | None = None, reference: Reference | None = None
) -> None:
    """Each part, and then the scheduler's decisions. The reference is by default the bundle's own."""
    manifest, subject, reference = (
        bundle.manifest,
        describe(bundle, engine),
        reference or Reference.read(bundle),
    )
    narrow, cases, source = manifest.precision != "fp32", reference.cases, reference.source
    for plan in manifest.plans:
        with workbench(bundle, plan, engine, on_gpu) as bench:
            _check_parts(bench, plan, manifest, reference, subject)
            if plan is manifest.plan and narrow:  # this engine's rounding may tip many images
                evidence, source = bench.evidence(reference.images), "its own parts"
                cases = [(thresholds, bench.decide(evidence, thresholds)) for thresholds, _ in cases]
    with Classifier(bundle.path, "cuda" if on_gpu else "cpu", engine=engine, schedule=schedule) as classifier:
        classify = partial(classifier.classify, prepared=True)
        for thresholds, expected in cases:
            for name, value in thresholds.items():
                classifier.set_threshold(name, value)
            check_decisions(classify(reference.images), expected, subject, source, narrow)
            singly = Result.join(list(map(classify, reference.images[:IMAGE_COUNT])))
            check_decisions(singly, expected.rows(slice(IMAGE_COUNT)), subject, source, narrow)


def _check_parts(
    bench: Workbench, plan: Plan, manifest: Manifest, reference: Reference, subject: str
) -> None:
    """The nets on the reference's first images, and the gates on its scores."""
    images, scores, source = reference.images[:IMAGE_COUNT], reference.scores, reference.source
    precision = "fp32" if plan is manifest.original else manifest.precision
    first = {name: reference.cases[0][0][name] for name in plan.thresholds}
    got = bench.values(images, first, scores.keys() & plan.tensors.keys())
    check_scores(plan, got, scores, precision, subject, source)
    if plan is manifest.plan:
        evidence = {name: scores.get(name, own) for name, own in bench.evidence(images).items()}
        for thresholds, expected in reference.cases:
            decisions = bench.decide(evidence, thresholds)
            check_decisions(
                decisions, expected.rows(slice(IMAGE_COUNT)), subject, source, precision != "fp32"
            )
