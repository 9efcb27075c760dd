"""FP16 up to a part's last weights. What follows them, such as a softmax, stays in FP32."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rac_export.convert.precision.editing import float_values, rebuilt, renamed
from rac_export.convert.precision.survey import Range
from rac_runtime import RacError

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 2  # for images unlike those surveyed


def check_range(part: str, model: onnx.ModelProto, ranges: Mapping[str, Range]) -> None:
    weights = (numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == TensorProto.FLOAT)
    sizes = [float(np.abs(w[np.isfinite(w)]).max(initial=0)) for w in weights]
    largest = max([*sizes, *(seen.largest for seen in ranges.values())])
    if largest * _HEADROOM > _LARGEST:
        raise RacError(
            f"fp16 would overflow in part {part}: values reach {largest:,.0f}, "
            f"and with room for other images it holds {_LARGEST / _HEADROOM:,.0f}. Choose fp32 or int8"
        )


def to_half(model: onnx.ModelProto, maps: Collection[str]) -> onnx.ModelProto:
    graph, floats = model.graph, float_values(model.graph)
    needed, halved = set(maps), []
    for node in reversed(graph.node):
        halved.append(node.op_type in _WEIGHTED or not needed.isdisjoint(node.output))
        needed.update(node.input if halved[-1] else ())
    constants = {
        tensor.name: numpy_helper.from_array(_half(tensor), f"{tensor.name}.half")
        for tensor in graph.initializer
        if tensor.data_type == TensorProto.FLOAT
    }
    half_names = {name: f"{name}.half" for name in (*constants, *floats) if name not in maps}
    nodes = [
        helper.make_node("Cast", [value.name], [half_names[value.name]], to=TensorProto.FLOAT16)
        for value in graph.input
        if value.name in half_names.keys() & needed
    ]
    read_in_full = {value.name for value in graph.output}
    read_in_full.update(
        n for node, half in zip(graph.node, reversed(halved), strict=True) if not half for n in node.input
    )
    for node, half in zip(graph.node, reversed(halved), strict=True):
        if not half:
            nodes.append(node)
            continue
        copy = renamed(node, half_names, half_names)
        if node.op_type == "Resize":
            copy.input[1:] = node.input[1:]  # its scales are FP32 whatever it scales
        for attribute in copy.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16
            elif attribute.t.data_type == TensorProto.FLOAT:
                attribute.t.CopyFrom(numpy_helper.from_array(_half(attribute.t)))
        if node.op_type == "Pad" and node.input[0] in floats:  # TensorRT 10 can fill only with FP32
            before, after = (f"{node.output[0]}.{side}" for side in ("unpadded", "padded"))
            nodes.append(helper.make_node("Cast", [copy.input[0]], [before], to=TensorProto.FLOAT))
            nodes.append(renamed(node, {node.input[0]: before}, {node.output[0]: after}))
            copy = helper.make_node("Cast", [after], copy.output, to=TensorProto.FLOAT16)
        nodes.append(copy)
        for name in half_names.keys() & read_in_full & set(node.output):
            nodes.append(helper.make_node("Cast", [half_names[name]], [name], to=TensorProto.FLOAT))
    return rebuilt(model, nodes, constants.values(), dict.fromkeys(maps, TensorProto.FLOAT16))


def _half(tensor: TensorProto) -> np.ndarray:
    values = numpy_helper.to_array(tensor)
    if values.size == 1 and 0 < abs(values.item()) < _SMALLEST:  # an epsilon that guards a division
        values = np.sign(values) * _SMALLEST
    return np.asarray(values, np.float16)
