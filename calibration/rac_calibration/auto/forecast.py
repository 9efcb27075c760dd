"""What the tuning images predict of a cascade, at each threshold. No guarantee rests on it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rac_calibration.auto.cascade import Cascade, Trial
from rac_calibration.proof.bounds import Floats, assurance
from rac_runtime.format.record import Rung

LADDER_DELTAS = 1 - np.concatenate(
    [np.geomspace(0.001, 0.01, 7)[:-1], np.geomspace(0.01, 0.2, 24)[:-1], np.linspace(0.2, 0.7, 26)]
).round(4)
OVERRULES = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
_SURE_ENOUGH = 3.0


class Claim(NamedTuple):
    """A rung with the test that is likeliest to certify it, and what is expected of that."""

    rung: Rung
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

        def changes(labels: Tensor) -> Tensor:
            """Losses, gains and disagreements, each as [images, rows of labels]."""
            differs = (labels != trunk).float().T
            lost, gained = (beliefs.gather(1, right) * differs for right in (trunk[:, None], labels.T))
            return torch.stack([lost, gained, differs])

        stages = [_smoothed(changes(s.guess.label[None]), s.guess.confidence) for s in trial.standings]
        stages.append(changes(trial.dispute.guess(torch.tensor(OVERRULES)[:, None]).label))
        rates, costs = torch.zeros(3, len(LADDER_DELTAS), len(OVERRULES)), torch.zeros(len(LADDER_DELTAS))
        for mask, outcomes, cost in zip(
            trial.leaving(torch.tensor(LADDER_DELTAS)), stages, cascade.costs, strict=True
        ):
            shares = mask.float() / len(trunk)
            rates += shares @ outcomes
            costs += cost * shares.sum(1)
        losses, gains, disagreements = rates.double().numpy()
        return cls(losses, gains, disagreements, costs.double().numpy())

    def claims(self, limit: float, labelled: int, unlabelled: int) -> list[Claim]:
        """One for each delta, from the most careful to the fastest."""
        paired = assurance(self.losses, self.gains, labelled, limit)
        agreeing = assurance(self.disagreements[:, -1], 0.0, labelled + unlabelled, limit)
        # Among tests that are all but sure to pass, the first wins, which overrules the trunk most freely.
        options = np.column_stack([paired, agreeing if unlabelled else agreeing - np.inf])
        # Overruling at even odds gains nothing and adds noise to the test, which the beliefs understate.
        options[:, 0] = -np.inf
        overrules = [*OVERRULES.tolist(), 1.0]
        return [
            Claim(Rung(delta, overrules[best], best == len(OVERRULES)), float(row[best]), cost)
            for delta, cost, row, best in zip(
                LADDER_DELTAS.round(4).tolist(),
                self.costs.tolist(),
                options,
                options.clip(max=_SURE_ENOUGH).argmax(1).tolist(),
                strict=True,
            )
        ]


def _smoothed(changes: Tensor, confidence: Tensor) -> Tensor:
    """Spreads half of what happened over all images, in proportion to their chance of being wrong.

    Sure guesses go wrong so rarely that a search would otherwise pick the part that was lucky.
    """
    risk = (1 - confidence)[:, None]
    return changes.lerp(risk * changes.sum(1, keepdim=True) / risk.sum().clamp_min(1e-9), 0.5)
