"""Banks of binary linear classifiers (RAC, algorithm 2)."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rac_calibration.features import FeatureFile
from rac_training.datasets import shuffled
from rac_training.loop import fit

_BATCH = 256
_EPOCHS = 6
_MIN_STEPS = 400
_RATE = 0.3
_DECAY = 0.015


class Bank(nn.Module):
    """All BLCs of a RAC as one operation: each class's logit from its own k maps, flattened."""

    maps: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, maps: Tensor, weight: Tensor, bias: Tensor) -> None:
        """`maps` is [classes, k], `weight` [classes, k, height, width], `bias` [classes]."""
        super().__init__()
        self.register_buffer("maps", maps)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    @property
    def size(self) -> int:
        return self.weight.numel() + self.bias.numel()

    def forward(self, features: Tensor) -> Tensor:
        classes = len(self.maps)
        chosen = features.index_select(1, self.maps.flatten()).reshape(features.shape[0], classes, 1, -1)
        return (chosen @ self.weight.reshape(classes, -1, 1)).reshape(-1, classes) + self.bias


class BankFamily(nn.Module):
    """The banks for several k at one layer, trained as one matrix product over all maps.

    A weight exists only where a BLC reads a map, so the BLCs stay independent of each other.
    """

    def __init__(self, relevance: Tensor, ks: Sequence[int], sample: Tensor, prior: Tensor) -> None:
        super().__init__()
        ranking = relevance.argsort(dim=1, descending=True, stable=True)
        self.chosen = [ranking[:, :k].sort(1).values for k in ks]
        self.centre = sample.mean(0)
        spread = (sample - self.centre).square().mean((0, 2, 3)).sqrt()
        self.spread = spread + 0.1 * spread.mean() + 1e-12  # a map that is nearly dead must not be amplified
        self.weights = nn.ParameterList(torch.zeros(*maps.shape, *sample.shape[2:]) for maps in self.chosen)
        self.biases = nn.Parameter(prior.logit().repeat(len(ks), 1))

    def _scaled(self, index: int) -> Tensor:
        """In the units of the raw maps. Dividing by the root of the fan-in makes one rate suit every k."""
        weight: Tensor = self.weights[index]
        return weight / (self.spread[self.chosen[index]][..., None, None] * math.sqrt(weight[0].numel()))

    def forward(self, features: Tensor) -> Tensor:
        """Logits as [images, banks, classes]."""
        classes, maps = self.biases.shape[1], len(self.centre)
        rows = [
            chosen + maps * torch.arange(classes)[:, None] + maps * classes * i
            for i, chosen in enumerate(self.chosen)
        ]
        scaled = torch.cat([self._scaled(i).flatten(0, 1) for i in range(len(rows))])
        dense = torch.zeros(self.biases.numel() * maps, *scaled.shape[1:])
        dense = dense.index_copy_(0, torch.cat([r.flatten() for r in rows]), scaled).view(
            self.biases.numel(), -1
        )
        logits = F.linear(features.flatten(1), dense, self.biases.flatten() - dense @ self.centre.flatten())
        return logits.view(-1, *self.biases.shape)

    def bank(self, index: int) -> Bank:
        weight, maps = self._scaled(index).detach(), self.chosen[index]
        return Bank(maps, weight, self.biases[index].detach() - (weight * self.centre[maps]).sum((1, 2, 3)))


def train_banks(features: FeatureFile, labels: Tensor, relevance: Tensor, ks: Sequence[int]) -> BankFamily:
    """The cached images must be in shuffled order."""
    classes = len(relevance)
    prior = (torch.bincount(labels, minlength=classes) + 1) / (len(labels) + classes)
    family = BankFamily(relevance, ks, features.read(0, 2 * _BATCH), prior)
    steps = math.ceil(features.count / _BATCH)
    size = math.ceil(features.count / steps)
    starts = range(0, features.count, size)

    def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        for index in shuffled(len(starts), epoch):
            yield features.read(starts[index], size), labels[starts[index] : starts[index] + size]

    def loss_of(batch: tuple[Tensor, Tensor]) -> Tensor:
        logits = family(batch[0])
        return F.binary_cross_entropy_with_logits(
            logits, F.one_hot(batch[1], classes)[:, None].float().expand_as(logits)
        )

    groups = [
        {"params": family.weights, "weight_decay": _DECAY},
        {"params": [family.biases], "weight_decay": 0},
    ]
    fit(
        family,
        torch.optim.AdamW(groups, _RATE, eps=1e-12, fused=True),
        batches,
        loss_of,
        epochs=max(_EPOCHS, math.ceil(_MIN_STEPS / len(starts))),
        steps_per_epoch=len(starts),
        title=f"banks at layer {features.layer.number}",
    )
    return family.requires_grad_(False)
