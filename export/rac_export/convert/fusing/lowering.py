"""A part in as few GPU launches as PyTorch allows, with every map in the plan's own NCHW layout."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from rac_calibration.graph.capture import BATCH_NORM
from rac_calibration.graph.operations import Graph, Node, Ref
from rac_export.convert.fusing.source import can_fuse
from rac_export.convert.simplify import simplified
from rac_runtime.format.plan import IMAGES

_PIXEL_WORK = frozenset("_to_copy permute flip slice cat sum mul div add sub".split())
# Each warp of a kernel repeats its reductions, so one that has them should fit in one warp.
_MOST_DECIDED = 32


class Piece(NamedTuple):
    graph: Graph
    fused: bool
    """Whether it runs as one generated kernel."""


def lowered(graph: Graph) -> list[Piece]:
    """The work on pixels, the layers and the gate, of which a part may lack any."""
    graph = _with_fused_convolutions(_without_norms(simplified(graph)))
    start, stop = _end_of_pixel_work(graph), _start_of_gate(graph)
    bounds = ((0, start, True), (start, stop, False), (stop, len(graph.nodes), True))
    return [Piece(graph.section(a, b, _live(graph, a, b)), fused) for a, b, fused in bounds if a < b]


def _live(graph: Graph, start: int, stop: int) -> list[str]:
    needed = {*graph.structure.outputs, *(name for node in graph.nodes[stop:] for name in node.refs)}
    return [node.name for node in graph.nodes[start:stop] if node.name in needed]


def _end_of_pixel_work(graph: Graph) -> int:
    if graph.structure.inputs[0] != IMAGES:
        return 0
    leading = list(takewhile(lambda node: node.kind in _PIXEL_WORK and can_fuse(node), graph.nodes))
    for stop in range(len(leading), 0, -1):
        first, *others = _live(graph, 0, stop)
        if not others and first in graph.structure.specs:
            return stop
    return 0


def _start_of_gate(graph: Graph) -> int:
    (output, *others), specs, end = graph.structure.outputs, graph.structure.specs, len(graph.nodes)
    if others or specs[output].shape > (_MOST_DECIDED,):
        return end
    for start in range(end - len(list(takewhile(can_fuse, reversed(graph.nodes)))), end - 1):
        inputs = graph.section(start, end, [output]).structure.inputs
        if all(len(specs[n].shape) == 1 if n in specs else n in graph.structure.inputs for n in inputs):
            return start
    return end


def _sole_readers(graph: Graph) -> dict[str, Node]:
    readers = Counter([*graph.structure.outputs, *(name for node in graph.nodes for name in node.refs)])
    return {name: node for node in graph.nodes for name in node.refs if readers[name] == 1}


def _without_norms(graph: Graph) -> Graph:
    """A BatchNorm that follows no convolution joins the linear layer after it, or is one multiply-add."""
    constants, reader, nodes = (
        graph.constants,
        _sole_readers(graph),
        {node.name: node for node in graph.nodes},
    )

    def value(argument: object, absent: float) -> Any:
        return constants[argument.name].double() if isinstance(argument, Ref) else absent

    def constant(name: str, tensor: torch.Tensor) -> Ref:
        constants[name] = tensor.float()
        return Ref(name)

    for norm in graph.nodes:
        if norm.kind != BATCH_NORM or norm.name not in graph.structure.specs:
            continue
        source, gain, offset, mean, variance, _, epsilon = norm.args
        scale = value(gain, 1) / (value(variance, 1) + epsilon).sqrt()
        shift = value(offset, 0) - value(mean, 0) * scale
        layer, axes = reader.get(norm.name), len(graph.structure.specs[norm.name].shape)
        if layer and layer.kind == "linear" and axes == 1 and set(layer.refs[1:]) <= constants.keys():
            weight, bias = (value(argument, 0) for argument in [*layer.args, None][1:3])
            folded = {"weight": weight * scale, "bias": bias + weight @ shift}
            arguments = [constant(f"{norm.name}_{role}", tensor) for role, tensor in folded.items()]
            nodes[layer.name] = replace(layer, args=[source, *arguments])
            del nodes[norm.name]
        else:
            shift, scale = (
                constant(f"{norm.name}_{role}", tensor.view(-1, *[1] * (axes - 1)))
                for role, tensor in (("shift", shift), ("scale", scale))
            )
            nodes[norm.name] = Node(norm.name, "addcmul.default", [shift, source, scale])
    return Graph(replace(graph.structure, nodes=list(nodes.values())), constants)


def _with_fused_convolutions(graph: Graph) -> Graph:
    """cuDNN adds a convolution's bias and shortcut, and applies its ReLU, in the same launch."""
    reader, nodes, specs = (
        _sole_readers(graph),
        {node.name: node for node in graph.nodes},
        graph.structure.specs,
    )
    for layer, arguments in _dense_convolutions(graph):
        after, op = reader.get(layer.name), "cudnn_convolution_relu.default"
        merged, shortcut = [layer], list[Any]()
        if after and after.op == "add.Tensor" and not after.kwargs and after.name in nodes:
            others = [name for name in after.refs if name != layer.name]
            if len(others) == 1 and others[0] in specs and specs[others[0]] == specs.get(layer.name):
                merged.append(after)
                after, op = reader.get(after.name), "cudnn_convolution_add_relu.default"
                shortcut = [Ref(others[0]), 1.0]
        if after and after.kind == "relu":
            nodes[after.name] = Node(after.name, op, [*arguments[:2], *shortcut, *arguments[2:]])
            for node in merged:
                del nodes[node.name]
    return Graph(replace(graph.structure, nodes=list(nodes.values())), graph.constants)


def _dense_convolutions(graph: Graph) -> Iterator[tuple[Node, list[Any]]]:
    """With all seven arguments. PyTorch has a better kernel of its own for depthwise ones."""
    defaults: list[Any] = [None, None, None, [1], [0], [1], 1]
    for node in graph.nodes:
        if node.op == "conv2d.default" and not node.kwargs:
            arguments: list[Any] = [*node.args, *defaults[len(node.args) :]]
            source, weight, bias, *pairs, groups = arguments
            if groups == 1 and bias is not None:
                yield node, [source, weight, bias, *((pair * 2)[:2] for pair in pairs), groups]
