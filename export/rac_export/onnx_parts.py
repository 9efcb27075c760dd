"""One part as an ONNX file with a dynamic batch."""

import onnx
import torch

from rac_calibration.capture import quiet_tracing, trace
from rac_calibration.graph import Graph
from rac_export.simplify import simplified
from rac_runtime import RacError
from rac_runtime.errors import require, summary

OPSET = 18  # TensorRT 10.3 reads up to 20
_IR_VERSION = 8  # the one that came with this opset, which every later reader accepts


def to_onnx(name: str, graph: Graph) -> onnx.ModelProto:
    require("onnxscript")
    graph = simplified(graph)
    structure = graph.structure
    batched = [i for i, tensor in enumerate(structure.inputs) if tensor in structure.specs]
    try:
        with quiet_tracing():
            program = torch.onnx.export(
                trace(graph, graph.example_inputs(2), batched),
                input_names=structure.inputs,
                output_names=structure.outputs,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise RacError(f"part {name} cannot be written as ONNX: {summary(cause)}") from error
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    proto.ir_version = _IR_VERSION
    content = proto.graph
    values = (*content.input, *content.output, *content.value_info)
    # One name for the batch, so that TensorRT knows that all inputs share it.
    symbols = {content.input[i].type.tensor_type.shape.dim[0].dim_param for i in batched}
    for dimension in (d for value in values for d in value.type.tensor_type.shape.dim):
        if dimension.dim_param and dimension.dim_param in symbols:
            dimension.dim_param = "batch"
    # The exporter's notes hold stack traces with paths from this machine.
    for item in (content, *content.node, *content.initializer, *values):
        del item.metadata_props[:]
    return proto
