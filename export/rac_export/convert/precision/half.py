"""FP16 up to a part's last weights. What follows them, such as a softmax, stays in FP32."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rac_export.convert.editing import constant_of, float_values, replace_output, reroute, tidied
from rac_export.convert.precision.survey import Range
from rac_runtime import RacError

_FULL, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
_FULL_SETTINGS = ("Resize", "Pad")  # the scales and the fill are FP32 whatever they apply to
_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 2  # for images unlike those surveyed


def check_range(part: str, model: ir.Model, ranges: Mapping[str, Range]) -> None:
    sizes = [float(np.abs(w[np.isfinite(w)]).max(initial=0)) for w in _float_constants(model.graph).values()]
    largest = max([*sizes, *(seen.largest for seen in ranges.values())])
    if largest * _HEADROOM > _LARGEST:
        raise RacError(
            f"fp16 would overflow in part {part}: values reach {largest:,.0f}, "
            f"and with room for other images it holds {_LARGEST / _HEADROOM:,.0f}. Choose fp32 or int8"
        )


def to_half(original: ir.Model, maps: Collection[str]) -> ir.Model:
    """A copy of an FP32 model with typed values. Of its inputs and outputs, only `maps` become FP16."""
    model = original.clone()
    graph, tape = model.graph, ir.tape.Tape(model.graph)
    floats, halved = float_values(graph), _up_to_last_weights(graph, maps)

    def read_type(node: ir.Node, index: int) -> ir.DataType:
        is_setting = index > 0 and node.op_type in _FULL_SETTINGS
        return _HALF if node in halved and not is_setting else _FULL

    # Each reader gets a value in its own type. `tidied` drops the conversions that find no reader.
    for value, weights in _float_constants(graph).items():
        readers = [use for use in value.uses() if read_type(*use) == _HALF]
        reroute(readers, tape.initializer(_half(weights), f"{value.name}.half"))
    for name, value in floats.items():
        is_half = name in maps or value.producer() in halved
        other = _FULL if is_half else _HALF
        readers = [use for use in value.uses() if read_type(*use) == other]
        cast = tape.op("Cast", [value], {"to": other})
        reroute(readers, cast)
        if name in maps:
            value.type = ir.TensorType(_HALF)
        elif is_half and value.is_graph_output():
            replace_output(graph, value, cast, _FULL)
    for node in [node for node in graph if node in halved]:
        _halve_attributes(node)
        if node.op_type == "Pad" and node.outputs[0].name in floats:
            _pad_in_full(graph, node)
    return tidied(model)


def _up_to_last_weights(graph: ir.Graph, maps: Collection[str]) -> set[ir.Node]:
    """The nodes that have weights or make a map, and all that they depend on."""
    nodes: set[ir.Node] = set()
    for node in reversed(graph):
        if node in nodes or node.op_type in _WEIGHTED or any(value.name in maps for value in node.outputs):
            nodes.update([node, *node.predecessors()])
    return nodes


def _halve_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name == "to" and attribute.value == _FULL:
            node.attributes.add(ir.AttrInt64(name, _HALF))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _FULL:
            node.attributes.add(ir.AttrTensor(name, _half(attribute.value.numpy())))


def _pad_in_full(graph: ir.Graph, pad: ir.Node) -> None:
    """TensorRT 10 can fill only with FP32."""
    tape = ir.tape.Tape()
    unpadded = tape.op("Cast", pad.inputs[:1], {"to": _FULL})
    padded = tape.op("Cast", [tape.op("Pad", [unpadded, *pad.inputs[1:]], pad.attributes)], {"to": _HALF})
    ir.convenience.replace_nodes_and_values(graph, pad, [pad], tape.nodes, pad.outputs, [padded])


def _float_constants(graph: ir.Graph) -> dict[ir.Value, NDArray[Any]]:
    arrays = {v: constant_of(v) for v in graph.initializers.values()}
    return {v: array for v, array in arrays.items() if array is not None and array.dtype == np.float32}


def _half(values: NDArray[Any]) -> ir.TensorProtocol:
    if values.size == 1 and 0 < abs(values.item()) < _SMALLEST:  # an epsilon that guards a division
        values = np.sign(values) * _SMALLEST
    return ir.tensor(np.asarray(values, np.float16))
