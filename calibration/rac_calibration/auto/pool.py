"""Everything that the auto policy may put in a plan, with its outputs on the validation images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import msgspec
import safetensors.torch
from torch import Tensor

from rac_calibration.graph.operations import Graph
from rac_calibration.proof.sample_sizes import tuning_images
from rac_runtime.format.plan import Name
from rac_runtime.format.storage import to_json
from rac_training.models.weights import tensor_bytes

_FOLDER = "pool/"
_INDEX, _OUTPUTS = f"{_FOLDER}index.json", f"{_FOLDER}outputs.safetensors"
TRUNK = "trunk"
Kind = Literal["front", "specialist", "bank"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Candidate(msgspec.Struct, frozen=True):
    """A part that gives a logit for each class."""

    name: Name
    kind: Kind
    description: str
    parameters: int
    layer: int = 0
    """The trunk's layer that it reads, or 0 for the images."""


@dataclass(frozen=True)
class Pool:
    candidates: list[Candidate]
    graphs: Mapping[str, Graph]
    logits: Mapping[str, Tensor]
    """By candidate, and for `TRUNK`: the validation images in shuffled order, then the unlabelled images."""
    labels: Tensor
    class_sizes: Tensor
    """Training images per class."""
    relevance: Mapping[int, Tensor] = field(default_factory=dict)
    """By layer. A run keeps these as its evidence, not with the pool."""

    @property
    def tuning(self) -> slice:
        return slice(tuning_images(len(self.labels)))

    @property
    def certifying_images(self) -> int:
        return len(self.labels) - tuning_images(len(self.labels))

    @property
    def unlabelled_images(self) -> int:
        return len(self.logits[TRUNK]) - len(self.labels)

    def to_files(self) -> dict[str, bytes]:
        outputs = {**self.logits, "labels": self.labels, "class_sizes": self.class_sizes}
        return {_INDEX: to_json(self.candidates), _OUTPUTS: tensor_bytes(outputs)} | {
            f"{_FOLDER}{name}.{suffix}": content
            for name, graph in self.graphs.items()
            for suffix, content in graph.to_files().items()
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Pool":
        candidates = msgspec.json.decode(files[_INDEX], type=list[Candidate])
        graphs = {
            c.name: Graph.from_files({s: files[f"{_FOLDER}{c.name}.{s}"] for s in ("json", "safetensors")})
            for c in candidates
        }
        logits = safetensors.torch.load(files[_OUTPUTS])
        return cls(candidates, graphs, logits, logits.pop("labels"), logits.pop("class_sizes"))
