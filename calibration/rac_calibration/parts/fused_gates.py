"""The auto policy's gates, which weigh all the evidence so far.

Each is split in two, so that the search can assess images once and then try many thresholds.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rac_calibration.parts.fusion import OpenFusion
from rac_calibration.parts.gates import Gate, Verdict, at_label, either
from rac_runtime.format.verdicts import Action


class Guess(NamedTuple):
    label: Tensor
    confidence: Tensor

    def verdict(self, probabilities: Tensor, abstain: Tensor) -> Verdict:
        action = either(self.confidence >= abstain, Action.ANSWER, Action.NO_DECISION)
        return Verdict(action, self.label, self.confidence, probabilities)


class Standing(NamedTuple):
    guess: Guess
    doubt: Tensor
    """The probability of the other classes, each weighed by the care that it needs."""
    probabilities: Tensor

    def ends(self, delta: Tensor) -> Tensor:
        return self.doubt < 1 - delta

    def verdict(self, delta: Tensor, abstain: Tensor) -> Verdict:
        return self.guess.verdict(self.probabilities, abstain).only_where(self.ends(delta))


class Dispute(NamedTuple):
    trunk: Guess
    fused: Guess
    challenge: Tensor
    """The fused guess's share of the probability of the two."""
    probabilities: Tensor

    def guess(self, overrule: Tensor) -> Guess:
        wins = self.challenge > overrule
        return Guess(*(torch.where(wins, a, b) for a, b in zip(self.fused, self.trunk, strict=True)))

    def verdict(self, overrule: Tensor, abstain: Tensor) -> Verdict:
        return self.guess(overrule).verdict(self.probabilities, abstain)


class ExitGate(Gate):
    care: Tensor

    def __init__(self, fusion: OpenFusion, care: Tensor) -> None:
        """`care` has a factor for each class, by which its probability counts against leaving."""
        super().__init__()
        self.fusion = fusion
        self.register_buffer("care", care)

    def assess(self, *sources: Tensor) -> Standing:
        probabilities, known = self.fusion(torch.stack(sources, 1))
        label, weighed = probabilities.argmax(1), probabilities * self.care
        doubt = (weighed.sum(1) - at_label(weighed, label)).clamp_min(0)
        return Standing(Guess(label, known * at_label(probabilities, label)), doubt, probabilities)

    def judge(self, *inputs: Tensor) -> Verdict:
        """Each source's logits, then delta and abstain."""
        *sources, delta, abstain = inputs
        return self.assess(*sources).verdict(delta, abstain)


class LastGate(Gate):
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
            Guess(label, known * at_label(probabilities, label))
            for label in (sources[-1].argmax(1), probabilities.argmax(1))
        )
        attack, defence = probabilities.amax(1), at_label(probabilities * self.care, trunk.label)
        return Dispute(trunk, fused, attack / (attack + defence), probabilities)

    def judge(self, *inputs: Tensor) -> Verdict:
        """Each source's logits, then overrule and abstain."""
        *sources, overrule, abstain = inputs
        return self.assess(*sources).verdict(overrule, abstain)


class ShortcutGate(Gate):
    """A last gate that reads the trunk alone when nothing else may decide, so that nothing else need run."""

    def __init__(self, fused: LastGate, alone: LastGate) -> None:
        super().__init__()
        self.fused, self.alone = fused, alone

    def judge(self, *inputs: Tensor) -> Verdict:
        """Each source's logits, then delta, overrule and abstain."""
        *sources, delta, overrule, abstain = inputs
        alone = self.alone.judge(sources[-1], overrule, abstain)
        fused = self.fused.judge(*sources, overrule, abstain)
        shortcut = torch.minimum(delta, overrule) >= 1
        return Verdict(*(torch.where(shortcut, a, b) for a, b in zip(alone, fused, strict=True)))
