"""Changes to an image that the trunk sees through, so that the small nets must learn to as well."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.prepare.job import Job
from rac_calibration.prepare.passes import outputs_of, trunk_batches

Change = Callable[[Tensor], Tensor]
"""From NHWC uint8 images to the same."""
_IMAGES = 256
_KEPT_SHARE = 0.93  # of the trunk's right answers
_ONE_IN = 6
_MOST_FADE = 0.5


def mirrored(images: Tensor) -> Tensor:
    return images.flip(2)


def blurred(images: Tensor) -> Tensor:
    """Each some way towards its 3x3 binomial blur."""
    planes = F.pad(images.float().permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
    soft = F.avg_pool2d(F.avg_pool2d(planes, 2, 1), 2, 1).permute(0, 2, 3, 1)
    return images.float().lerp(soft, _random(images)).round().byte()


def faded(images: Tensor) -> Tensor:
    """Each some way towards a grey from black to white, as in low light or haze."""
    return images.float().lerp(255 * _random(images), _MOST_FADE * _random(images)).round().byte()


def _random(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, 1, 1)


def tolerated(job: Job, *changes: Change) -> list[Change]:
    """A change may alter the class, as mirroring does an arrow's, or fading a night scene's."""
    images = job.training[:_IMAGES]
    batches = list(trunk_batches(images, "changed images"))

    def right(pixels: Sequence[Tensor]) -> int:
        return int((outputs_of(job.trunk.graph, pixels).argmax(1) == images.labels).sum())

    least = _KEPT_SHARE * right(batches)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return [change for change in changes if right(list(map(change, batches))) >= least]


def worn(images: Tensor, changes: Sequence[Change]) -> Tensor:
    """Each change takes its own share of a shuffled batch, in place."""
    for start, change in enumerate(changes):
        if len(chosen := images[start::_ONE_IN]):
            chosen[:] = change(chosen)
    return images
