"""What a policy is given, and what it hands back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from rac_calibration.graph import Graph
from rac_calibration.trunk import Trunk
from rac_runtime import Result
from rac_runtime.plan import Threshold
from rac_training.datasets import LabelledImages

_PIXELS_PER_BATCH = 32 * 64 * 64
_MAX_BATCH = 32


@dataclass(frozen=True)
class Job:
    trunk: Trunk
    training: LabelledImages
    validation: LabelledImages
    scratch: Path
    """A folder for caches, deleted afterwards."""


@dataclass(frozen=True)
class Design:
    stages: Sequence[Mapping[str, Graph]]
    """Each stage's parts by name, in order, with the gate last."""
    thresholds: dict[str, Threshold]
    added_parameters: int
    settings: dict[str, Any]
    """What was chosen, for the manifest."""
    evidence: Mapping[str, NDArray[Any]]
    result: Result
    """The plan's decisions on the validation images."""
    trunk_logits: Tensor
    labels: Tensor


class Policy(Protocol):
    def design(self, job: Job) -> Design: ...


def trunk_batches(
    images: LabelledImages, order: Sequence[int], title: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches small enough to keep every activation of a trunk in memory, with a progress bar."""
    height, width, _ = images.preprocessing.shape
    size = min(_MAX_BATCH, math.ceil(_PIXELS_PER_BATCH / (height * width)))
    total = math.ceil(len(order) / size)
    yield from tqdm(images.batches(size, order), title, total, leave=False, disable=None)
