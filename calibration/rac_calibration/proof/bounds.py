"""Exact tests on counts of images. Each p-value is for the hypothesis that a limit is broken."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

RISK = 0.05
Floats = NDArray[np.floating[Any]]
_INTERVAL_RISK = 0.0005
_RATES = 48
_CRITICAL = float(stats.norm.isf(RISK))


def rate_p(count: int, images: int, limit: float) -> float:
    """Against a true rate of `limit` or more."""
    return float(stats.binom.cdf(count, images, limit))


def allowed_count(images: int, limit: float, risk: float) -> int:
    """The largest count that `rate_p` passes, or -1."""
    count = int(stats.binom.ppf(risk, images, limit))
    return count if rate_p(count, images, limit) <= risk else count - 1


@lru_cache(maxsize=65536)
def drop_p(losses: int, gains: int, images: int, limit: float) -> float:
    """Against a true drop in accuracy of `limit` or more, from the images on which two classifiers differ.

    Outcomes are ranked by Tango's score statistic. The chance of one as good as this is exact, and taken at
    its worst over a confidence interval for the unknown rate of gains, as in Berger and Boos's method.
    """
    observed = _score(losses, gains, images, limit)
    low = stats.beta.ppf(_INTERVAL_RISK / 2, gains, images - gains + 1) if gains else 0.0
    high = stats.beta.isf(_INTERVAL_RISK / 2, gains + 1, images - gains) if gains < images else 1.0
    rates = np.square(np.linspace(math.sqrt(low), math.sqrt(high), _RATES)).clip(0, (1 - limit) / 2)[:, None]
    tail = 1e-7
    first, last = stats.binom.ppf(tail, images, rates[0, 0]), stats.binom.isf(tail, images, rates[-1, 0])
    gained = np.arange(max(0, first), last + 1)
    # For each count of gains, the most losses that score as well, by bisection.
    as_good, worse = np.full_like(gained, -1), images - gained + 1
    while (worse - as_good > 1).any():
        middle = np.maximum((as_good + worse) // 2, 0)
        good = _score(middle, gained, images, limit) <= observed + 1e-9
        as_good, worse = np.where(good, middle, as_good), np.where(good, worse, middle)
    loss_rates = np.minimum((rates + limit) / (1 - rates), 1)
    chances = stats.binom.pmf(gained, images, rates) * stats.binom.cdf(as_good, images - gained, loss_rates)
    return min(1.0, float(chances.sum(1).max()) + _INTERVAL_RISK + 2 * tail)


def assurance(loss_rate: Floats, gain_rate: Floats | float, images: Floats | float, limit: float) -> Floats:
    """How surely the test would pass at these true rates, in standard deviations. For planning only."""
    losses, gains = loss_rate * images, gain_rate * images
    room = images * limit - losses + gains - _CRITICAL * _null_spread(losses, gains, images, limit)
    return np.asarray(room / np.sqrt(losses + gains + 1e-3))


def classes_that_lose(losses: NDArray[np.int64], gains: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Where losses outnumber gains beyond chance: a sign test per class, with the risk shared among them."""
    return np.asarray(stats.binom.cdf(gains, gains + losses, 0.5) <= RISK / len(losses))


def keeps_classes(
    lost: NDArray[np.int64], gained: NDArray[np.int64], classes: int, protected: Sequence[int]
) -> bool:
    """Given the labels of the images lost and gained. A protected class may not lose even by chance."""
    losses, gains = (np.bincount(labels, minlength=classes) for labels in (lost, gained))
    return not classes_that_lose(losses, gains).any() and not (losses > gains)[list(protected)].any()


def _score(losses: ArrayLike, gains: ArrayLike, images: float, limit: float) -> Floats:
    return np.asarray(
        (np.subtract(losses, gains) - images * limit) / _null_spread(losses, gains, images, limit)
    )


def _null_spread(losses: Any, gains: Any, images: Any, limit: float) -> Floats:
    """The spread of losses minus gains, at the likeliest rates that put the drop on the limit."""
    b = (2 * images - losses + gains) * limit - losses - gains
    gain_rate = (np.sqrt(b * b + 8 * images * gains * limit * (1 - limit)) - b) / (4 * images)
    return np.asarray(np.sqrt(images * (2 * gain_rate + limit * (1 - limit)) + 1e-12))
