"""The small nets that learn a few classes: the filters and specialists of Compound CNNs."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.parts.small_nets import SmallNet, two_convolution_net
from rac_calibration.parts.teaching import Allowance, teach
from rac_calibration.prepare.job import Job

_OTHERS_PER_OWN = 2


def _others_drawn(images_per_class: int) -> int:
    return max(2, _OTHERS_PER_OWN * images_per_class)


def even_odds(labels: Tensor, anchor: int) -> float:
    """The output at which a filter's anchor is as likely as not. It trained on too few other images."""
    own = int((labels == anchor).sum())
    thinning = max(1.0, (len(labels) - own) / _others_drawn(own))
    return thinning / (1 + thinning)


def learn_classes(
    job: Job, classes: tuple[int, ...], *, mirror: bool, allowance: Allowance, title: str
) -> SmallNet:
    """A two-convolution net with an output for each of these classes, and a last one for all others."""
    images = job.training
    output_of = torch.full((images.class_count,), len(classes))
    output_of[list(classes)] = torch.arange(len(classes))
    outputs = output_of[images.labels]
    own, others = (np.flatnonzero(mask.numpy()) for mask in (outputs < len(classes), outputs == len(classes)))

    def draw(epoch: int) -> list[int]:
        """Other classes would swamp these, so each epoch takes a fresh sample of them."""
        random = np.random.default_rng(epoch)
        sample = random.permutation(others)[: _others_drawn(len(own) // len(classes))]
        order: list[int] = random.permutation(np.concatenate([own, sample])).tolist()
        return order

    net = two_convolution_net(job.preprocessing, len(classes) + 1)
    teach(
        net,
        job,
        lambda rows: F.one_hot(outputs[rows], len(classes) + 1).float(),
        mirror=mirror,
        allowance=allowance,
        title=title,
        draw=draw,
    )
    return net
