"""The confidence under which an image gets no decision."""

import math
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_calibration.proof.bounds import Floats, allowed_count, rate_p
from rac_calibration.proof.sample_sizes import SIZES, images_needed, with_tuning

_THRESHOLDS = 200


class Cutoff(NamedTuple):
    threshold: float
    certified: bool = True
    shortfall: str = ""


def within_budget(confidences: Floats, budget: float, risk: float) -> Cutoff:
    """The highest threshold that declines at most `budget` of new images."""
    count = allowed_count(len(confidences), budget, risk)
    if count >= 0:
        return Cutoff(float(np.sort(confidences)[count]))
    if not budget:
        return Cutoff(0.0)
    needed = with_tuning(math.log(risk) / math.log1p(-budget))
    return Cutoff(
        0.0, True, f"No image is declined: a budget of {budget:.2%} takes {needed:,} validation images"
    )


def within_error(
    tuning: Floats, confidences: Floats, wrong: NDArray[np.bool_], limit: float, risk: float
) -> Cutoff:
    """Lowers the threshold until the test fails, from where `tuning` says that it is surest to pass."""
    thresholds, answered, errors = expected_errors(tuning)
    room = (limit - errors) * np.sqrt(answered / (limit * (1 - limit)))
    start = int(room.argmax())

    def passes(threshold: float) -> bool:
        answers = wrong[confidences >= threshold]
        return rate_p(int(answers.sum()), len(answers), limit) <= risk

    sequence = [*thresholds[start :: math.ceil(len(tuning) / _THRESHOLDS)].tolist(), 0.0]
    if passed := list(takewhile(passes, sequence)):
        return Cutoff(passed[-1])
    needed = images_needed(room[start] * np.sqrt(SIZES) - math.sqrt(-2 * math.log(risk)), len(wrong), True)
    shortfall = (
        f"An error of {100 * limit:g}% takes {needed} to certify, so only the surest images are answered"
    )
    return Cutoff(sequence[0], False, shortfall)


def expected_errors(confidences: Floats) -> tuple[Floats, Floats, Floats]:
    """For each confidence as a threshold, from the highest: the share answered, and the error among those."""
    thresholds, answers = np.sort(confidences)[::-1].astype(np.float64), np.arange(1.0, len(confidences) + 1)
    return thresholds, answers / len(answers), np.cumsum(1 - thresholds) / answers
