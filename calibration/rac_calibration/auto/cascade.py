"""A chain of candidates and gates before the trunk, played out on cached logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rac_calibration.auto.pool import TRUNK, Candidate
from rac_calibration.parts.fused_gates import ExitGate, LastGate
from rac_calibration.parts.gates import first_verdict
from rac_runtime import Result


class Setting(NamedTuple):
    """The gates' thresholds. By default nothing leaves early, and the labels are the trunk's."""

    delta: float = 1.0
    overrule: float = 1.0
    abstain: float = 0.0

    @property
    def trunk_alone(self) -> bool:
        return self.delta == self.overrule == 1


@dataclass(frozen=True)
class Cascade:
    members: tuple[Candidate, ...]
    gates: Sequence[ExitGate]
    """One after each member."""
    last: LastGate
    alone: LastGate
    """In place of `last` at the default `Setting`, where only the trunk runs."""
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

    def cost(self, setting: Setting) -> float:
        """The mean time, as a share of the whole model's."""
        return (
            1.0
            if setting.trunk_alone
            else float(np.take(self._cascade.costs, self.result(setting).exit).mean())
        )

    def result(self, setting: Setting) -> Result:
        delta, overrule, abstain = torch.tensor(setting)
        verdicts = [standing.guess.verdict(abstain, standing.ends(delta)) for standing in self.standings]
        dispute = self._cascade.alone.assess(self._trunk_logits) if setting.trunk_alone else self.dispute
        return first_verdict([*verdicts, dispute.guess(overrule).verdict(abstain)])

    def leaving(self, deltas: Tensor) -> list[Tensor]:
        """For each stage, a [deltas, images] mask of the images that end there."""
        left = torch.ones(len(deltas), len(self.trunk_labels), dtype=torch.bool)
        masks = []
        for standing in self.standings:
            masks.append(left & standing.ends(deltas[:, None]))
            left = left & ~masks[-1]
        return [*masks, left]
