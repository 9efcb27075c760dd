"""The classes that a model gets wrong most often, and those that it takes them for (Compound CNNs)."""

import math
from dataclasses import dataclass

import numpy as np

from rac_runtime.quality import Labels

ANCHOR_SHARE = 0.2
MAX_ANCHORS = 8
THETA = 1.2


@dataclass(frozen=True)
class Anchor:
    label: int
    supporting: tuple[int, ...]

    @property
    def classes(self) -> tuple[int, ...]:
        """A specialist's outputs, before "other"."""
        return (self.label, *self.supporting)


def confusion_matrix(labels: Labels, guesses: Labels, classes: int) -> Labels:
    """Counts, as [true class, predicted class]."""
    return np.bincount(labels * classes + guesses, minlength=classes**2).reshape(classes, classes)


def weakest_first(labels: Labels, guesses: Labels) -> list[int]:
    """The classes that have an error, by their accuracy."""
    images, right = np.bincount(labels), np.bincount(labels, labels == guesses)
    ranked = np.argsort(right / images.clip(1), kind="stable")
    weak: list[int] = ranked[(right < images)[ranked]].tolist()
    return weak


def find_anchors(
    labels: Labels, guesses: Labels, classes: int, theta: float = THETA, most: int = MAX_ANCHORS
) -> list[Anchor]:
    """The fifth of the classes with the lowest accuracy, worst first.

    A class supports an anchor if it takes more than `theta` percent of the anchor's images.
    """

    def anchor(label: int) -> Anchor:
        taken = np.bincount(guesses[labels == label])
        above = np.flatnonzero((100 * taken / taken.sum()).round(9) > theta)
        return Anchor(label, tuple(above[above != label].tolist()))

    return list(map(anchor, weakest_first(labels, guesses)[: min(most, math.ceil(ANCHOR_SHARE * classes))]))
