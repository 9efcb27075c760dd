"""The decision rules, as tensor code that calibration calls and export puts in the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rac_calibration.parts.fusion import Fusion
from rac_runtime import Result
from rac_runtime.format.verdicts import Action


def verdict(action: Tensor, label: Tensor, confidence: Tensor) -> Tensor:
    """A gate's output. Anything that is not a number on the way here ends in no decision."""
    sound = confidence >= 0
    action = torch.where(sound, action, float(Action.NO_DECISION))
    return torch.stack([action, label.float(), torch.where(sound, confidence, 0.0)], 1)


def either(condition: Tensor, then: Action, otherwise: Action) -> Tensor:
    return float(otherwise) + float(then - otherwise) * condition.float()


class EarlyGate(nn.Module):
    """RAC's algorithm 3 at the last validation layer.

    Banks that disagree give no decision. Banks that agree answer if each is surer than delta, and
    otherwise pass the image on.
    """

    def __init__(self, fusion: Fusion) -> None:
        super().__init__()
        self.fusion = fusion

    def forward(self, *inputs: Tensor) -> Tensor:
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
        return verdict(action, probabilities.argmax(1), probabilities.amax(1))


class FinalGate(nn.Module):
    """RAC's algorithm 3 at the trunk's output: answer only if the trunk confirms the banks."""

    def __init__(self, fusion: Fusion) -> None:
        super().__init__()
        self.fusion = fusion

    def forward(self, trunk: Tensor, *banks: Tensor) -> Tensor:
        label = trunk.argmax(1)
        confirmed = label == banks[-1].argmax(1)  # only images on which all banks agree come this far
        confidence = self.fusion(torch.stack([trunk, *banks], 1)).gather(1, label[:, None])[:, 0]
        return verdict(either(confirmed, Action.ANSWER, Action.NO_DECISION), label, confidence)


class ArgmaxGate(nn.Module):
    """Compound CNNs' second level: the most probable output of the enabled specialists.

    The image goes on to the trunk if that is "other", or if no filter fired.
    """

    labels: Tensor

    def __init__(self, classes: Sequence[Sequence[int]]) -> None:
        """Each specialist's classes, in the order of its outputs. "Other" follows them."""
        super().__init__()
        self.register_buffer("labels", torch.tensor([float(c) for own in classes for c in (*own, -1)]))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each filter's margin, then each specialist's logits, which are unset where it did not run."""
        pairs = zip(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :], strict=True)
        votes = torch.cat([torch.where(fired > 0, logits.softmax(1), 0.0) for fired, logits in pairs], 1)
        label, confidence = self.labels.index_select(0, votes.argmax(1)), votes.amax(1)
        action = either((label >= 0) & (confidence > 0), Action.ANSWER, Action.GO_ON)
        return verdict(action, label.clamp_min(0), confidence)


class SoftmaxGate(nn.Module):
    """The whole model's own answer, with its top probability as the confidence."""

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self._scale = scale

    def forward(self, logits: Tensor) -> Tensor:
        confidence = (logits * self._scale).softmax(1).amax(1)
        return verdict(
            either(confidence >= 0, Action.ANSWER, Action.NO_DECISION), logits.argmax(1), confidence
        )


def first_verdict(verdicts: Sequence[Tensor]) -> Result:
    return Result.of_first_verdicts(torch.stack(list(verdicts)).numpy())
