"""INT8 as pairs of QuantizeLinear and DequantizeLinear, with symmetric per-channel weights.

TensorRT wants signed values with no offset, quantised only where a layer reads them. ONNX Runtime's CPU
kernels want unsigned ones, quantised after every layer too. Both forms clip at the same values.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from rac_export.convert.precision.editing import float_values, rebuilt, renamed
from rac_export.convert.precision.survey import Range

_STEPS = 127
_UNSIGNED_STEPS = 255
# AVX2 adds two products in 16 bits. Inputs near 0 rarely overflow that, but those offset by 128 would.
_STEPS_BESIDE_AN_OFFSET = 63
_SMALL_HEAD = 1 << 18  # below this, a linear layer stays exact and costs little
_KEEPS_VALUES = ("MaxPool", "Slice")
_KEEPS_OFFSET = ("AveragePool", "Resize", "Reshape", "Transpose", "Split")
_FUSED = ("Relu", "Clip")
# OpenVINO pools other numbers of 8-bit maps ten times slower, so those are quantised after the pooling.
# ONNX Runtime moves that back by itself.
_POOLED_AT_ONCE = 32
_SMALLEST_WEIGHT = 1e-8
_LARGEST_BIAS = 2.0**30


class Grid(NamedTuple):
    limit: float
    signed: bool

    def scale(self, on_cpu: bool) -> np.float32:
        return np.float32(self.limit / (_UNSIGNED_STEPS if on_cpu and not self.signed else _STEPS))

    @classmethod
    def for_model(
        cls,
        model: onnx.ModelProto,
        ranges: Mapping[str, Range],
        signed: Collection[str],
        given: Mapping[str, "Grid"],
    ) -> dict[str, "Grid"]:
        grids = {value.name: given[value.name] for value in model.graph.input if value.name in given}
        for node in model.graph.node:
            for name in ranges.keys() & set(node.output):
                kept = grids.get(node.input[0]) if node.op_type in _KEEPS_VALUES else None
                steps = _STEPS if name in signed else _UNSIGNED_STEPS
                grids[name] = kept or cls(ranges[name].best_limit(steps), name in signed)
        return grids


def signed_tensors(
    models: Sequence[onnx.ModelProto], ranges: Sequence[Mapping[str, Range]], maps: Collection[str]
) -> list[set[str]]:
    """For each part: those that go below 0, and all that are concatenated with one, across cuts too.

    OpenVINO gives wrong values where it joins 8-bit maps with and without an offset.
    """

    def key(part: int, name: str) -> tuple[int | None, str]:
        return None if name in maps else part, name

    signed = {key(i, name) for i, seen in enumerate(ranges) for name in seen if seen[name].low < 0}
    alike = [
        {key(i, name) for name in (*node.input[: None if node.op_type == "Concat" else 1], *node.output)}
        for i, model in enumerate(models)
        for node in model.graph.node
        if node.op_type in ("Concat", *_KEEPS_VALUES, *_KEEPS_OFFSET)
    ]
    while mixed := [group for group in alike if group & signed and group - signed]:
        signed.update(*mixed)
    return [{name for name in seen if key(i, name) in signed} for i, seen in enumerate(ranges)]


def quantised_tensors(model: onnx.ModelProto, maps: Collection[str], on_cpu: bool) -> set[str]:
    graph, ranks = model.graph, float_values(model.graph)
    layers, filters = _layers(graph), {t.name: t.dims[0] for t in graph.initializer if t.dims}
    chosen = {node.input[0] for node in layers} | (ranks.keys() & set(maps))
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def past(name: str, kinds: Collection[str]) -> str:
        alone = len(readers[name]) == 1 and name not in maps
        return str(readers[name][0].output[0]) if alone and readers[name][0].op_type in kinds else name

    for node in graph.node if on_cpu else ():
        if node.op_type == "Conv" and node in layers:
            ragged = filters[node.input[1]] % _POOLED_AT_ONCE
            chosen.add(past(past(node.output[0], _FUSED), ["MaxPool"] if ragged else []))
        elif node.op_type == "Add" and all(ranks.get(name) == 4 for name in node.input):
            chosen.update([*node.input, past(node.output[0], _FUSED)])
        elif node.op_type in _KEEPS_VALUES and node.input[0] in chosen:
            chosen.add(node.output[0])
    return chosen - {value.name for value in graph.output if value.name not in maps}


def to_int8(
    model: onnx.ModelProto, maps: Collection[str], grids: Mapping[str, Grid], on_cpu: bool
) -> onnx.ModelProto:
    graph, chosen = model.graph, quantised_tensors(model, maps, on_cpu)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    widths = {name: shape[3].dim_value for name, shape in shapes.items() if len(shape) == 4}
    layers = {node.output[0] for node in _layers(graph)}
    nodes: list[onnx.NodeProto] = []
    constants: list[TensorProto] = []

    def constant(name: str, values: NDArray[Any]) -> str:
        constants.append(numpy_helper.from_array(values, name))
        return name

    def grid_of(name: str) -> list[str]:
        zero = np.array(128 * grids[name].signed, np.uint8) if on_cpu else np.array(0, np.int8)
        return [
            constant(f"{name}.scale", np.array(grids[name].scale(on_cpu))),
            constant(f"{name}.zero", zero),
        ]

    def restored(name: str, integers: NDArray[Any], scales: NDArray[np.float32], axis: int) -> str:
        inputs = [constant(f"{name}.integers", integers), constant(f"{name}.scale", scales)]
        inputs.append(constant(f"{name}.zero", np.zeros(len(scales), integers.dtype)))
        nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=axis))
        return name

    # A quantised tensor keeps its name, so that it crosses cuts as it is.
    read_as, made_as = ({name: f"{name}.{form}" for name in chosen} for form in ("restored", "exact"))
    for name in (value.name for value in graph.input if value.name in chosen):
        nodes.append(helper.make_node("DequantizeLinear", [name, *grid_of(name)], [read_as[name]]))
    for node in graph.node:
        copy = renamed(node, read_as, made_as)
        if node.output[0] in layers:
            grid, name = grids[node.input[0]], node.output[0]
            weight, *bias = (numpy_helper.to_array(weights[n]) for n in node.input[1:] if n)
            axis = _output_axis(node)
            steps = _STEPS_BESIDE_AN_OFFSET if on_cpu and grid.signed else _STEPS
            integers, scales = _per_channel(weight, axis, steps, np.abs(sum(bias)) / grid.scale(on_cpu))
            copy.input[1] = restored(f"{name}.weight", integers, scales, axis)
            if bias and on_cpu:  # TensorRT refuses an integer bias
                bias_scales = scales * grid.scale(on_cpu)
                integers = np.rint(bias[0] / bias_scales).astype(np.int32)
                copy.input[2] = restored(f"{name}.bias", integers, bias_scales, 0)
        elif (
            on_cpu
            and node.op_type in ("Mul", "Add")
            and (row := _as_a_row(node, weights, widths)) is not None
        ):
            copy.input[1] = constant(f"{node.output[0]}.row", row)
        nodes.append(copy)
        for name in chosen.intersection(node.output):
            nodes.append(helper.make_node("QuantizeLinear", [made_as[name], *grid_of(name)], [name]))
            if any(name in reader.input for reader in graph.node):
                nodes.append(helper.make_node("DequantizeLinear", [name, *grid_of(name)], [read_as[name]]))
    return rebuilt(
        model, nodes, constants, dict.fromkeys(maps, TensorProto.UINT8 if on_cpu else TensorProto.INT8)
    )


def _layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those with constant weights that are worth quantising."""
    sizes = {tensor.name: np.prod(tensor.dims) for tensor in graph.initializer}
    return [
        node
        for node in graph.node
        if node.op_type in ("Conv", "Gemm")
        and all(name in sizes for name in node.input[1:] if name)
        and (node.op_type == "Conv" or sizes[node.input[1]] >= _SMALL_HEAD)
    ]


def _as_a_row(
    node: onnx.NodeProto, constants: Mapping[str, TensorProto], widths: Mapping[str, int]
) -> NDArray[np.float32] | None:
    """Normalisation's constant, repeated. With channels last, the engine would loop over three at a time."""
    constant, width = constants.get(node.input[1]), widths.get(node.output[0])
    if constant is None or list(constant.dims) != [1, 3, 1, 1] or not width:
        return None
    return numpy_helper.to_array(constant).repeat(width, 3)


def _output_axis(layer: onnx.NodeProto) -> int:
    transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    return 0 if layer.op_type == "Conv" or transposed else 1


def _per_channel(
    weight: NDArray[np.float32], axis: int, steps: int, bias_in_input_steps: NDArray[Any]
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    others = tuple(i for i in range(weight.ndim) if i != axis)
    scales = np.maximum(np.abs(weight).max(others), _SMALLEST_WEIGHT) / steps
    # A channel whose weights have died away must still fit its bias in 32 bits.
    scales = np.maximum(scales, bias_in_input_steps / _LARGEST_BIAS).astype(np.float32)
    exact = np.moveaxis(weight / np.expand_dims(scales, others), axis, 0)
    # A kernel's taps see much the same value, so errors that cancel there barely reach the output.
    taps = math.prod(exact.shape[2:])
    kernels = exact.reshape(-1, taps if taps > 1 else exact[0].size)
    integers = balanced_rounding(kernels).clip(-steps, steps).reshape(exact.shape)
    return np.moveaxis(integers, 0, axis).astype(np.int8), scales


def balanced_rounding(rows: NDArray[Any]) -> NDArray[Any]:
    """Each value up or down, so that a row keeps its sum, with the least squared error that allows."""
    below = np.floor(rows)
    fractions = rows - below
    ranks = np.argsort(np.argsort(-fractions, axis=1, kind="stable"), axis=1, kind="stable")
    return np.asarray(below + (ranks < np.rint(fractions.sum(1, keepdims=True))))
