"""Rewrites that leave a graph's results alone and let engines fuse more of it."""

from collections import Counter

import torch
from msgspec.structs import replace

from rac_calibration.graph.capture import BATCH_NORM, fold_batch_norms
from rac_calibration.graph.operations import Graph, Node, Ref

_AS_ZERO = 1e-8


def simplified(graph: Graph) -> Graph:
    constants = dict(graph.constants)
    readers = Counter([*graph.structure.outputs, *(name for node in graph.nodes for name in node.refs)])
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        pool = nodes.get(node.refs[0]) if node.refs else None
        if node.kind == "adaptive_avg_pool2d" and node.args[1] == [1, 1]:
            # On channels-last maps the exporter would add a gather of every element.
            node = Node(node.name, "mean.dim", [node.args[0], [2, 3], True])
        elif (
            node.kind in ("add", "sub")
            and isinstance(tiny := node.args[1], float)
            and 0 < abs(tiny) <= _AS_ZERO
        ):
            # The exporter would drop this epsilon as a scalar, and a division by 0 would follow.
            constants[f"{node.name}_epsilon"] = torch.tensor([tiny])
            node = replace(node, op=f"{node.kind}.Tensor", args=[node.args[0], Ref(f"{node.name}_epsilon")])
        elif pool and pool.kind == "max_pool2d" and readers[pool.name] == 1 and _keeps_order(node, graph):
            # Ahead of the pooling it merges into the convolution, and costs nothing.
            del nodes[pool.name]
            nodes[pool.name] = replace(node, name=pool.name, args=[pool.args[0], *node.args[1:]])
            node = replace(pool, name=node.name, args=[Ref(pool.name), *pool.args[1:]])
        nodes[node.name] = node
    return fold_batch_norms(Graph(replace(graph.structure, nodes=list(nodes.values())), constants))


def _keeps_order(node: Node, graph: Graph) -> bool:
    if node.kind == BATCH_NORM:
        gain = node.args[1]
        return not isinstance(gain, Ref) or bool((graph.constants[gain.name] > 0).all())
    return node.kind == "relu"
