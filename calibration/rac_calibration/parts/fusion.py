"""Puts the logits of several parts on one calibrated scale."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PULL = 2.0
_STEPS = 30
_NONE_PER_ERROR = 0.2
_MOST_NONE = 0.02
_SMALLEST_WEIGHT = 1e-3


class Fusion(nn.Module):
    """Class probabilities from a weighted sum of logits."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights.view(1, -1, 1))

    def forward(self, logits: Tensor) -> Tensor:
        """[images, sources, classes] to [images, classes]."""
        return self.summed(logits).softmax(1)

    def summed(self, logits: Tensor) -> Tensor:
        return (logits * self.weights).sum(1)

    @classmethod
    def fitted(cls, sources: Sequence[Tensor], labels: Tensor) -> "Fusion":
        """Positive weights of greatest likelihood, pulled towards the plain mean where images are few."""
        return cls(_likeliest_weights(torch.stack(list(sources), 1), labels))


class OpenFusion(nn.Module):
    """A fusion with one more outcome, "none of these", whose logit is fixed against the classes' mean.

    A softmax forgets how large the logits were, and small ones mark foreign images and many errors.
    """

    def __init__(self, fusion: Fusion, none_logit: float) -> None:
        super().__init__()
        self.fusion, self._none_logit = fusion, none_logit

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of each class if the image shows one, and the probability that it does."""
        summed = self.fusion.summed(logits)
        return summed.softmax(1), (_strength(summed) - self._none_logit).sigmoid()

    @classmethod
    def fitted(cls, sources: Sequence[Tensor], labels: Tensor) -> "OpenFusion":
        """That outcome gets a share that is small beside the error rate, so confidence stays true."""
        fusion = Fusion.fitted(sources, labels)
        summed = fusion.summed(torch.stack(list(sources), 1))
        share = min(_MOST_NONE, _NONE_PER_ERROR * float(1 - summed.softmax(1).amax(1).mean()))
        strengths = _strength(summed)
        tried = torch.linspace(float(strengths.min()) - 12, float(strengths.median()), 400)
        shares = (tried[:, None] - strengths).sigmoid().mean(1)
        return cls(fusion, float(tried[(shares - share).abs().argmin()]))


def _strength(logits: Tensor) -> Tensor:
    top = logits.amax(1, keepdim=True)  # by hand, since not every engine's LogSumExp avoids overflow
    return (logits - top).exp().sum(1).log() + top[:, 0] - logits.mean(1)


def _likeliest_weights(logits: Tensor, labels: Tensor) -> Tensor:
    """Weights for [images, sources, classes] logits, by Newton's method, since a search fits hundreds."""
    logits = logits - logits.mean(2, keepdim=True)
    at_labels = logits[torch.arange(len(labels)), :, labels].sum(0)
    prior = torch.full((logits.shape[1],), 1 / logits.shape[1])

    def loss(weights: Tensor) -> float:
        penalty = (_PULL * (weights - prior).square()).sum() / 2
        return float(F.cross_entropy(weights @ logits, labels, reduction="sum") + penalty)

    weights, least = prior, loss(prior)
    for _ in range(_STEPS):
        weighted = logits * (weights @ logits).softmax(1)[:, None]
        means = weighted.sum(2)
        gradient = means.sum(0) - at_labels + _PULL * (weights - prior)
        curvature = (
            torch.einsum("nsc,ntc->st", weighted, logits) - means.T @ means + _PULL * torch.eye(len(prior))
        )
        free = (weights > _SMALLEST_WEIGHT) | (gradient < 0)
        step = torch.zeros_like(weights)
        step[free] = torch.linalg.solve(curvature[free][:, free], gradient[free])
        tries = ((weights - step / 2**halvings).clamp_min(_SMALLEST_WEIGHT) for halvings in range(12))
        better = next((tried for tried in tries if loss(tried) < least - 1e-3), None)
        if better is None:
            break
        weights, least = better, loss(better)
    return weights
