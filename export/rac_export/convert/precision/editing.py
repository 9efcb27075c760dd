"""What both conversions need to know and do about an ONNX graph."""

from collections.abc import Collection, Iterable, Mapping

import onnx


def float_values(graph: onnx.GraphProto) -> dict[str, int]:
    """The rank of every float32 value that is not a constant."""
    constants = {tensor.name for tensor in graph.initializer}
    return {
        value.name: len(value.type.tensor_type.shape.dim)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT and value.name not in constants
    }


def renamed(node: onnx.NodeProto, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [inputs.get(name, name) for name in node.input]
    copy.output[:] = [outputs.get(name, name) for name in node.output]
    return copy


def rebuilt(
    model: onnx.ModelProto,
    nodes: Collection[onnx.NodeProto],
    constants: Iterable[onnx.TensorProto],
    retyped: Mapping[str, int],
) -> onnx.ModelProto:
    """A model with these nodes, the old and new constants that they read, and some ends of another type."""
    old, read = model.graph, {name for node in nodes for name in node.input}
    kept = {tensor.name: tensor for tensor in (*old.initializer, *constants) if tensor.name in read}
    graph = onnx.helper.make_graph(list(nodes), old.name, old.input, old.output, list(kept.values()))
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = retyped.get(value.name, value.type.tensor_type.elem_type)
    return onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
