"""Runs a graph over stored images."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from rac_calibration.graph.operations import Graph
from rac_training.data.stored_images import StoredImages

_PIXELS_PER_BATCH = 32 * 64 * 64
_MAX_BATCH = 32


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
