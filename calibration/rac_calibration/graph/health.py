"""Carries a value that is not a number past the layers in which engines lose it.

PyTorch's ReLU and max pool keep NaN, but those of engines, and any 8-bit layer, may turn it into a number.
So each operation that can make one also feeds a health value, 0 or NaN, that is added to the logits.
"""

import math
from collections.abc import Collection

from msgspec.structs import replace

from rac_calibration.graph.operations import Graph, Node, Ref
from rac_runtime.format.plan import TensorSpec

_PREFIX = "health_"
_PARTIAL = frozenset("sqrt rsqrt log log1p log2 log10 exp reciprocal acos asin atanh".split())


def is_health(name: str) -> bool:
    return name.startswith(_PREFIX)


def guarded(graph: Graph) -> Graph:
    """For a graph whose one output is logits."""
    nodes, specs, constants = list[Node](), dict(graph.structure.specs), graph.constants
    health = None
    for node in graph.nodes:
        nodes.append(node)
        if node.name in specs and node is not graph.nodes[-1] and _may_fail(node, constants):
            flat, mean, own, total = (
                f"{_PREFIX}{step}{len(nodes)}" for step in ("flat", "mean", "own", "total")
            )
            nodes += [
                Node(flat, "reshape.default", [Ref(node.name), [-1, math.prod(specs[node.name].shape)]]),
                Node(mean, "mean.dim", [Ref(flat), [1], True]),
                Node(own, "mul.Tensor", [Ref(mean), 0.0]),
                *([Node(total, "add.Tensor", [Ref(health), Ref(own)])] if health else []),
            ]
            health = nodes[-1].name
            specs[health] = TensorSpec((1,))
    return with_health(Graph(replace(graph.structure, nodes=nodes, specs=specs), constants), health)


def with_health(graph: Graph, health: str | None) -> Graph:
    """`health` is added to the logits, and becomes an input unless the graph makes it."""
    if health is None:
        return graph
    structure, (output,) = graph.structure, graph.structure.outputs
    *nodes, last = graph.nodes
    plain = replace(last, name=f"unguarded_{output}")
    return Graph(
        replace(
            structure,
            inputs=structure.inputs + [health] * (health not in structure.specs),
            nodes=[*nodes, plain, Node(output, "add.Tensor", [Ref(plain.name), Ref(health)])],
            specs=structure.specs | {plain.name: structure.specs[output], health: TensorSpec((1,))},
        ),
        graph.constants,
    )


def _may_fail(node: Node, constants: Collection[str]) -> bool:
    second = node.args[1] if len(node.args) > 1 else None
    if node.kind == "div":
        return isinstance(second, Ref) and second.name not in constants
    if node.kind == "pow":
        return not (isinstance(second, int | float) and second >= 0 and second % 1 == 0)
    return node.kind in _PARTIAL
