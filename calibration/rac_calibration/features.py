"""Layer activations cached on disk, so that the trunk runs once and memory stays flat."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.trunk import Layer, Trunk
from rac_training.rows import RowFile

_HALF_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Tap:
    """A layer's maps, averaged over squares of `pool` units a side."""

    layer: Layer
    pool: int = 1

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
        self.rows.append(self.tap(maps).clamp(-_HALF_MAX, _HALF_MAX).half().numpy())

    def read(self, rows: range) -> Tensor:
        """[images, maps, height, width]"""
        return torch.from_numpy(self.rows.take(rows)).float()

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.read, self.rows.ranges(size))


class Features:
    """The maps at some taps, and the trunk's logits if asked for.

    Maps are kept for the first `kept` images. The pass ends early once it has taken `seconds`.
    """

    def __init__(
        self,
        trunk: Trunk,
        taps: Sequence[Tap],
        batches: Iterable[Tensor],
        folder: Path,
        *,
        logits: bool,
        kept: float = math.inf,
        seconds: float = math.inf,
    ) -> None:
        folder.mkdir()
        self.files = {tap: FeatureFile(folder / str(index), tap) for index, tap in enumerate(taps)}
        graph = trunk.tapped([tap.layer for tap in taps], logits)
        scores = RowFile(folder / "logits", trunk.graph.structure.specs[trunk.logits].shape, np.float32)
        deadline = time.monotonic() + seconds
        for images in batches:
            outputs = graph(images)
            for file, maps in zip(self.files.values(), outputs, strict=False):
                if file.rows.count < kept:
                    file.append(maps)
            if logits:  # on disk too: small tensors kept between large freed ones would fragment the heap
                scores.append(outputs[-1].numpy())
            if time.monotonic() > deadline:
                break
        self.logits = torch.from_numpy(scores.take(range(scores.count))) if logits else torch.empty(0)
