"""A chain of candidates and gates before the trunk, played out on cached logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rac_calibration.auto.pool import TRUNK, Candidate
from rac_calibration.parts.fused_gates import ExitGate, LastGate
from rac_calibration.parts.gates import first_verdict
from rac_calibration.proof.outcomes import Thresholds
from rac_runtime import Result


@dataclass(frozen=True)
class Cascade:
    members: tuple[Candidate, ...]
    gates: Sequence[ExitGate]
    """One after each member."""
    last: LastGate
    alone: LastGate
    """In place of `last` where nothing else may decide, and only the trunk runs."""
    costs: Sequence[float]
    """The time spent by the end of each stage, as a share of the whole model's."""


class Trial:
    """What a cascade makes of some images, at any thresholds."""

    def __init__(self, cascade: Cascade, logits: Mapping[str, Tensor], rows: slice) -> None:
        sources = [logits[name][rows] for name in (*(member.name for member in cascade.members), TRUNK)]
        self.standings = [gate.assess(*sources[: i + 1]) for i, gate in enumerate(cascade.gates)]
        self.dispute = cascade.last.assess(*sources)
        self.trunk_labels = self.dispute.trunk.label.numpy()
        self._cascade, self._trunk_logits = cascade, sources[-1]

    def result(self, thresholds: Thresholds) -> Result:
        delta, overrule, abstain = torch.tensor(
            [thresholds[name] for name in ("delta", "overrule", "abstain")]
        )
        verdicts = [standing.verdict(delta, abstain) for standing in self.standings]
        dispute = self._cascade.alone.assess(self._trunk_logits) if delta == overrule == 1 else self.dispute
        return first_verdict([each.packed() for each in (*verdicts, dispute.verdict(overrule, abstain))])

    def leaving(self, deltas: Tensor) -> list[Tensor]:
        """For each stage, a [deltas, images] mask of the images that end there."""
        left = torch.ones(len(deltas), len(self.trunk_labels), dtype=torch.bool)
        masks = []
        for standing in self.standings:
            masks.append(left & standing.ends(deltas[:, None]))
            left = left & ~masks[-1]
        return [*masks, left]
