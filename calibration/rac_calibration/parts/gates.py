"""The decision rules, as tensor code that calibration calls and export puts in the graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rac_calibration.parts.fusion import Fusion
from rac_runtime import Result
from rac_runtime.format.verdicts import Action


class Verdict(NamedTuple):
    """What a gate makes of each image."""

    action: Tensor
    label: Tensor
    confidence: Tensor
    probabilities: Tensor
    """Of each class, by the evidence that the gate weighed."""

    def only_where(self, allowed: Tensor) -> "Verdict":
        """Other images go on. Each condition for leaving early is one more call."""
        return self._replace(action=self.action * allowed.float())

    def packed(self) -> Tensor:
        """As the scheduler reads it. Anything that is not a number on the way here ends in no decision."""
        sound = self.confidence >= 0
        action = torch.where(sound, self.action, float(Action.NO_DECISION))
        return torch.stack([action, self.label.float(), torch.where(sound, self.confidence, 0.0)], 1)


class Gate(nn.Module):
    """Capture keeps only what an output needs, so what a verdict does not pack costs nothing."""

    def judge(self, *inputs: Tensor) -> Verdict:
        """Takes scores, and then thresholds."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.judge(*inputs).packed()


def either(condition: Tensor, then: Action, otherwise: Action) -> Tensor:
    return float(otherwise) + float(then - otherwise) * condition.float()


def at_label(values: Tensor, label: Tensor) -> Tensor:
    return values.gather(1, label[:, None])[:, 0]


class EarlyGate(Gate):
    """RAC's algorithm 3 at the last validation layer.

    Banks that disagree give no decision. Banks that agree answer if each is surer than delta, and
    otherwise pass the image on.
    """

    def __init__(self, fusion: Fusion) -> None:
        super().__init__()
        self.fusion = fusion

    def judge(self, *inputs: Tensor) -> Verdict:
        """Each bank's logits, then delta."""
        *banks, delta = inputs
        logits = torch.stack(banks, 1)
        votes = logits.argmax(2).float()
        sure = logits.amax(2).amin(1).sigmoid() > delta
        action = torch.where(
            votes.amax(1) == votes.amin(1),
            either(sure, Action.ANSWER, Action.GO_ON),
            float(Action.NO_DECISION),
        )
        probabilities = self.fusion(logits)
        return Verdict(action, probabilities.argmax(1), probabilities.amax(1), probabilities)


class FinalGate(Gate):
    """RAC's algorithm 3 at the trunk's output: answer only if the trunk confirms the banks."""

    def __init__(self, fusion: Fusion) -> None:
        super().__init__()
        self.fusion = fusion

    def judge(self, *inputs: Tensor) -> Verdict:
        """The trunk's logits, then each bank's."""
        trunk, *banks = inputs
        label = trunk.argmax(1)
        confirmed = label == banks[-1].argmax(1)  # only images on which all banks agree come this far
        probabilities = self.fusion(torch.stack(inputs, 1))
        action = either(confirmed, Action.ANSWER, Action.NO_DECISION)
        return Verdict(action, label, at_label(probabilities, label), probabilities)


class ArgmaxGate(Gate):
    """Compound CNNs' second level: the most probable output of the enabled specialists.

    The image goes on to the trunk if that is "other", or if no filter fired.
    """

    labels: Tensor
    all_labels: Tensor

    def __init__(self, classes: Sequence[Sequence[int]], class_count: int) -> None:
        """Each specialist's classes, in the order of its outputs. "Other" follows them."""
        super().__init__()
        self.register_buffer("labels", torch.tensor([float(c) for own in classes for c in (*own, -1)]))
        self.register_buffer("all_labels", torch.arange(float(class_count)))

    def judge(self, *inputs: Tensor) -> Verdict:
        """Each filter's margin, then each specialist's logits, which are unset where it did not run."""
        pairs = zip(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :], strict=True)
        votes = torch.cat([torch.where(fired > 0, logits.softmax(1), 0.0) for fired, logits in pairs], 1)
        label, confidence = self.labels.index_select(0, votes.argmax(1)), votes.amax(1)
        action = either((label >= 0) & (confidence > 0), Action.ANSWER, Action.GO_ON)
        # A specialist knows nothing of most classes, so they share what its answer leaves.
        chosen, share = label.clamp_min(0), confidence[:, None]
        rest = (1 - share) / (len(self.all_labels) - 1)
        return Verdict(
            action, chosen, confidence, torch.where(chosen[:, None] == self.all_labels, share, rest)
        )


class SoftmaxGate(Gate):
    """The whole model's own answer, with its top probability as the confidence."""

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self._scale = scale

    def judge(self, *inputs: Tensor) -> Verdict:
        (logits,) = inputs
        probabilities = (logits * self._scale).softmax(1)
        confidence = probabilities.amax(1)
        action = either(confidence >= 0, Action.ANSWER, Action.NO_DECISION)
        return Verdict(action, logits.argmax(1), confidence, probabilities)


def first_verdict(verdicts: Sequence[Tensor]) -> Result:
    return Result.of_first_verdicts(torch.stack(list(verdicts)).numpy())
