"""Puts the logits of several parts on one calibrated scale."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PULL = 2.0
_STEPS = 30


class Fusion(nn.Module):
    """Class probabilities from a weighted sum of logits."""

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
        prior = torch.full((len(sources),), 1 / len(sources))
        return cls(likeliest_weights(torch.stack(list(sources), 1), labels, prior, _PULL, floor=1e-3))


def likeliest_weights(
    logits: Tensor, labels: Tensor, prior: Tensor, pull: float | Tensor, floor: float = -torch.inf
) -> Tensor:
    """Weights for [images, sources, classes] logits, by Newton's method, since a search fits hundreds."""
    logits = logits - logits.mean(2, keepdim=True)
    at_labels = logits[torch.arange(len(labels)), :, labels].sum(0)
    pulls = pull * torch.ones_like(prior)

    def loss(weights: Tensor) -> float:
        penalty = (pulls * (weights - prior).square()).sum() / 2
        return float(F.cross_entropy(weights @ logits, labels, reduction="sum") + penalty)

    weights, least = prior, loss(prior)
    for _ in range(_STEPS):
        weighted = logits * (weights @ logits).softmax(1)[:, None]
        means = weighted.sum(2)
        gradient = means.sum(0) - at_labels + pulls * (weights - prior)
        curvature = torch.einsum("nsc,ntc->st", weighted, logits) - means.T @ means + pulls.diag()
        free = (weights > floor) | (gradient < 0)
        step = torch.zeros_like(weights)
        step[free] = torch.linalg.solve(curvature[free][:, free], gradient[free])
        tries = ((weights - step / 2**halvings).clamp_min(floor) for halvings in range(12))
        better = next((tried for tried in tries if loss(tried) < least - 1e-3), None)
        if better is None:
            break
        weights, least = better, loss(better)
    return weights
