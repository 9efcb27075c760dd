"""Chooses the parts of a cascade on the tuning images. A part stays only if it pays for its cost."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.auto.cascade import Cascade, Trial
from rac_calibration.auto.forecast import Forecast
from rac_calibration.auto.pool import TRUNK, Candidate, Pool
from rac_calibration.graph.trunk import Trunk
from rac_calibration.parts.fused_gates import ExitGate, LastGate
from rac_calibration.parts.fusion import OpenFusion
from rac_runtime.costs import CostProfile, Work

_STRICTNESS = (1.0, 2.0, 4.0, 0.5)
_WORTH_A_PART = 0.95
_WORTH_A_CHANGE = 0.99
# Where images are too few for the limit, the uncertified point still needs good parts. So the plan is made
# as if they allowed this many net losses.
_PLANNED_LOSSES = 10
_SMALLEST_LIMIT = 0.001
_LABELS_WORTH_HALF = 2000
_NEVER = 1e30
_MOST_CARE = 30.0

Chain = dict[str, float]
"""Members by name, each with the strictness of its gate."""


class Selection:
    def __init__(
        self, pool: Pool, trunk: Trunk, profile: CostProfile, limit: float, protected: Sequence[int]
    ) -> None:
        self._pool, self._trunk, self._profile, self._limit = (
            pool,
            trunk,
            profile,
            max(limit, _SMALLEST_LIMIT),
        )
        self._candidates = {candidate.name: candidate for candidate in pool.candidates}
        self._care = class_care(pool.class_sizes, protected)
        self._last_care = self._care.index_fill(0, torch.tensor(protected, dtype=torch.long), _NEVER)
        self._fusion = cache(self._fit)

        witnesses = (*(c.name for c in pool.candidates if c.kind == "front"), TRUNK)
        logits = torch.stack([pool.logits[name][pool.tuning] for name in witnesses], 1)
        labels = F.one_hot(pool.labels[pool.tuning], logits.shape[2]).float()
        trust = len(labels) / (len(labels) + _LABELS_WORTH_HALF)
        self.beliefs = self._fusion(witnesses)(logits)[0].lerp(labels, trust)

    def best(self, kinds: Sequence[str], max_latency: float | None = None) -> Cascade:
        """Adds, swaps and drops parts of these kinds, one at a time, for as long as that saves time."""
        offered = [candidate for candidate in self._pool.candidates if candidate.kind in kinds]
        chain: Chain = {}
        least = self._price(chain)
        while True:
            allowed = (
                other for other in self._neighbours(chain, offered) if self._within(other, max_latency)
            )
            prices = [(self._price(other), other) for other in allowed]
            price, other = min(prices, key=lambda pair: pair[0], default=(least, chain))
            if not price < _WORTH_A_CHANGE * least:
                return self._cascade(chain)
            chain, least = other, price

    def forecast(self, cascade: Cascade) -> Forecast:
        return Forecast.of(cascade, Trial(cascade, self._pool.logits, self._pool.tuning), self.beliefs)

    def _neighbours(self, chain: Chain, offered: Sequence[Candidate]) -> Iterator[Chain]:
        for name in chain:
            yield {other: strictness for other, strictness in chain.items() if other != name}
        for new in offered:
            # A layer has one bank at most.
            rest = {n: s for n, s in chain.items() if not new.layer or self._candidates[n].layer != new.layer}
            yield from (rest | {new.name: strictness} for strictness in (_STRICTNESS if rest else (1.0,)))

    def _within(self, chain: Chain, max_latency: float | None) -> bool:
        return max_latency is None or not chain or self._cascade(chain).costs[-1] <= max_latency

    def _price(self, chain: Chain) -> float:
        """The cost at which certification is expected to stop, raised a little for each part."""
        if not chain:
            return 1.0
        labelled = max(round(_PLANNED_LOSSES / self._limit), self._pool.certifying_images)
        claims = self.forecast(self._cascade(chain)).claims(
            self._limit, labelled, self._pool.unlabelled_images
        )
        odds = np.minimum.accumulate([claim.assurance for claim in claims])
        if odds[0] < 0:
            return np.inf
        cost = np.interp(0, -odds, [claim.cost for claim in claims])
        return float(cost) / _WORTH_A_PART ** len(chain)

    def _cascade(self, chain: Chain) -> Cascade:
        names = tuple(sorted(chain, key=lambda n: (self._candidates[n].layer, self._pool.graphs[n].macs)))
        # Delta then means the same whatever the plan: the doubt that the most lenient gate accepts.
        lenient = min(chain.values(), default=1.0)
        gates = [
            ExitGate(self._fusion(names[: i + 1]), self._care * chain[name] / lenient)
            for i, name in enumerate(names)
        ]
        last, alone = (LastGate(self._fusion((*own, TRUNK)), self._last_care) for own in (names, ()))
        members = tuple(self._candidates[name] for name in names)
        return Cascade(
            members, gates, last, alone, stage_costs(members, self._pool, self._trunk, self._profile)
        )

    def _fit(self, names: tuple[str, ...]) -> OpenFusion:
        rows = self._pool.tuning
        return OpenFusion.fitted([self._pool.logits[name][rows] for name in names], self._pool.labels[rows])


def stage_costs(members: Sequence[Candidate], pool: Pool, trunk: Trunk, profile: CostProfile) -> list[float]:
    """The time spent by the end of each stage, as a share of the whole model's."""
    added, depth, totals = np.zeros(3), np.zeros(3), []
    for member in members:
        graph = pool.graphs[member.name]
        added += Work(3 if member.layer else 2, graph.macs, graph.weights)  # with its gate, and any segment
        if member.layer:
            layer = trunk.layers[member.layer]
            depth[:] = Work(0, layer.cost * trunk.macs, layer.weights)
        totals.append(added + depth)
    totals.append(added + Work(2, trunk.macs, trunk.weights))
    return [profile.seconds(Work(*t)) / profile.seconds(Work(1, trunk.macs, trunk.weights)) for t in totals]


def class_care(class_sizes: Tensor, protected: Sequence[int]) -> Tensor:
    """How much a doubt counts, by class. Plain accuracy would give up a rare class for almost nothing."""
    care = (class_sizes.float().mean() / 2 / class_sizes).clamp(1, _MOST_CARE)
    return care.index_fill(0, torch.tensor(protected, dtype=torch.long), _MOST_CARE)
