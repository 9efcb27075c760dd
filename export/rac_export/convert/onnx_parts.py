"""One part as an ONNX model with a dynamic batch."""

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from rac_calibration.graph.capture import onnx_program
from rac_calibration.graph.operations import Graph
from rac_export.convert.simplify import simplified

_IR_VERSION = 8  # the one that came with our opset, which every later reader accepts


def to_onnx(name: str, graph: Graph) -> ir.Model:
    """In FP32, with the types and shapes of inner values, which the narrower precisions need."""
    model: ir.Model = onnx_program(simplified(graph), f"part {name}").model
    model.ir_version = _IR_VERSION
    # The exporter's notes hold stack traces with paths from this machine.
    ClearMetadataAndDocStringPass()(model)
    # One name for the batch, so that TensorRT knows that all inputs share it.
    symbols = {value.shape[0] for value in model.graph.inputs if value.shape and value.shape.is_dynamic(0)}
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.metadata_props.clear()  # the pass leaves these
        if value.shape:
            value.shape = ir.Shape("batch" if size in symbols else size for size in value.shape)
    return model
