"""What the conversions need to know and do about an ONNX graph.

Each edits a clone. A clone shares its tensors, types and attributes, so those are replaced, never changed.
"""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, TopologicalSortPass


def name_of(value: ir.Value | None) -> str:
    return (value and value.name) or ""


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    return value.const_value.numpy() if value and value.is_initializer() and value.const_value else None


def named_values(graph: ir.Graph) -> dict[str, ir.Value]:
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)


def float_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """Every float32 value that is not a constant."""
    values = named_values(graph).items()
    return {name: v for name, v in values if v.dtype == ir.DataType.FLOAT and not v.is_initializer()}


def reroute(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    for node, index in uses:
        node.replace_input_with(index, value)


def replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value, dtype: ir.DataType) -> None:
    """The output keeps its name, by which it crosses cuts."""
    new.name, new.shape, new.type = old.name, old.shape, ir.TensorType(dtype)
    graph.outputs[graph.outputs.index(old)] = new


def tidied(model: ir.Model) -> ir.Model:
    """Sorts nodes, renames inner values whose names clash, and drops what nothing reads."""
    ir.passes.Sequential(TopologicalSortPass(), NameFixPass(), RemoveUnusedNodesPass())(model)
    for value in named_values(model.graph).values():
        if not (value.is_graph_input() or value.is_graph_output()):
            value.type = value.shape = None  # edits leave them out of date, and engines infer them
    return model
