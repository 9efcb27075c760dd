"""What engines are verified against: a few images, and what the plan must make of them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rac_export.checks.made_up import made_up_images
from rac_export.checks.workbench import Values, Workbench, workbench
from rac_runtime import Result
from rac_runtime.format.bundle import REFERENCE, REFERENCE_EXITS, REFERENCE_SCORES, Bundle, pack_arrays
from rac_runtime.format.plan import Plan
from rac_runtime.pixels.images import Pixels

IMAGE_COUNT = 16
_CANDIDATES = 48
Thresholds = Mapping[str, float]
Case = tuple[Thresholds, Result]
# Places in every threshold's range, tried in turn for an exit that no image has taken yet.
_PLACES = (0, 1, 0.5, 0.9, 0.99, 0.7, 0.3, 0.8, 0.95, 0.999, 0.1)


class Reference(NamedTuple):
    images: Pixels
    scores: Values
    """The nets' outputs on the first `IMAGE_COUNT` images, at the first case's thresholds."""
    cases: list[Case]
    made_up: bool
    """Otherwise the images are the user's, and no new bundle may hold them."""

    @classmethod
    def read(cls, bundle: Bundle) -> "Reference":
        (images, decisions), names = bundle.reference(), list(bundle.manifest.plan.thresholds)
        scores, exits = map(bundle.arrays, (REFERENCE_SCORES, REFERENCE_EXITS))
        first = {name: float(scores.pop(name)[0]) for name in names}
        others = [
            (dict(zip(names, values.tolist(), strict=True)), Result(*(exits[f][row] for f in Result._fields)))
            for row, values in enumerate(exits["thresholds"])
        ]
        return cls(images, scores, [(first, decisions), *others], bool(bundle.arrays(REFERENCE)["made_up"]))

    @property
    def source(self) -> str:
        return "the reference" if self.made_up else "PyTorch"

    def files(self) -> dict[str, bytes]:
        assert self.made_up
        (thresholds, decisions), *others = self.cases
        exits = {field: [getattr(result, field) for _, result in others] for field in Result._fields}
        return {
            REFERENCE: pack_arrays(images=self.images, made_up=True, **decisions._asdict()),
            REFERENCE_SCORES: pack_arrays(**self.scores, **{name: [v] for name, v in thresholds.items()}),
            REFERENCE_EXITS: pack_arrays(thresholds=[list(own.values()) for own, _ in others], **exits),
        }


def score_names(plan: Plan) -> list[str]:
    """Every net's outputs but for maps. Gates are left out, as rounding may tip them."""
    nets = filter(plan.reads_maps, plan.parts)
    return [name for part in nets for name in part.outputs if len(plan.tensors[name].shape) == 1]


def made_up_reference(bundle: Bundle, engine: str, on_gpu: bool, photos: Pixels) -> Reference:
    """What an engine makes of made-up images. It must have been verified on the photos first."""
    manifest, scores = bundle.manifest, Values()
    for plan in manifest.plans:  # the FP32 model comes last, so its verdicts are the ones kept
        with workbench(bundle, plan, engine, on_gpu) as bench:
            if plan is manifest.plan:
                images, cases = _forcing_each_exit(bench, plan, made_up_images(photos, _CANDIDATES))
            scores |= bench.values(images, plan.defaults, score_names(plan))
    return Reference(images, scores, cases, made_up=True)


def _forcing_each_exit(bench: Workbench, plan: Plan, candidates: Pixels) -> tuple[Pixels, list[Case]]:
    """Some of the candidates, and thresholds at which they leave every stage in every way that any does."""
    evidence, ways = bench.evidence(candidates), set[tuple[int, bool]]()
    tried = [{n: t.low + place * (t.high - t.low) for n, t in plan.thresholds.items()} for place in _PLACES]
    cases, rows = list[Case](), []
    for thresholds in (plan.defaults, *tried):
        result = bench.decide(evidence, thresholds)
        taken = {way: row for row, way in enumerate(zip(result.exit, result.decided, strict=True))}
        if new := sorted(taken.keys() - ways):
            cases.append((thresholds, result))
            rows += [taken[way] for way in new]
            ways.update(new)
    chosen = np.array(list(dict.fromkeys([*rows, *range(len(candidates))]))[:IMAGE_COUNT])
    return candidates[chosen], [(own, result.rows(chosen)) for own, result in cases]
