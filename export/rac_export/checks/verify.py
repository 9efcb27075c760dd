"""Checks a bundle against PyTorch on real images."""

import math
from pathlib import Path

import numpy as np

from rac_calibration.run import Run
from rac_export.checks.agreement import check_decisions
from rac_runtime import Classifier, RacError, Result
from rac_runtime.engines.base import Buffer, Placement
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import Plan
from rac_runtime.format.verdicts import CONFIDENCE
from rac_runtime.pixels.images import Pixels

_PART_BATCHES = (1, 7)
_TOLERANCE = 1e-3


def verify(run: Run, bundle: Path, images: Pixels, expected: Result) -> None:
    """Each part on PyTorch's own inputs, and then the decisions from end to end."""
    for plan in (run.manifest.plan, run.manifest.whole):
        _check_parts(run, Bundle(bundle), plan, images[: max(_PART_BATCHES)])
    with Classifier(bundle, max_batch=16) as classifier:
        check_decisions(classifier.classify(images, prepared=True), expected, "ONNX Runtime")


def _check_parts(run: Run, bundle: Bundle, plan: Plan, images: Pixels) -> None:
    values = {name: tensor.contiguous().numpy() for name, tensor in run.values(plan, images).items()}
    verdicts = {stage.verdict for stage in plan.stages}
    for part in plan.parts:
        engine = OnnxRuntimeEngine(bundle, part, Placement())
        for batch in _PART_BATCHES:
            arrays = {name: values[name][:batch] for name in part.inputs}
            arrays |= {name: np.full_like(values[name][:batch], math.nan) for name in part.outputs}
            engine.bind({name: Buffer(a.ctypes.data, a.shape, a.dtype) for name, a in arrays.items()}, 0)()
            for name in part.outputs:
                # A tie may fall either way, so labels are left to the check of many decisions.
                columns = CONFIDENCE if name in verdicts else slice(None)
                got, expected = arrays[name][:, columns], values[name][:batch, columns]
                error, scale = np.abs(got - expected).max(), max(1.0, np.abs(expected).max())
                if not error <= _TOLERANCE * scale:
                    raise RacError(
                        f"the ONNX export of part {part.name} disagrees with PyTorch: "
                        f"off by {error:.3g} on values up to {scale:.3g}"
                    )
