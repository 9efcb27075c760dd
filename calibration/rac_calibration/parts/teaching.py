"""Training the small nets, within a budget."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.parts.augmentation import Change, worn
from rac_calibration.parts.small_nets import ShrunkTrunk, SmallNet
from rac_calibration.prepare.job import Job
from rac_runtime import RacError
from rac_runtime.errors import log
from rac_training.data.augmentation import augment
from rac_training.data.datasets import shuffled
from rac_training.loop import fit
from rac_training.orthogonal import OrthogonalMomentum

_MINUTES, _MINUTES_FOR_FEW, _FEW_IMAGES = 25.0, 15.0, 5000
# Epochs are planned at this fixed rate of forward MACs, so any machine that keeps up trains the same nets.
_MACS_PER_SECOND = 16e9
_MACS_TO_LOAD = 1.5e6
_MAX_EPOCHS = 30
_MAX_TUNING_EPOCHS = 8
_MAX_BATCH = 256
_TUNING_BATCH = 64
_MIN_BATCHES = 32
_SMOOTHING = 0.1
_TEACHER_SHARE = 0.8
_TEMPERATURES = (2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 8.0, 12.0, 16.0)
_TEACHER_CONFIDENCE = 0.91

SoftLabels = Callable[[Tensor], Tensor]
"""A row of class weights for each of these images."""


@dataclass(frozen=True)
class Allowance:
    planned_macs: float
    most_seconds: float


def check_minutes(minutes: float | None) -> None:
    if minutes is not None and not 0 < minutes < math.inf:
        raise RacError(f"the time budget must be above 0 minutes, not {minutes}")


class Budget:
    """Hands out shares of the time. What one job leaves unused goes to those after it."""

    def __init__(self, minutes: float | None, job: Job) -> None:
        self._seconds = 60 * (minutes or (_MINUTES_FOR_FEW if len(job.training) <= _FEW_IMAGES else _MINUTES))
        self._end = time.monotonic() + self._seconds
        self.share_left = 1.0

    def take(self, share: float) -> Allowance:
        most = max(0.0, self._end - time.monotonic()) * share / max(share, self.share_left)
        self.share_left -= share
        return Allowance(self._seconds * share * _MACS_PER_SECOND, most)


def distilled_targets(labels: Tensor, teacher: Tensor) -> SoftLabels:
    """The labels mixed with the trunk's beliefs about the first images. Rare classes weigh more."""
    classes, beliefs = teacher.shape[1], _softened(teacher)
    weights = torch.bincount(labels)[labels].rsqrt()
    weights /= weights.mean()

    def targets(rows: Tensor) -> Tensor:
        mixed = F.one_hot(labels[rows], classes) * (1 - _SMOOTHING) + _SMOOTHING / classes
        taught = rows < len(beliefs)
        mixed[taught] = mixed[taught].lerp(beliefs[rows[taught]], _TEACHER_SHARE)
        return mixed * weights[rows, None]

    return targets


def _softened(logits: Tensor) -> Tensor:
    """A trunk that has memorised its training images only repeats their labels until it is made unsure."""
    for temperature in _TEMPERATURES:
        beliefs = (logits / temperature).softmax(1)
        if beliefs.amax(1).mean() <= _TEACHER_CONFIDENCE:
            break
    return beliefs


def teach(
    net: SmallNet,
    job: Job,
    targets: SoftLabels,
    *,
    mirror: bool,
    allowance: Allowance,
    title: str,
    draw: Callable[[int], Sequence[int]] | None = None,
    wear: Sequence[Change] = (),
) -> None:
    """Trains on the job's device, and leaves the net on the CPU.

    `draw` picks an epoch's training images, by default all. `wear` applies to some of each batch.
    """
    images = job.training
    draw = draw or (lambda epoch: shuffled(len(images), epoch))
    count, tuning = len(draw(0)), isinstance(net.body, ShrunkTrunk)
    steps = max(
        math.ceil(count / (_TUNING_BATCH if tuning else _MAX_BATCH)), min(_MIN_BATCHES, count // 8), 1
    )
    affordable = int(allowance.planned_macs / count / (net.macs(images.pixels([0])) + _MACS_TO_LOAD))
    epochs = min(_MAX_TUNING_EPOCHS if tuning else _MAX_EPOCHS, affordable)

    def batches(epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = draw(epoch)
        torch.default_generator.manual_seed(epoch)
        for chosen in (list(order[step::steps]) for step in range(steps)):
            chosen *= 2 if len(chosen) == 1 else 1  # BatchNorm needs two
            pixels = net.shrink(worn(images.pixels(chosen), wear).to(job.device))
            yield augment(pixels, mirror), targets(torch.tensor(chosen)).to(job.device)

    net.to(job.device)
    with torch.random.fork_rng([]):  # so that later nets start alike, whether this one trains or is restored
        done = fit(
            net,
            _optimiser(net, count / steps),
            batches,
            lambda batch: F.cross_entropy(net.body(batch[0]), batch[1]),
            epochs=max(1, epochs),
            steps_per_epoch=steps,
            title=title,
            checkpoint=job.steps.checkpoint(title, allowance.planned_macs, draw(0)),
            seconds=allowance.most_seconds,
        )
    if done < 0.5:
        log.warning("The time budget cut %s to %.0f%% of its training", title, 100 * done)
    for tensor in (*net.parameters(), *net.buffers()):
        tensor.requires_grad_(False)
    net.cpu().to(memory_format=torch.contiguous_format)


def _optimiser(net: SmallNet, batch: float) -> torch.optim.Optimizer:
    if not isinstance(net.body, ShrunkTrunk):
        net.to(memory_format=torch.channels_last)
        return OrthogonalMomentum(net, 0.07 * math.sqrt(batch / _MAX_BATCH), 0.01)
    # With BatchNorm merged into them, the trunk's kernels differ widely in scale.
    groups = [
        {"params": [tensor.requires_grad_()], "lr": 2e-3 * float(tensor.detach().square().mean().sqrt())}
        for tensor in net.body.tuned
    ]
    return torch.optim.Adam([*groups, {"params": list(net.body.head.parameters()), "lr": 3e-3}], fused=True)
