"""Banks of binary linear classifiers (RAC, algorithm 2)."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rac_calibration.graph.capture import capture
from rac_calibration.graph.health import with_health
from rac_calibration.graph.operations import Graph
from rac_calibration.parts.features import FeatureFile, Features, Tap
from rac_calibration.prepare.job import Job
from rac_calibration.prepare.saved_steps import SavedSteps
from rac_runtime.format.plan import TensorSpec
from rac_training.data.datasets import shuffled
from rac_training.loop import fit

MAX_BANK_WEIGHTS = 4_000_000
_BATCH = 256
_EPOCHS = 6
_MIN_STEPS = 400
_MIN_BATCHES = 16
_SCORING_BATCH = 128
_RATE = 0.3
_DECAY = 0.015


class Bank(nn.Module):
    """All BLCs of a RAC as one matrix product, with zeros for the maps that a class does not read.

    Gathering each class's maps would save those multiplications, but copying costs more than they do.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, tap: Tap, weight: Tensor, bias: Tensor, trained_parameters: int) -> None:
        """`weight` is [classes, maps, height, width]."""
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self._tap, self.trained_parameters = tap, trained_parameters

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self._tap(features).flatten(1), self.weight.flatten(1), self.bias)

    def graph(self, output: str) -> Graph:
        layer = self._tap.layer
        return with_health(capture(self, {layer.tensor: TensorSpec(layer.shape)}, [output]), layer.health)


class BankFamily(nn.Module):
    """The banks for several k at one layer, which train in one pass over the features."""

    _ranking: Tensor
    _centre: Tensor
    _spread: Tensor

    def __init__(self, tap: Tap, relevance: Tensor, ks: Sequence[int], sample: Tensor, prior: Tensor) -> None:
        super().__init__()
        self._tap = tap
        ranking, centre = relevance.argsort(dim=1, descending=True, stable=True), sample.mean(0)
        spread = (sample - centre).square().mean((0, 2, 3)).sqrt()
        spread = spread + 0.1 * spread.mean() + 1e-12  # a map that is nearly dead must not be amplified
        for name, tensor in (("_ranking", ranking), ("_centre", centre), ("_spread", spread)):
            self.register_buffer(name, tensor, persistent=False)
        self.weights = nn.ParameterList(torch.zeros(*ranking[:, :k].shape, *sample.shape[2:]) for k in ks)
        self.biases = nn.ParameterList(prior.logit() for _ in ks)
        self.macs = len(relevance) * self._centre.numel()
        """Of each bank."""

    def forward(self, features: Tensor) -> Tensor:
        """Logits as [images, banks, classes]."""
        weights, biases = zip(*map(self._affine, range(len(self.weights))), strict=True)
        logits = F.linear(features.flatten(1), torch.cat(weights).flatten(1), torch.cat(biases))
        return logits.view(len(features), len(weights), -1)

    def scores(self, features: FeatureFile) -> Tensor:
        return torch.cat([self(maps) for maps in features.batches(_SCORING_BATCH)])

    def bank(self, index: int) -> Bank:
        weight, bias = self._affine(index)
        return Bank(self._tap, weight.detach(), bias.detach(), self.weights[index].numel() + len(bias))

    def _affine(self, index: int) -> tuple[Tensor, Tensor]:
        """Parameters apply to standardised maps; this gives the weight and bias for raw ones."""
        parameters = self.weights[index]
        maps = self._ranking[:, : parameters.shape[1]]
        # Dividing by the root of the fan-in makes one learning rate suit every k.
        scaled = parameters / (self._spread[maps][..., None, None] * math.sqrt(parameters[0].numel()))
        weight = scaled.new_zeros(len(maps), *self._centre.shape)
        weight[torch.arange(len(maps), device=maps.device)[:, None], maps] = scaled
        return weight, self.biases[index] - weight.flatten(1) @ self._centre.flatten()


@dataclass(frozen=True)
class FittedBank:
    tap: Tap
    k: int
    """As asked for: the layer may have fewer maps."""
    family: BankFamily
    index: int
    logits: Tensor
    """On the unseen images."""

    @property
    def bank(self) -> Bank:
        """Made when asked for, since it is far larger than its share of the family."""
        return self.family.bank(self.index)


def fit_banks(
    job: Job,
    seen: Features,
    unseen: Features,
    ks: Mapping[Tap, Sequence[int]],
    relevance: Mapping[int, Tensor],
    *,
    joint: bool = False,
    deadline: float = math.inf,
) -> Iterator[FittedBank]:
    """A bank for each tap and each of its ks, trained on `seen` and scored on `unseen`.

    A layer with no relevance has its maps in their own order. The taps share the time until `deadline`.
    """
    for done, (tap, asked) in enumerate(ks.items()):
        maps = tap.shape[0]
        widths = list(dict.fromkeys(min(k, maps) for k in asked))
        family = train_banks(
            seen.files[tap],
            job.training.labels,
            relevance.get(tap.layer.number, torch.zeros(job.training.class_count, maps)),
            widths,
            joint=joint,
            seconds=(deadline - time.monotonic()) / (len(ks) - done),
            steps=job.steps,
            device=job.device,
        )
        logits = family.scores(unseen.files[tap])
        for k in asked:
            index = widths.index(min(k, maps))
            yield FittedBank(tap, k, family, index, logits[:, index])


def train_banks(
    features: FeatureFile,
    labels: Tensor,
    relevance: Tensor,
    ks: Sequence[int],
    *,
    joint: bool = False,
    seconds: float = math.inf,
    steps: SavedSteps | None = None,
    device: str = "cpu",
) -> BankFamily:
    """Trains on `device`, and returns the family on the CPU.

    The cached images must be in shuffled order. `joint` trains one softmax, not a classifier per class.
    """
    classes, count = len(relevance), features.rows.count
    prior = (torch.bincount(labels, minlength=classes) + 1) / (len(labels) + classes)
    family = BankFamily(features.tap, relevance, ks, next(features.batches(2 * _BATCH)), prior).to(device)
    # Few images get smaller batches, so that enough steps do not take hundreds of passes.
    runs = list(features.rows.ranges(math.ceil(count / max(_MIN_BATCHES, math.ceil(count / _BATCH)))))

    def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        for index in shuffled(len(runs), epoch):
            yield features.read(runs[index]).to(device), labels[runs[index]].to(device)

    def loss_of(batch: tuple[Tensor, Tensor]) -> Tensor:
        logits = family(batch[0])
        is_class = F.one_hot(batch[1], classes)[:, None].float().expand_as(logits)
        if joint:
            return F.cross_entropy(logits.flatten(0, 1), is_class.flatten(0, 1))
        return F.binary_cross_entropy_with_logits(logits, is_class)

    groups = [
        {"params": family.weights, "weight_decay": _DECAY},
        {"params": family.biases, "weight_decay": 0},
    ]
    fit(
        family,
        torch.optim.AdamW(groups, _RATE, eps=1e-12, fused=True),
        batches,
        loss_of,
        epochs=max(_EPOCHS, math.ceil(_MIN_STEPS / len(runs))),
        steps_per_epoch=len(runs),
        title=f"banks at layer {features.tap.layer.number}",
        checkpoint=steps.checkpoint(features.tap, count, ks, joint, float(relevance.sum()))
        if steps
        else None,
        seconds=seconds,
    )
    return family.requires_grad_(False).cpu()
