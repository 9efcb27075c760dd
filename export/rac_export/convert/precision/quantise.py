"""INT8 as pairs of QuantizeLinear and DequantizeLinear, with symmetric per-channel weights.

TensorRT wants signed values with no offset, quantised only where a layer reads them. ONNX Runtime's CPU
kernels want unsigned ones, quantised after every layer too. Both forms clip at the same values.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rac_export.convert.editing import (
    constant_of,
    float_values,
    name_of,
    named_values,
    replace_output,
    reroute,
    tidied,
)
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
        model: ir.Model,
        ranges: Mapping[str, Range],
        signed: Collection[str],
        given: Mapping[str, "Grid"],
    ) -> dict[str, "Grid"]:
        grids = {name: given[name] for name in map(name_of, model.graph.inputs) if name in given}
        for node in model.graph:
            for name in ranges.keys() & map(name_of, node.outputs):
                kept = grids.get(name_of(node.inputs[0])) if node.op_type in _KEEPS_VALUES else None
                steps = _STEPS if name in signed else _UNSIGNED_STEPS
                grids[name] = kept or cls(ranges[name].best_limit(steps), name in signed)
        return grids


def signed_tensors(
    models: Sequence[ir.Model], ranges: Sequence[Mapping[str, Range]], maps: Collection[str]
) -> list[set[str]]:
    """For each part: those that go below 0, and all that are concatenated with one, across cuts too.

    OpenVINO gives wrong values where it joins 8-bit maps with and without an offset.
    """

    def key(part: int, name: str) -> tuple[int | None, str]:
        return None if name in maps else part, name

    signed = {key(i, name) for i, seen in enumerate(ranges) for name in seen if seen[name].low < 0}
    alike = [
        {key(i, name_of(v)) for v in (*node.inputs[: None if node.op_type == "Concat" else 1], *node.outputs)}
        for i, model in enumerate(models)
        for node in model.graph
        if node.op_type in ("Concat", *_KEEPS_VALUES, *_KEEPS_OFFSET)
    ]
    while mixed := [group for group in alike if group & signed and group - signed]:
        signed.update(*mixed)
    return [{name for name in seen if key(i, name) in signed} for i, seen in enumerate(ranges)]


def quantised_tensors(graph: ir.Graph, maps: Collection[str], on_cpu: bool) -> dict[str, ir.Value]:
    floats, layers = float_values(graph), _layers(graph)
    chosen = {layer.inputs[0] for layer in layers} | {floats[name] for name in floats.keys() & maps}
    four_dimensional = {value for value in floats.values() if value.shape and len(value.shape) == 4}

    def past(value: ir.Value, kinds: Collection[str]) -> ir.Value:
        readers = [use.node for use in value.uses()]
        alone = len(readers) == 1 and value.name not in maps
        return readers[0].outputs[0] if alone and readers[0].op_type in kinds else value

    for node in graph if on_cpu else ():
        if node.op_type == "Conv" and node in layers:
            ragged = len(layers[node].weight) % _POOLED_AT_ONCE
            chosen.add(past(past(node.outputs[0], _FUSED), ["MaxPool"] if ragged else []))
        elif node.op_type == "Add" and four_dimensional.issuperset(node.inputs):
            chosen.update([*node.inputs, past(node.outputs[0], _FUSED)])
        elif node.op_type in _KEEPS_VALUES and node.inputs[0] in chosen:
            chosen.add(node.outputs[0])
    chosen -= {value for value in graph.outputs if value.name not in maps}
    return {name: value for name, value in named_values(graph).items() if value in chosen}


def to_int8(original: ir.Model, maps: Collection[str], grids: Mapping[str, Grid], on_cpu: bool) -> ir.Model:
    """A copy of an FP32 model with typed values, given a grid for each of its `quantised_tensors`.

    Of its inputs and outputs, only `maps` become 8-bit.
    """
    model = original.clone()
    graph, tape = model.graph, ir.tape.Tape(model.graph)
    chosen = quantised_tensors(graph, maps, on_cpu)
    for node in graph if on_cpu else ():
        if (row := _as_a_row(node)) is not None:
            node.replace_input_with(1, *_constants(tape, name_of(node.outputs[0]), row=row))
    for layer, parameters in _layers(graph).items():
        _quantise_layer(tape, layer, parameters, grids[name_of(layer.inputs[0])], on_cpu)
    dtype = ir.DataType.UINT8 if on_cpu else ir.DataType.INT8
    for name, value in chosen.items():
        zero = np.array(128 if on_cpu and grids[name].signed else 0, dtype.numpy())
        grid = _constants(tape, name, scale=np.array(grids[name].scale(on_cpu)), zero=zero)
        readers = value.uses()
        if value.is_graph_input():
            integers, value.type = value, ir.TensorType(dtype)
        else:
            integers = tape.op("QuantizeLinear", [value, *grid])
        reroute(readers, tape.op("DequantizeLinear", [integers, *grid]))
        if value.is_graph_output():
            replace_output(graph, value, integers, dtype)
    return tidied(model)


class _Parameters(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32] | None = None


def _layers(graph: ir.Graph) -> dict[ir.Node, _Parameters]:
    """Those with constant weights that are worth quantising."""
    layers = {}
    for node in (node for node in graph if node.op_type in ("Conv", "Gemm")):
        given = [value for value in node.inputs[1:] if value]
        arrays = [array for array in map(constant_of, given) if array is not None]
        if len(arrays) == len(given) and (node.op_type == "Conv" or arrays[0].size >= _SMALL_HEAD):
            layers[node] = _Parameters(*arrays)
    return layers


def _quantise_layer(
    tape: ir.tape.Tape, layer: ir.Node, parameters: _Parameters, input_grid: Grid, on_cpu: bool
) -> None:
    def restore(index: int, role: str, integers: NDArray[Any], scales: NDArray[Any], axis: int) -> None:
        name, zero = f"{layer.outputs[0].name}.{role}", np.zeros(len(scales), integers.dtype)
        inputs = _constants(tape, name, integers=integers, scale=scales, zero=zero)
        layer.replace_input_with(index, tape.op("DequantizeLinear", inputs, {"axis": axis}))

    (weight, bias), input_scale = parameters, input_grid.scale(on_cpu)
    axis = 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1
    steps = _STEPS_BESIDE_AN_OFFSET if on_cpu and input_grid.signed else _STEPS
    integers, scales = _per_channel(weight, axis, steps, np.abs(0 if bias is None else bias) / input_scale)
    restore(1, "weight", integers, scales, axis)
    if bias is not None and on_cpu:  # TensorRT refuses an integer bias
        bias_scales = scales * input_scale
        restore(2, "bias", np.rint(bias / bias_scales).astype(np.int32), bias_scales, 0)


def _constants(tape: ir.tape.Tape, owner: str, **arrays: NDArray[Any]) -> list[ir.Value]:
    return [tape.initializer(ir.tensor(array), f"{owner}.{role}") for role, array in arrays.items()]


def _as_a_row(node: ir.Node) -> NDArray[np.float32] | None:
    """Normalisation's constant, repeated. With channels last, the engine would loop over three at a time."""
    constant = constant_of(node.inputs[1]) if node.op_type in ("Mul", "Add") else None
    shape = node.outputs[0].shape
    if constant is None or constant.shape != (1, 3, 1, 1) or not shape or len(shape) != 4:
        return None
    return constant.repeat(width, 3) if isinstance(width := shape[3], int) else None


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
