"""The networks that run in front of the trunk."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rac_calibration.graph.operations import Graph
from rac_calibration.graph.trunk import Trunk
from rac_runtime import Preprocessing
from rac_training.loop import suits_channels_last
from rac_training.models.normalise import Normalise

MIN_SIDE = 8
_LANES = 8  # CPU engines work on this many maps at once
_LAST_SIDE = 4
_LEAST_DEPTH = 0.1  # of the MACs: a ViT's one convolution knows too little to copy


class Shrink(nn.Module):
    """NHWC pixels scaled so that the shorter side is at most `side`, with operations that TensorRT has."""

    def __init__(self, shape: Sequence[int], side: int) -> None:
        super().__init__()
        scale = min(1.0, side / min(shape[:2]))
        self.size = (round(shape[0] * scale), round(shape[1] * scale))
        self._pool = int(1 / scale)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:3] == self.size:
            return images
        pixels = F.avg_pool2d(images.float().permute(0, 3, 1, 2), self._pool)
        if pixels.shape[2:] != self.size:
            pixels = F.interpolate(pixels, self.size, mode="bilinear")
        return pixels.permute(0, 2, 3, 1)


class SmallNet(nn.Module):
    """From uint8 images to logits. Training augments between the two halves, where images are small."""

    def __init__(self, shrink: Shrink, body: nn.Module) -> None:
        super().__init__()
        self.shrink, self.body = shrink, body

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.body(self.shrink(images))
        return logits

    def macs(self, image: Tensor) -> float:
        """`image` is a batch of one."""
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            self.eval()(image)
        return float(counter.get_total_flops()) / 2


class Mirrored(nn.Module):
    """A second opinion that needs no training: the same net on the mirrored image."""

    def __init__(self, net: SmallNet) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net.body(self.net.shrink(images).float().flip(2))
        return logits


def _layer(before: int, after: int, pool: bool = False) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    if before >= _LANES:
        nn.init.dirac_(convolution.weight[:before])  # maps pass straight through at first
    norm = nn.BatchNorm2d(after, momentum=0.2)
    norm.weight.requires_grad_(False)
    return [convolution, *([nn.MaxPool2d(2)] if pool else []), norm, nn.ReLU(inplace=True)]


def _stem(preprocessing: Preprocessing, maps: int) -> list[nn.Module]:
    return [Normalise(preprocessing), *_layer(len(preprocessing.mean), maps, pool=True)]


def shallow_net(preprocessing: Preprocessing, side: int, macs: float, classes: int) -> SmallNet:
    """A plain net of about `macs`, whose maps double each time that their size halves."""
    shrink = Shrink(preprocessing.shape, side)
    blocks = max(1, round(math.log2(min(shrink.size) / 2 / _LAST_SIDE)))
    # The layer after the stem has 9 * width^2 MACs at a quarter of the pixels; a block has three times that.
    width = math.sqrt(macs / (9 * math.prod(shrink.size) / 4 * (1.3 + 3 * blocks)))
    widths = [max(1, round(width * 2**block / _LANES)) * _LANES for block in range(blocks + 1)]
    layers = [*_stem(preprocessing, widths[0]), *_layer(widths[0], widths[0])]
    for before, after in pairwise(widths):
        layers += [*_layer(before, after, pool=True), *_layer(after, after)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return SmallNet(shrink, nn.Sequential(*layers, *head))


def two_convolution_net(preprocessing: Preprocessing, outputs: int) -> SmallNet:
    """The shape of a filter or a specialist."""
    shrink = Shrink(preprocessing.shape, 32)
    pool = max(1, min(shrink.size) // 4 // _LAST_SIDE)
    cells = math.prod(size // 4 // pool for size in shrink.size)
    head = nn.AvgPool2d(pool), nn.Flatten(), nn.Linear(48 * cells, outputs)
    return SmallNet(shrink, nn.Sequential(*_stem(preprocessing, 24), *_layer(24, 48, pool=True), *head))


class ShrunkTrunk(nn.Module):
    """A trainable copy of the trunk's layers, with a new head on its features or the mean of each map."""

    def __init__(self, graph: Graph, sample: Tensor, classes: int) -> None:
        super().__init__()
        constants = graph.constants
        layers = (node for node in graph.nodes if node.kind in ("conv2d", "linear"))
        tuned = {name: constants[name] for node in layers for name in node.refs if name in constants}
        fast = suits_channels_last(tuned.values())
        for name, tensor in tuned.items():
            layout = torch.channels_last if fast and tensor.ndim == 4 else torch.contiguous_format
            tuned[name] = tensor.clone(memory_format=layout)
        self.graph, self._tuned_names = Graph(graph.structure, constants | tuned), list(tuned)
        maps = graph(sample)[0].shape[1]
        self.norm = nn.BatchNorm1d(maps, affine=False)
        self.head = nn.Linear(maps, classes)

    @property
    def tuned(self) -> list[Tensor]:
        """Looked up each time, since a move to another device replaces the graph's tensors."""
        return list(map(self.graph.get_buffer, self._tuned_names))

    def forward(self, pixels: Tensor) -> Tensor:
        (features,) = self.graph(pixels)
        logits: Tensor = self.head(self.norm(features.mean((2, 3)) if features.ndim == 4 else features))
        return logits


def low_resolution_net(trunk: Trunk, side: int, classes: int) -> SmallNet | None:
    """The deepest part of the trunk that runs on smaller images, if enough of it does."""
    shrink = Shrink(trunk.images.shape, side)
    sample = shrink(*trunk.graph.example_inputs(1))
    deep = [layer for layer in reversed(trunk.layers.values()) if layer.cost >= _LEAST_DEPTH]
    for graph in chain(_up_to_the_classifier(trunk), (trunk.tapped([layer], False) for layer in deep)):
        try:
            if len(graph(sample)[0]) == 1:
                return SmallNet(shrink, ShrunkTrunk(graph, sample, classes))
        except RuntimeError:  # a map has shrunk to nothing, or an operation has its size built in
            continue
    return None


def _up_to_the_classifier(trunk: Trunk) -> Iterator[Graph]:
    """Where linear layers work on maps, as ConvNeXt's do, the last convolution is not the last feature."""
    nodes, specs = trunk.graph.nodes, trunk.graph.structure.specs
    ranks = {
        i: len(specs[n.name].shape) for i, n in enumerate(nodes) if n.kind == "linear" and n.name in specs
    }
    classifier = next((position for position, rank in ranks.items() if rank == 1), None)
    if classifier and 3 in ranks.values():
        yield trunk.graph.section(0, classifier, nodes[classifier].refs[:1])


def parameter_count(net: nn.Module) -> int:
    return sum(tensor.numel() for tensor in net.state_dict().values() if tensor.is_floating_point())
