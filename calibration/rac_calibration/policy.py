"""What a policy is given, and what it hands back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray
from torch import Tensor

from rac_calibration.graph.operations import Graph
from rac_calibration.parts.gates import SoftmaxGate, first_verdict
from rac_calibration.prepare.job import Job
from rac_runtime import Result
from rac_runtime.format.plan import OperatingPoint, Shortcut, Threshold
from rac_runtime.format.record import Record


@dataclass(frozen=True)
class Design:
    stages: Sequence[Mapping[str, Graph]]
    """Each stage's parts by name, in order, with the gate last."""
    thresholds: dict[str, Threshold]
    added_parameters: int
    record: Callable[..., Record]
    """The policy's record with what it chose. The figures that all records share are still to be given."""
    evidence: Mapping[str, NDArray[Any]]
    result: Result
    """The plan's decisions on the validation images."""
    trunk_logits: Tensor
    labels: Tensor
    tuning: int = 0
    """How many validation images, from the first, may not certify."""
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
