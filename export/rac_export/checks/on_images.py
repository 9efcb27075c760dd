"""Runs a bundle's own parts on labelled images, so that the proof can judge what will really ship."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rac_export.checks.verifier import describe
from rac_export.checks.workbench import workbench
from rac_runtime import RacError, Result
from rac_runtime.errors import log
from rac_runtime.format.bundle import SEEN, Bundle
from rac_runtime.format.manifest import Certificate, Manifest
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels
from rac_training.data.copies import Flags, Likeness
from rac_training.data.hashes import short
from rac_training.data.holdout import WHY_HELD_OUT


class LabelledImages(NamedTuple):
    batches: Iterable[tuple[Pixels, Labels]]
    tuning: int = 0
    """How many images, from the first, may not certify."""
    sifted: bool = False
    """Whether copies and repeats have been left out already."""


def recheck(bundle: Bundle, engine: str, on_gpu: bool, images: LabelledImages) -> Manifest:
    """The manifest with thresholds that meet its targets on these images, against the FP32 model."""
    from rac_calibration.proof.outcomes import Outcomes  # these need SciPy
    from rac_calibration.proof.recheck import rechecked

    manifest = bundle.manifest
    with (
        workbench(bundle, manifest.plan, engine, on_gpu) as ours,
        workbench(bundle, manifest.original or manifest.whole, engine, on_gpu) as model,
    ):
        seen = [
            (ours.evidence(x), model.decide(model.evidence(x), {}), Likeness.of_pixels(x, labels))
            for x, labels in images.batches
        ]
        values, answers, likenesses = zip(*seen, strict=True)
        likeness = Likeness.joined(likenesses)
        new = np.ones(len(likeness.labels), np.bool_) if images.sifted else _new_images(bundle, likeness)
        scores = {name: np.concatenate([batch[name] for batch in values])[new] for name in values[0]}
        outcomes = Outcomes(
            lambda thresholds: ours.decide(scores, thresholds),
            Result.join(answers).rows(new),
            likeness.labels[new],
            len(manifest.classes),
            images.tuning,
            exact=manifest.precision == "fp32",
        )
        return rechecked(manifest, outcomes, describe(bundle, engine), _scope(manifest, engine, on_gpu))


def _new_images(bundle: Bundle, images: Likeness) -> Flags:
    known = np.isin(short(images.hashes), bundle.arrays(SEEN)["seen"])
    if 2 * known.sum() > len(known):
        raise RacError(
            f"{known.sum()} of the {len(known)} images were used in training or tuning: {WHY_HELD_OUT}"
        )
    repeats = images.repeats() & ~known
    for flags, cause in ((known, "were used in training or tuning"), (repeats, "repeat others")):
        if flags.any():
            log.warning("Left out %d images that %s", flags.sum(), cause)
    return ~(known | repeats)


def _scope(manifest: Manifest, engine: str, on_gpu: bool) -> Certificate | None:
    """None where this engine only stands in for the bundle's own, as a CPU does for FP16."""
    if manifest.precision == "fp32":
        return Certificate("fp32")
    stands_in = engine != manifest.engine or (manifest.precision == "fp16" and not on_gpu)
    return None if stands_in else Certificate(manifest.precision, engine, on_gpu)
