"""A run: a calibrated plan with each part as a graph, and the images that export checks it on."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from rac_calibration.graph.operations import Graph
from rac_calibration.graph.trunk import Trunk
from rac_calibration.parts.gates import first_verdict
from rac_runtime import Result
from rac_runtime.format.bundle import EVIDENCE, MANIFEST, DescribedFolder, pack_arrays, part_file
from rac_runtime.format.figures import Comparison
from rac_runtime.format.manifest import Manifest
from rac_runtime.format.plan import IMAGES, OperatingPoint, Part, Plan, Shortcut, Stage, Threshold
from rac_runtime.format.storage import REPORT, StoredFolder, to_json, writing_folder
from rac_runtime.pixels.images import Pixels
from rac_runtime.quality import Labels

_VALIDATION = "validation.npz"
_WITH_IMAGES = ("images", "labels", "samples", "seen", "skipped", "tuning")
_BATCH = 32


def plan_of(
    stages: Sequence[Mapping[str, Graph]],
    thresholds: dict[str, Threshold],
    points: dict[str, OperatingPoint],
    switches: Mapping[str, tuple[str, float]],
    shortcut: Shortcut | None = None,
) -> Plan:
    """Each stage maps part names to graphs, in order. Tensors join up by name."""

    def part(name: str, graph: Graph) -> Part:
        inputs, outputs = tuple(graph.structure.inputs), tuple(graph.structure.outputs)
        return Part(name, inputs, outputs, graph.macs, graph.weights, *switches.get(name, ()))

    return Plan(
        tensors={
            name: graph.structure.specs[name]
            for stage in stages
            for graph in stage.values()
            for name in (*graph.structure.inputs, *graph.structure.outputs)
            if name not in thresholds
        },
        stages=tuple(Stage(tuple(part(*named) for named in stage.items())) for stage in stages),
        thresholds=thresholds,
        points=points,
        shortcut=shortcut,
    )


def read_graph(folder: StoredFolder, part: Part) -> Graph:
    try:
        return Graph.from_files(
            {suffix: folder.read(part_file(part, suffix)) for suffix in ("json", "safetensors")}
        )
    except (msgspec.DecodeError, SafetensorError) as error:
        raise folder.damaged(f"part {part.name}: {error}") from error


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    graphs: Mapping[str, Graph]
    images: Pixels
    """Preprocessed validation images, in shuffled order."""
    labels: Labels
    evidence: Mapping[str, NDArray[Any]]
    """What the policy learnt on the way, such as the relevance matrices."""
    files: Mapping[str, bytes]
    """The report, and what the policy needs in order to search again."""
    samples: Pixels
    """Images that never certify, from which export takes the ranges of narrow precisions."""
    seen: NDArray[np.uint32]
    """Short hashes of the training and tuning images, so that no recheck certifies on them."""
    skipped: int = 0
    """How many validation images came before those kept."""
    tuning: int = 0
    """How many of those kept, from the first, had a part in some choice, and so may not certify."""

    @property
    def comparison(self) -> Comparison:
        """The quality measured on the validation images."""
        return self.manifest.calibration.validation

    @property
    def trunk(self) -> Trunk:
        """Put together again from the plan's segments."""
        segments = (part.name for part in self.manifest.plan.parts if part.name.startswith("segment"))
        return Trunk(Graph.joined([self.graphs[name] for name in segments]))

    def values(self, plan: Plan, images: Pixels | Tensor) -> dict[str, Tensor]:
        """Every tensor of the plan for every image, computed by PyTorch with no early exit."""
        values = {name: torch.tensor([threshold.value]) for name, threshold in plan.thresholds.items()}
        values[IMAGES] = images if isinstance(images, Tensor) else torch.tensor(images)
        for part in plan.parts:
            values |= zip(part.outputs, self.graphs[part.name](*map(values.get, part.inputs)), strict=True)
        return values

    def decide(self, images: Pixels) -> Result:
        """PyTorch's decisions on preprocessed images: the reference for every bundle."""
        plan = self.manifest.plan
        batches = (self.values(plan, images[i : i + _BATCH]) for i in range(0, len(images), _BATCH))
        return Result.join([first_verdict([values[s.verdict] for s in plan.stages]) for values in batches])

    def save(self, path: str | os.PathLike[str]) -> None:
        with writing_folder(Path(path), "run") as draft:
            draft.write(MANIFEST, to_json(self.manifest))
            draft.write(_VALIDATION, pack_arrays(**{name: getattr(self, name) for name in _WITH_IMAGES}))
            draft.write(EVIDENCE, pack_arrays(**self.evidence))
            for name, content in self.files.items():
                draft.write(name, content)
            for part in self.manifest.parts:
                for suffix, content in self.graphs[part.name].to_files().items():
                    draft.write(part_file(part, suffix), content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        folder = DescribedFolder(path, "run")
        graphs = {part.name: read_graph(folder, part) for part in folder.manifest.parts}
        validation = folder.arrays(_VALIDATION)
        others = folder.checksums.keys() - {MANIFEST, _VALIDATION, EVIDENCE}
        files = {name: folder.read(name) for name in sorted(others) if not name.startswith("parts/")}
        if (report := folder.path / REPORT).is_file() and not report.is_symlink():
            files[REPORT] = report.read_bytes()
        return cls(
            folder.manifest,
            graphs,
            validation["images"],
            validation["labels"],
            folder.arrays(EVIDENCE),
            files,
            validation["samples"],
            validation["seen"],
            int(validation["skipped"]),
            int(validation["tuning"]),
        )
