"""The auto policy's gates, which weigh all the evidence so far.

Each is split in two, so that the search can assess images once and then try many thresholds.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rac_calibration.parts.fusion import OpenFusion
from rac_calibration.parts.gates import either, verdict
from rac_runtime.format.verdicts import Action


class Guess(NamedTuple):
    label: Tensor
    confidence: Tensor

    def verdict(self, abstain: Tensor, ends: Tensor | None = None) -> Tensor:
        action = either(self.confidence >= abstain, Action.ANSWER, Action.NO_DECISION)
        return verdict(action if ends is None else action * ends.float(), self.label, self.confidence)


class Standing(NamedTuple):
    guess: Guess
    doubt: Tensor
    """The probability of the other classes, each weighed by the care that it needs."""

    def ends(self, delta: Tensor) -> Tensor:
        return self.doubt < 1 - delta


class Dispute(NamedTuple):
    trunk: Guess
    fused: Guess
    challenge: Tensor
    """The fused guess's share of the probability of the two."""

    def guess(self, overrule: Tensor) -> Guess:
        wins = self.challenge > overrule
        return Guess(*(torch.where(wins, a, b) for a, b in zip(self.fused, self.trunk, strict=True)))


def _at(values: Tensor, label: Tensor) -> Tensor:
    return values.gather(1, label[:, None])[:, 0]


class ExitGate(nn.Module):
    care: Tensor

    def __init__(self, fusion: OpenFusion, care: Tensor) -> None:
        """`care` has a factor for each class, by which its probability counts against leaving."""
        super().__init__()
        self.fusion = fusion
        self.register_buffer("care", care)

    def assess(self, *sources: Tensor) -> Standing:
        probabilities, known = self.fusion(torch.stack(sources, 1))
        label, weighed = probabilities.argmax(1), probabilities * self.care
        doubt = (weighed.sum(1) - _at(weighed, label)).clamp_min(0)
        return Standing(Guess(label, known * _at(probabilities, label)), doubt)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each source's logits, then delta and abstain."""
        *sources, delta, abstain = inputs
        standing = self.assess(*sources)
        return standing.guess.verdict(abstain, standing.ends(delta))


class LastGate(nn.Module):
    """The trunk's label stands unless the fused evidence overrules it."""

    care: Tensor

    def __init__(self, fusion: OpenFusion, care: Tensor) -> None:
        """`care` has a factor for each class, by which the trunk's naming it resists a challenge."""
        super().__init__()
        self.fusion = fusion
        self.register_buffer("care", care)

    def assess(self, *sources: Tensor) -> Dispute:
        """The trunk's logits come last."""
        probabilities, known = self.fusion(torch.stack(sources, 1))
        trunk, fused = (
            Guess(label, known * _at(probabilities, label))
            for label in (sources[-1].argmax(1), probabilities.argmax(1))
        )
        attack, defence = probabilities.amax(1), _at(probabilities * self.care, trunk.label)
        return Dispute(trunk, fused, attack / (attack + defence))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each source's logits, then overrule and abstain."""
        *sources, overrule, abstain = inputs
        return self.assess(*sources).guess(overrule).verdict(abstain)


class ShortcutGate(nn.Module):
    """A last gate that reads the trunk alone when nothing else may decide, so that nothing else need run."""

    def __init__(self, fused: LastGate, alone: LastGate) -> None:
        super().__init__()
        self.fused, self.alone = fused, alone

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each source's logits, then delta, overrule and abstain."""
        *sources, delta, overrule, abstain = inputs
        alone, fused = self.alone(sources[-1], overrule, abstain), self.fused(*sources, overrule, abstain)
        return torch.where(torch.minimum(delta, overrule) >= 1, alone, fused)
