"""The values that each tensor takes on real images."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rac_export.convert.editing import named_values
from rac_runtime.errors import require
from rac_runtime.format.plan import IMAGES, Part, Plan
from rac_runtime.pixels.images import Pixels

_PIXELS_PER_BATCH = 16 * 32 * 32
_COUNTED_PER_IMAGE = 20_000
_BINS = 1 << 15
_MAGNITUDES = (np.arange(_BINS, dtype=np.uint32) << 16 | 1 << 15).view(np.float32)


class Range:
    """A histogram of magnitudes, binned by a float's top 16 bits, so that no range need be known first."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: NDArray[np.float32], images: int) -> None:
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        stride = values.size // (images * _COUNTED_PER_IMAGE) or 1
        while math.gcd(stride, values.size) > 1:  # or it would keep to a few columns
            stride += 1
        sample = values.reshape(-1)[::stride]
        self._counts += np.bincount(sample.view(np.uint32) >> 16 & _BINS - 1, minlength=_BINS)

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    def best_limit(self, steps: int) -> float:
        """Where to clip, for the least squared error of clipping and of rounding to this many steps."""
        (bins,) = self._counts[1:].nonzero()
        magnitudes, counts = _MAGNITUDES[bins + 1].astype(np.float64), self._counts[bins + 1]
        limits = np.linspace(1, 0.25, 76)[:, None] * (self.largest or 1.0)
        rounding = np.minimum(magnitudes**2, (limits / steps) ** 2 / 12)
        errors = np.where(magnitudes > limits, (magnitudes - limits) ** 2, rounding) @ counts
        return float(limits[errors.argmin(), 0])


def survey(
    plan: Plan,
    parts: Sequence[Part],
    models: Mapping[str, ir.Model],
    images: Pixels,
    wanted: Mapping[str, Collection[str]],
) -> list[dict[str, Range]]:
    """For each part, the ranges of the `wanted` tensors that it makes."""
    ranges: list[dict[str, Range]] = []
    sessions = []
    for part in parts:
        model, names = models[part.name].clone(), set(wanted[part.name]) - set(part.inputs)
        inner = names - set(part.outputs)
        model.graph.outputs.extend(v for name, v in named_values(model.graph).items() if name in inner)
        ranges.append({name: Range() for name in names})
        sessions.append(_session(model))
    size = math.ceil(_PIXELS_PER_BATCH / math.prod(images.shape[1:3]))
    for start in range(0, len(images), size):
        values: dict[str, Any] = {n: np.array([t.value], np.float32) for n, t in plan.thresholds.items()}
        values[IMAGES] = images[start : start + size]
        for part, session, found in zip(parts, sessions, ranges, strict=True):
            made = [output.name for output in session.get_outputs()]
            outputs = dict(zip(made, session.run(None, {n: values[n] for n in part.inputs}), strict=True))
            values |= {name: outputs[name] for name in part.outputs}
            for name, seen in found.items():
                seen.add(outputs[name], len(values[IMAGES]))
    return ranges


def _session(model: ir.Model) -> Any:
    ort = require("onnxruntime")
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    content = ir.to_proto(model).SerializeToString()
    return ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
