"""What a policy is given, and what it hands back."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from rac_calibration.gates import SoftmaxGate
from rac_calibration.graph import Graph
from rac_calibration.progress import Progress
from rac_calibration.run import first_verdict
from rac_calibration.trunk import Trunk
from rac_runtime import Preprocessing, Result
from rac_runtime.plan import OperatingPoint, Shortcut, Threshold
from rac_training.stored_images import StoredImages

_PIXELS_PER_BATCH = 32 * 64 * 64
_MAX_BATCH = 32


@dataclass(frozen=True)
class Job:
    trunk: Trunk
    classes: Sequence[str]
    preprocessing: Preprocessing
    training: StoredImages
    validation: StoredImages
    frames: StoredImages
    """Unlabelled images, often none."""
    progress: Progress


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
    points: Mapping[str, tuple[OperatingPoint, Result]] = field(default_factory=dict)
    """Each with its decisions on the validation images."""
    switches: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    """For each part that runs on some images only: the tensor that enables it, and on what share it did."""
    shortcut: Shortcut | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Anything else for the run to keep."""
    sweep: Sequence[Result] = ()
    """The decisions at other values of delta, for the report."""
    exit_costs: Sequence[float] = ()
    """The time of leaving at each stage as a share of the whole model's, where more than MACs is known."""

    @property
    def baseline(self) -> Result:
        """The whole model's decisions."""
        return first_verdict([SoftmaxGate()(self.trunk_logits)])


class Policy(Protocol):
    def design(self, job: Job) -> Design: ...


def trunk_batches(images: StoredImages, title: str) -> Iterator[Tensor]:
    """Batches small enough to keep every activation of a trunk in memory, with a progress bar."""
    height, width, _ = images.file.shape
    size = min(_MAX_BATCH, math.ceil(_PIXELS_PER_BATCH / (height * width)))
    yield from tqdm(images.batches(size), title, math.ceil(len(images) / size), leave=False, disable=None)


def outputs_of(graph: Graph, batches: Iterable[Tensor], *thresholds: Tensor) -> Tensor:
    """A graph's first output for every image."""
    # In one buffer: small tensors kept between large freed ones would fragment the heap.
    rows = bytearray()
    for images in batches:
        rows += graph(images, *thresholds)[0].numpy().tobytes()
    shape = graph.structure.specs[graph.structure.outputs[0]].shape
    return torch.frombuffer(rows, dtype=torch.float32).view(-1, *shape)
