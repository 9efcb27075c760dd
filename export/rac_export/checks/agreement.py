"""When an engine's results count as the reference's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime import RacError, Result
from rac_runtime.format.manifest import Precision
from rac_runtime.format.plan import Plan
from rac_runtime.format.verdicts import CONFIDENCE

_CONFIDENCE_TOLERANCE = 0.01
_ROUNDED_CONFIDENCE_TOLERANCE = 0.1
# Root-mean-square error, as a share of the scores' own size. A broken engine is off by about 1.
_SCORE_TOLERANCE: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.03, "int8": 0.3}


def check_decisions(
    got: Result, expected: Result, engine: str, reference: str, rounded: bool = False
) -> None:
    """Rounding may tip one image in a thousand over a threshold, and one image of any number.

    In 8 or 16 bits, which are `rounded`, a kernel chosen for another batch size may tip one in eight.
    """
    tolerance, share = (_ROUNDED_CONFIDENCE_TOLERANCE, 8) if rounded else (_CONFIDENCE_TOLERANCE, 1000)
    close = np.abs(got.confidence - expected.confidence) <= tolerance
    different = np.count_nonzero(~(got.same_decision(expected) & close))
    if different > max(1, len(close) // share):
        raise RacError(f"{engine} disagrees with {reference} on {different} of {len(close)} images")


def check_scores(
    plan: Plan,
    got: Mapping[str, NDArray[Any]],
    expected: Mapping[str, NDArray[Any]],
    precision: Precision,
    engine: str,
    reference: str,
) -> None:
    verdicts = {stage.verdict for stage in plan.stages}
    for part in plan.parts:
        for name in got.keys() & set(part.outputs):
            columns = (
                CONFIDENCE if name in verdicts else slice(None)
            )  # a tie in the labels may fall either way
            ours, theirs = (values[name][:, columns].astype(np.float64) for values in (got, expected))
            error = _size(ours - theirs) / max(1.0, _size(theirs))
            if not error <= _SCORE_TOLERANCE[precision]:
                raise RacError(
                    f"{engine} disagrees with {reference} in part {part.name}: "
                    f"its scores are off by {error:.1%}, and {_SCORE_TOLERANCE[precision]:.1%} is allowed"
                    + ". Choose a wider precision"
                    * (precision != "fp32")
                )


def _size(values: NDArray[np.float64]) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
