"""Layer activations cached on disk, so that the trunk runs once and memory stays flat."""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.graph.trunk import Layer
from rac_calibration.parts.teaching import Allowance
from rac_calibration.prepare.job import Job
from rac_calibration.prepare.passes import trunk_batches
from rac_training.data.rows import RowFile
from rac_training.data.stored_images import StoredImages

_HALF_MAX = torch.finfo(torch.float16).max
_UNLIMITED = Allowance(math.inf, math.inf)


@dataclass(frozen=True)
class Tap:
    """A layer's maps, averaged over squares of `pool` units a side."""

    layer: Layer
    pool: int = 1

    @classmethod
    def within(cls, layer: Layer, units: float) -> "Tap":
        """Pooled as little as leaves at most this many units, or else one per map."""
        taps = [cls(layer, pool) for pool in range(1, min(layer.shape[1:]) + 1)]
        return next((tap for tap in taps if math.prod(tap.shape) <= units), taps[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        maps, *sides = self.layer.shape
        return maps, *(side // self.pool for side in sides)

    def __call__(self, maps: Tensor) -> Tensor:
        return F.avg_pool2d(maps, self.pool) if self.pool > 1 else maps


class FeatureFile:
    """One tap's maps for many images, as rows of float16."""

    def __init__(self, path: Path, tap: Tap) -> None:
        self.rows, self.tap = RowFile(path, tap.shape, np.float16), tap

    def append(self, maps: Tensor) -> None:
        self.rows.append(self.tap(maps).clamp(-_HALF_MAX, _HALF_MAX).half().cpu().numpy())

    def read(self, rows: range) -> Tensor:
        """[images, maps, height, width]"""
        return torch.from_numpy(self.rows.take(rows)).float()

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.read, self.rows.ranges(size))


class Features:
    """The maps at some taps, and the trunk's logits if asked for.

    Maps are kept for the first `kept` images. The pass ends early once it has used its time.
    Only training images may leave the CPU for another `device`.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        sets: Sequence[StoredImages],
        taps: Sequence[Tap],
        *,
        logits: bool,
        kept: float = math.inf,
        allowance: Allowance = _UNLIMITED,
        device: str = "cpu",
    ) -> None:
        trunk, step = job.trunk, (name, taps, logits, kept, allowance.planned_macs)
        folder = job.steps.path(*step)
        self.files = {tap: FeatureFile(folder / str(index), tap) for index, tap in enumerate(taps)}

        def run() -> dict[str, Tensor]:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            graph = trunk.tapped([tap.layer for tap in taps], logits).to(device)
            scores = RowFile(folder / "logits", trunk.graph.structure.specs[trunk.logits].shape, np.float32)
            scores.flush()  # so that the file is there even if it stays empty
            deadline = time.monotonic() + allowance.most_seconds
            for images in (batch for each in sets for batch in trunk_batches(each, f"{name} features")):
                outputs = graph(images.to(device))
                for file, maps in zip(self.files.values(), outputs, strict=False):
                    if file.rows.count < kept:
                        file.append(maps)
                if logits:  # on disk too: small tensors kept between large freed ones would fragment the heap
                    scores.append(outputs[-1].cpu().numpy())
                if time.monotonic() > deadline:
                    break
            for file in self.files.values():
                file.rows.flush()
            counts = torch.tensor([file.rows.count for file in self.files.values()])
            return {"logits": torch.from_numpy(scores.take(range(scores.count))), "counts": counts}

        done = job.steps.tensors(step, run)
        self.logits = done["logits"]
        for file, count in zip(self.files.values(), done["counts"].tolist(), strict=True):
            file.rows.count = count
