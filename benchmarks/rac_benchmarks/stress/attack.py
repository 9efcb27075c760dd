"""Targeted Carlini-Wagner L2 examples (RAC, appendix A.1)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from rac_calibration.run import Run
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels

_RATE, _MAX_STEPS = 0.01, 400  # the paper's
_STEPS_PER_ROUND = 5
_FIRST_PENALTY = 0.02
_ALL_OUT_PENALTY = 100.0
_FOOLED_SHARE = 0.975
_SETTLED = 0.03  # of the progress so far, in one round
_PIXELS_PER_BATCH = 50 * 32 * 32

Scores = Callable[[Tensor], list[Tensor]]
"""From float pixels to the logits under attack, the trunk's first."""


class Examples(NamedTuple):
    images: Pixels
    labels: Labels
    targets: Labels
    distortion: float
    """The mean L2 distance from the originals, of those that fool the trunk, with pixels from 0 to 1."""


class _State(NamedTuple):
    pixels: Tensor
    fooled: Tensor
    lead: float
    """The mean of what the attack lowers."""


def adversarial_examples(
    run: Run, images: Pixels, labels: Labels, informed: bool = True
) -> dict[str, Examples]:
    """For images that the trunk gets right. The target is its second guess.

    With zero knowledge, one penalty serves all images, and doubles until nearly all fool the trunk. With
    full knowledge every part is attacked too, and each image may move as far as it did then.
    """
    trunk, plan = run.trunk.graph, run.manifest.plan
    radii = torch.full((len(images),), 1e9)
    zero = _Attack(lambda pixels: list(trunk(pixels)), images, labels, radii).run(
        "zero knowledge", _FIRST_PENALTY, _FOOLED_SHARE
    )

    nets = (part for part in plan.parts if plan.reads_maps(part) and not part.enabled_by)
    shape = (len(run.manifest.classes),)
    names = [name for part in nets for name in part.outputs if plan.tensors[name].shape == shape]
    names.sort(key=lambda name: name != trunk.structure.outputs[0])
    if len(names) == 1 or not informed:
        return {"zero knowledge": zero}

    def every_part(pixels: Tensor) -> list[Tensor]:
        values = run.values(plan, pixels)
        return [values[name] for name in names]

    radii = _lengths(torch.tensor(zero.images).float() - torch.tensor(images))
    full = _Attack(every_part, images, labels, radii).run("full knowledge", _ALL_OUT_PENALTY, 0)
    return {"zero knowledge": zero, "full knowledge": full}


class _Attack:
    def __init__(self, scores: Scores, images: Pixels, labels: Labels, radii: Tensor) -> None:
        """`radii` limit each image's distortion."""
        self._scores, self._labels, self._radii = scores, labels, radii
        self._originals = torch.tensor(images).float()
        size = math.ceil(_PIXELS_PER_BATCH / math.prod(images.shape[1:3]))
        self._batches = [slice(start, start + size) for start in range(0, len(images), size)]
        logits = torch.cat([scores(self._originals[rows])[0] for rows in self._batches])
        self._targets = logits.scatter(1, torch.tensor(labels)[:, None], -math.inf).argmax(1)
        # Through tanh, pixels stay in range. The margin keeps black and white ones movable.
        angles = ((self._originals - 127.5) / 127.9).atanh()
        self._angles = [angles[rows].clone().requires_grad_() for rows in self._batches]
        self._optimiser = torch.optim.Adam(self._angles, _RATE)

    def run(self, title: str, penalty: float, fooled_share: float) -> Examples:
        first = earlier = self._step(penalty).lead
        for _ in tqdm(range(_MAX_STEPS // _STEPS_PER_ROUND), title, leave=False, disable=None):
            for _ in range(_STEPS_PER_ROUND):
                pixels, fooled, lead = self._step(penalty)
            if earlier - lead <= _SETTLED * (first - lead):
                if fooled.float().mean() >= fooled_share:
                    break
                penalty *= 2
            earlier = lead
        distances = _lengths(pixels - self._originals)[fooled]
        distortion = float(distances.sum()) / max(1, len(distances))
        return Examples(pixels.numpy(), self._labels, self._targets.numpy(), distortion)

    def _step(self, penalty: float) -> _State:
        """Returns the state before the step."""
        self._optimiser.zero_grad()
        outcomes = []
        for rows, angles in zip(self._batches, self._angles, strict=True):
            change = (127.9 * angles.tanh() + 127.5).clamp(0, 255) - self._originals[rows]
            change = change.flatten(1) * (self._radii[rows] / _lengths(change)).clamp_max(1)[:, None]
            exact = self._originals[rows] + change.view_as(angles)
            pixels = exact + (exact.round() - exact).detach()  # a bundle takes whole levels
            sources, targets = self._scores(pixels), self._targets[rows]
            leads = torch.stack([_lead_over(targets, logits) for logits in sources]).mean(0)
            ((change / 255).square().sum() + penalty * leads.sum()).backward()
            outcomes.append((pixels.detach().round().byte(), sources[0].argmax(1) == targets, leads.detach()))
        self._optimiser.step()
        tried, fooled, leads = (torch.cat(column) for column in zip(*outcomes, strict=True))
        return _State(tried, fooled, float(leads.mean()))


def _lengths(changes: Tensor) -> Tensor:
    return (changes / 255).flatten(1).square().sum(1).clamp_min(1e-12).sqrt()


def _lead_over(targets: Tensor, logits: Tensor) -> Tensor:
    """Of the best other class. It has no floor, as in the paper, so examples end well past the boundary."""
    others = logits.scatter(1, targets[:, None], -math.inf).amax(1)
    return others - logits.gather(1, targets[:, None])[:, 0]
