"""How a bundle and max-softmax fare on corrupted, foreign and adversarial images."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from rac_benchmarks.bench.samples import pixels_of, shuffled_samples
from rac_benchmarks.stress.corruptions import CORRUPTIONS
from rac_runtime import Classifier, RacError, Result
from rac_runtime.errors import log
from rac_runtime.format.bundle import DEFAULT_BATCH, Bundle
from rac_runtime.format.manifest import Manifest
from rac_runtime.labelled import Sample, in_batches
from rac_runtime.pixels.images import ImageSource, Pixels
from rac_runtime.quality import Labels, declining_under, format_table, percent_of, softmax_threshold

if TYPE_CHECKING:
    from rac_calibration.run import Run

CLEAN = "clean"
ATTACKED_IMAGES = 200


class Rates(Struct, frozen=True):
    """In percent. No answer on a foreign image is right."""

    accuracy: float
    no_decision: float
    wrong: float

    @classmethod
    def of(cls, result: Result, labels: Labels) -> "Rates":
        right = result.label == labels
        return cls(percent_of(right), percent_of(~result.decided), percent_of(result.decided & ~right))


class Outcome(Struct, frozen=True):
    images: int
    ours: Rates
    max_softmax: Rates


class Attack(Struct, frozen=True):
    images: int
    fooled: float
    """The percentage on which the whole model names the target."""
    mean_l2: float
    outcome: Outcome | None
    """On those that fool it."""


class Robustness(Struct, frozen=True):
    fnr: float
    """On the clean images, where max-softmax's threshold is set to match it."""
    softmax_threshold: float
    corruptions: dict[str, Outcome]
    foreign: dict[str, Outcome]
    attacks: dict[str, Attack]


def stress(
    bundle: Path,
    data: Path,
    *,
    foreign: Mapping[str, Iterable[ImageSource]] = {},
    attack: Path | None = None,
    attacked_images: int = ATTACKED_IMAGES,
    limit: int | None = None,
    corrupted_images: int | None = None,
    **options: Any,
) -> Robustness:
    """`attack` is the bundle's run, which has the gradients. `options` are `Classifier`'s."""
    manifest = Bundle(bundle).manifest
    run = _run_behind(manifest, attack) if attack else None
    samples = shuffled_samples(data, manifest, limit)
    same = {name: options[name] for name in ("device", "threads", "engine") if name in options}
    with Classifier(bundle, **options) as ours, Classifier(bundle, whole="fp32", **same) as whole:

        def observe(batches: Iterable[tuple[Pixels, Labels]]) -> tuple[Result, Result, Labels]:
            rows = [
                (ours.classify(images, prepared=True), whole.classify(images, prepared=True), labels)
                for images, labels in batches
            ]
            own, plain, labels = zip(*rows, strict=True)
            return Result.join(own), Result.join(plain), np.concatenate(labels)

        def labelled(chosen: Iterable[tuple[ImageSource, int]]) -> Iterator[tuple[Pixels, Labels]]:
            return in_batches(chosen, manifest.preprocessing, DEFAULT_BATCH)

        clean = own, plain, labels = observe(labelled(samples))
        threshold, right = softmax_threshold(*clean), plain.label == labels
        if not right.any():
            raise RacError(f"the model gets none of the images in {data} right: check their labels")

        def outcome(own: Result, plain: Result, labels: Labels) -> Outcome:
            return Outcome(
                len(labels), Rates.of(own, labels), Rates.of(declining_under(threshold, plain), labels)
            )

        report = Robustness(percent_of(~own.decided[right]), threshold, {CLEAN: outcome(*clean)}, {}, {})
        for name, images in foreign.items():
            log.info("Foreign images: %s", name)
            report.foreign[name] = outcome(*observe(labelled((image, -1) for image in images)))
        for name, corrupt in CORRUPTIONS.items():
            log.info("Corruption: %s", name)
            random = np.random.default_rng(0)
            batches = labelled(samples[:corrupted_images])
            report.corruptions[name] = outcome(*observe((corrupt(x, random), y) for x, y in batches))
        if run:
            from rac_benchmarks.stress.attack import adversarial_examples

            chosen: list[Sample] = [samples[row] for row in np.flatnonzero(right)[:attacked_images]]
            log.info("Attacking %d images", len(chosen))
            originals = pixels_of(chosen, manifest), labels[right][:attacked_images]
            informed = not manifest.plan.takes_shortcut(ours.thresholds)  # then no other part runs
            for name, examples in adversarial_examples(run, *originals, informed).items():
                fooled = whole.classify(examples.images, prepared=True).label == examples.targets
                those = [(examples.images[fooled], examples.labels[fooled])]
                caught = outcome(*observe(those)) if fooled.any() else None
                report.attacks[name] = Attack(len(chosen), percent_of(fooled), examples.distortion, caught)
    return report


def _run_behind(manifest: Manifest, path: Path) -> "Run":
    from rac_calibration.run import Run

    run = Run.load(path)
    if run.comparison != manifest.calibration.validation:
        raise RacError(f"the bundle was not exported from the run {path}")
    return run


def robustness_text(report: Robustness) -> str:
    def pairs(outcome: Outcome | None, *fields: str) -> list[str]:
        sides = (outcome.ours, outcome.max_softmax) if outcome else ()
        return [" / ".join(f"{getattr(side, field):.2f}" for side in sides) or "-" for field in fields]

    corrupted = [[name, *pairs(o, *Rates.__struct_fields__)] for name, o in report.corruptions.items()]
    foreign = [[name, f"{o.images:,}", *pairs(o, "no_decision")] for name, o in report.foreign.items()]
    attacks = [
        [
            name,
            f"{a.images:,}",
            f"{a.fooled:.1f}",
            f"{a.mean_l2:.3f}",
            *pairs(a.outcome, "no_decision", "wrong"),
        ]
        for name, a in report.attacks.items()
    ]
    tables = [
        ([f"{report.corruptions[CLEAN].images:,} images", "accuracy", "no decision", "wrong"], corrupted),
        (["foreign", "images", "no decision"], foreign),
        (["attack", "images", "fool the model", "mean L2", "of those, no decision", "wrong"], attacks),
    ]
    heading = (
        "Percentages, as rac-edge / the whole model with max-softmax. "
        f"Both decline {report.fnr:.2f}% of the model's right answers on clean images."
    )
    return "\n\n".join([heading, *(format_table([head, *rows]) for head, rows in tables if rows)])
