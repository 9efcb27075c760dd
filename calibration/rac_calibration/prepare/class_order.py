"""Finds the outputs that a model steadily gives for each class, where they are not the stated ones."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

_MISPLACED_IMAGES = 8
_STEADY = 0.4  # of a class's images, where a weak model would scatter them
_BEYOND_CHANCE = 3.1  # standard deviations


def better_outputs(
    labels: NDArray[np.int64], guesses: NDArray[np.int64], stated: list[int]
) -> list[int] | None:
    """`guesses` are outputs, and `stated` has the output that is said to stand for each class."""
    classes = np.arange(len(stated))
    counts = np.zeros((len(stated), max(*stated, guesses.max()) + 1), np.float32)
    np.add.at(counts, (labels, guesses), 1)
    # A class moves only on the evidence of two images, and its first is put down to choosing the best.
    biased = counts.copy()
    biased[classes, stated] += 1.5
    _, outputs = linear_sum_assignment(biased, maximize=True)
    moved = classes[outputs != stated]
    found, lost = counts[moved, outputs[moved]], counts[classes, stated][moved]
    gains, sizes = (found - 1).clip(0), counts[moved].sum(1).clip(1)
    # One class alone may just be taken for another, unless the output that it gets belongs to no other.
    mutual = np.count_nonzero(gains) > 1 or not set(outputs[moved][gains > 0]) <= set(stated)
    if not mutual or gains.sum() < _MISPLACED_IMAGES or found.sum() < _STEADY * sizes.sum():
        return None
    # Shares of each class, since a model that favours the commonest one gains images from any swap with it.
    recall_gained, spread = ((gains - lost) / sizes).sum(), np.sqrt(((found + lost) / sizes**2).sum())
    clear = gains.sum() >= 4 * lost.sum() or recall_gained > _BEYOND_CHANCE * spread
    return list(map(int, outputs)) if clear else None
