"""This machine's cost profile, from timing three small graphs in ONNX Runtime at batch 1."""

import time
from typing import Any

import numpy as np

from rac_runtime.costs import CostProfile, Work
from rac_runtime.errors import require

_PROBES = ((8, 2, 6), (64, 16, 4), (512, 2, 3))  # maps, side, layers: one call, many MACs, many weights
_ROUNDS = 40


def measure_costs() -> CostProfile:
    probes = [_probe(*shape) for shape in _PROBES]
    seconds = np.empty((_ROUNDS, len(probes)))
    for times in seconds:
        # In turns, so that each finds the caches cold, as the parts of a plan do.
        for index, (session, inputs) in enumerate(probes):
            began = time.perf_counter()
            session.run(None, inputs)
            times[index] = time.perf_counter() - began
    works = [Work(1, 9 * maps**2 * layers * side**2, 9 * maps**2 * layers) for maps, side, layers in _PROBES]
    usual = np.quantile(seconds, 0.25, axis=0)  # other programs only ever add time
    return CostProfile.fitted("the calibrating machine's CPU, batch 1", works, usual.tolist())


def _probe(maps: int, side: int, layers: int) -> tuple[Any, dict[str, Any]]:
    onnx, ort = require("onnx"), require("onnxruntime")
    random = np.random.default_rng(0)
    nodes = " ".join(f"x{i + 1} = Conv <pads = [1, 1, 1, 1]> (x{i}, w{i})" for i in range(layers))
    tensor = f"float[1, {maps}, {side}, {side}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18]> probe ({tensor} x0) => ({tensor} x{layers}) {{ {nodes} }}'
    )
    for i in range(layers):
        kernel = random.standard_normal((maps, maps, 3, 3), np.float32) / maps
        model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, f"w{i}"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session, {"x0": np.ones((1, maps, side, side), np.float32)}
