"""Adaptive max pooling in operations that ONNX has. The exporter writes only grids that divide the maps."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from rac_calibration.graph.operations import Graph, Node, Ref

_KINDS = ("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")


def with_fixed_windows(graph: Graph) -> Graph:
    """Lays each pool's uneven, overlapping windows side by side, where a plain max pool can take them."""
    if not any(node.kind in _KINDS for node in graph.nodes):
        return graph
    values, constants, nodes = graph.values(*graph.example_inputs(1)), graph.constants, []
    for node in graph.nodes:
        if node.kind not in _KINDS or node.item != 0:
            nodes.append(node)
            continue
        source, kernel = node.refs[0], []
        before, after = values[source].shape, values[node.name].shape
        for axis in range(len(before))[-1 - _KINDS.index(node.kind) :]:
            windows = _windows(before[axis], after[axis])
            kernel.append(windows.shape[1])
            if before[axis] % after[axis]:
                spread, order = f"{node.name}_spread{axis}", f"{node.name}_order{axis}"
                nodes.append(Node(spread, "index_select.default", [Ref(source), axis, Ref(order)]))
                source, constants[order] = spread, windows.flatten()
        nodes.append(Node(node.name, f"max_pool{len(kernel)}d.default", [Ref(source), [*kernel], [*kernel]]))
    return Graph(replace(graph.structure, nodes=nodes), constants)


def _windows(size: int, cells: int) -> Tensor:
    """The positions that each cell reads, as [cells, longest]. A shorter window repeats its last one."""
    spans = [(cell * size // cells, math.ceil((cell + 1) * size / cells)) for cell in range(cells)]
    longest = max(stop - start for start, stop in spans)
    return torch.stack([(start + torch.arange(longest)).clamp_max(stop - 1) for start, stop in spans])
