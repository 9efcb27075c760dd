"""The confidence under which an image gets no decision."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from rac_calibration.proof.bounds import Floats, allowed_count
from rac_calibration.proof.sample_sizes import SIZES, images_needed, with_tuning

_THRESHOLDS = 200
# An answer helps the test while its chance of being wrong is under about this share of the limit.
_FIRST_DOUBT = 2 / 3


class Cutoffs(NamedTuple):
    thresholds: list[float]
    """Any of them will do. The first is the one to prefer."""
    certified: bool = True
    shortfall: str = ""


def within_budget(confidences: Floats, budget: float, risk: float) -> Cutoffs:
    """The highest threshold that declines at most `budget` of new images."""
    count = allowed_count(len(confidences), budget, risk)
    if count >= 0:
        return Cutoffs([float(np.sort(confidences)[count])])
    if not budget:
        return Cutoffs([0.0])
    needed = with_tuning(math.log(risk) / math.log1p(-budget))
    return Cutoffs(
        [0.0], True, f"No image is declined: a budget of {budget:.2%} takes {needed:,} validation images"
    )


def within_error(confidences: Floats, wrong: NDArray[np.bool_], limit: float, risk: float) -> Cutoffs:
    """Lowers the threshold until the test fails. The sequence follows from the limit, and from no image."""
    thresholds = (1 - np.geomspace(_FIRST_DOUBT * limit, 1, _THRESHOLDS)).astype(np.float32)
    answers, errors = (
        len(own) - np.searchsorted(np.sort(own), thresholds) for own in (confidences, confidences[wrong])
    )
    passes = np.logical_and.accumulate(stats.binom.cdf(errors, answers, limit) <= risk)
    if passes[0]:
        return Cutoffs(thresholds[passes][::-1].tolist())
    _, answered, expected = expected_errors(confidences)
    room = ((limit - expected) * np.sqrt(answered / (limit * (1 - limit)))).max()
    needed = images_needed(room * np.sqrt(SIZES) - math.sqrt(-2 * math.log(risk)), len(wrong), True)
    shortfall = (
        f"An error of {100 * limit:g}% takes {needed} to certify, so only the surest images are answered"
    )
    return Cutoffs([float(thresholds[0])], False, shortfall)


def expected_errors(confidences: Floats) -> tuple[Floats, Floats, Floats]:
    """For each confidence as a threshold, from the highest: the share answered, and the error among those."""
    thresholds, answers = np.sort(confidences)[::-1].astype(np.float64), np.arange(1.0, len(confidences) + 1)
    return thresholds, answers / len(answers), np.cumsum(1 - thresholds) / answers
