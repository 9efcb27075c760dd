"""When an engine's decisions count as PyTorch's."""

import numpy as np

from rac_runtime import RacError, Result

_CONFIDENCE_TOLERANCE = 0.01


def check_decisions(got: Result, expected: Result, engine: str) -> None:
    """Rounding may tip one image in a thousand over a threshold, and one image of any number."""
    close = np.abs(got.confidence - expected.confidence) <= _CONFIDENCE_TOLERANCE
    different = np.count_nonzero(~(got.same_decision(expected) & close))
    if different > max(1, len(close) // 1000):
        raise RacError(f"{engine} disagrees with PyTorch on {different} of {len(close)} validation images")
