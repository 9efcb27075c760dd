"""One part as an ONNX file with a dynamic batch."""

import onnx

from rac_calibration.graph.capture import onnx_program
from rac_calibration.graph.operations import Graph
from rac_export.convert.simplify import simplified

_IR_VERSION = 8  # the one that came with our opset, which every later reader accepts


def to_onnx(name: str, graph: Graph) -> onnx.ModelProto:
    proto: onnx.ModelProto = onnx_program(simplified(graph), f"part {name}").model_proto
    proto.ir_version = _IR_VERSION
    content = proto.graph
    values = (*content.input, *content.output, *content.value_info)
    # One name for the batch, so that TensorRT knows that all inputs share it.
    symbols = {value.type.tensor_type.shape.dim[0].dim_param for value in content.input}
    for dimension in (d for value in values for d in value.type.tensor_type.shape.dim):
        if dimension.dim_param and dimension.dim_param in symbols:
            dimension.dim_param = "batch"
    # The exporter's notes hold stack traces with paths from this machine.
    for item in (content, *content.node, *content.initializer, *values):
        del item.metadata_props[:]
    return proto
