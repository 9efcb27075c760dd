"""Layer activations cached on disk, so that the trunk runs once and memory stays flat."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rac_calibration.trunk import Layer, Trunk

_HALF_MAX = torch.finfo(torch.float16).max


class FeatureFile:
    """One layer's maps for many images, as rows of float16."""

    def __init__(self, path: Path, layer: Layer) -> None:
        self._path = path
        self.layer = layer
        self.count = 0

    def append(self, maps: Tensor) -> None:
        rows = maps.clamp(-_HALF_MAX, _HALF_MAX).half().contiguous()
        with self._path.open("ab") as file:
            file.write(rows.numpy().data)
        self.count += len(maps)

    def read(self, start: int, count: int) -> Tensor:
        """[images, maps, height, width]. Plain reads, since mapped pages would count as our memory."""
        size = int(np.prod(self.layer.shape))
        rows = np.fromfile(
            self._path, np.float16, min(count, self.count - start) * size, offset=start * size * 2
        )
        return torch.from_numpy(rows).view(-1, *self.layer.shape).float()

    def batches(self, size: int) -> Iterator[Tensor]:
        return (self.read(start, size) for start in range(0, self.count, size))


class Features:
    """The maps at some layers, the labels and, if asked for, the trunk's logits."""

    def __init__(
        self,
        trunk: Trunk,
        layers: Sequence[Layer],
        batches: Iterable[tuple[Tensor, Tensor]],
        folder: Path,
        *,
        logits: bool,
    ) -> None:
        folder.mkdir()
        self.files = {layer.number: FeatureFile(folder / str(layer.number), layer) for layer in layers}
        graph = trunk.tapped(layers, logits)
        labels: list[int] = []
        scores: list[list[float]] = []
        for images, batch_labels in batches:
            outputs = graph(images)
            for file, maps in zip(self.files.values(), outputs, strict=False):
                file.append(maps)
            # As lists: small tensors kept between large freed ones would fragment the heap.
            labels += batch_labels.tolist()
            scores += outputs[-1].tolist() if logits else []
        self.labels = torch.tensor(labels)
        self.logits = torch.tensor(scores)
