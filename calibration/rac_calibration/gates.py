"""The decision rules, as tensor code that calibration calls and export puts in the graph."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rac_runtime.plan import Action


def verdict(action: Tensor, label: Tensor, confidence: Tensor) -> Tensor:
    """A gate's output. Anything that is not a number on the way here ends in no decision."""
    sound = confidence >= 0
    action = torch.where(sound, action, float(Action.NO_DECISION))
    return torch.stack([action, label.float(), torch.where(sound, confidence, 0.0)], 1)


def _either(condition: Tensor, then: Action, otherwise: Action) -> Tensor:
    return float(otherwise) + float(then - otherwise) * condition.float()


class Fusion(nn.Module):
    """Class probabilities from a weighted sum of logits, which puts all exits on one scale."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights.view(1, -1, 1))

    def forward(self, logits: Tensor) -> Tensor:
        """[images, sources, classes] to [images, classes]."""
        return (logits * self.weights).sum(1).softmax(1)

    @classmethod
    def fitted(cls, sources: Sequence[Tensor], labels: Tensor) -> "Fusion":
        """Positive weights of greatest likelihood, pulled towards the plain mean where images are few."""
        logits = torch.stack(list(sources), 1)
        change = torch.zeros(len(sources), 1, requires_grad=True)
        optimiser = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = F.cross_entropy((logits * change.exp()).mean(1), labels) + change.square().sum() / len(
                labels
            )
            value.backward()
            return value

        optimiser.step(loss)
        return cls(change.detach().exp() / len(sources))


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
            _either(sure, Action.ANSWER, Action.GO_ON),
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
        return verdict(_either(confirmed, Action.ANSWER, Action.NO_DECISION), label, confidence)


class SoftmaxGate(nn.Module):
    """The whole model's own answer, with its top probability as the confidence."""

    def forward(self, logits: Tensor) -> Tensor:
        confidence = logits.softmax(1).amax(1)
        return verdict(
            _either(confidence >= 0, Action.ANSWER, Action.NO_DECISION), logits.argmax(1), confidence
        )
