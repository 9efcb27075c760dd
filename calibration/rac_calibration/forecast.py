"""What the tuning images predict of a cascade, at each threshold. No guarantee rests on it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rac_calibration.bounds import Floats, assurance
from rac_calibration.cascade import Cascade, Setting, Trial

DELTAS = 1 - np.concatenate([np.geomspace(0.001, 0.1, 14), np.linspace(0.12, 0.7, 30)]).round(4)
OVERRULES = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
_SURE_ENOUGH = 3.0


class Claim(NamedTuple):
    """A setting, and the test that is likeliest to certify it."""

    setting: Setting
    by_agreement: bool
    """Bound the drop by disagreement with the trunk, which needs no labels."""
    assurance: float
    cost: float


@dataclass(frozen=True)
class Forecast:
    """Rates per image, as [deltas, overrules]."""

    losses: Floats
    gains: Floats
    disagreements: Floats
    costs: Floats
    """By delta alone."""

    @classmethod
    def of(cls, cascade: Cascade, trial: Trial, beliefs: Tensor) -> "Forecast":
        """`beliefs` is each class's probability for each image, which is far steadier than labels alone."""
        trunk = trial.dispute.trunk.label
        finals = trial.dispute.guess(torch.tensor(OVERRULES)[:, None]).label
        guesses = [standing.guess.label[None] for standing in trial.standings]
        rates, costs = torch.zeros(3, len(DELTAS), len(OVERRULES)), torch.zeros(len(DELTAS))
        for mask, labels, cost in zip(
            trial.leaving(torch.tensor(DELTAS)), [*guesses, finals], cascade.costs, strict=True
        ):
            shares, differs = mask.float() / len(trunk), (labels != trunk).float().T
            lost, gained = (beliefs.gather(1, right) * differs for right in (trunk[:, None], labels.T))
            rates += shares @ torch.stack([lost, gained, differs])
            costs += cost * shares.sum(1)
        losses, gains, disagreements = rates.double().numpy()
        return cls(losses, gains, disagreements, costs.double().numpy())

    def claims(self, limit: float, labelled: int, unlabelled: int) -> list[Claim]:
        """One for each delta, from the most careful to the fastest."""
        paired = assurance(self.losses, self.gains, labelled, limit)
        agreeing = assurance(self.disagreements[:, -1], 0.0, labelled + unlabelled, limit)
        # Among tests that are all but sure to pass, the first wins, which overrules the trunk most freely.
        options = np.column_stack([paired, agreeing if unlabelled else agreeing - np.inf])
        overrules = [*OVERRULES.tolist(), 1.0]
        return [
            Claim(Setting(delta, overrules[best]), best == len(OVERRULES), float(row[best]), cost)
            for delta, cost, row, best in zip(
                DELTAS.round(4).tolist(),
                self.costs.tolist(),
                options,
                options.clip(max=_SURE_ENOUGH).argmax(1).tolist(),
                strict=True,
            )
        ]
