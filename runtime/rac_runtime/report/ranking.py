"""How well confidence sorts right answers from wrong ones, over all thresholds at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rac_runtime.format.verdicts import Result
from rac_runtime.quality import Labels

Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Ranking:
    """In percent. Images of equal confidence share their errors, so that their order cannot matter."""

    coverage: Floats
    """The share answered, from the surest image to all."""
    risk: Floats
    """The share of those answers that is wrong."""
    auroc: float | None
    """The chance that a right guess is surer than a wrong one, if there are both."""

    @classmethod
    def of(cls, result: Result, labels: Labels) -> "Ranking":
        _, level, counts = np.unique(-result.confidence, return_inverse=True, return_counts=True)
        wrong = np.bincount(level, result.label != labels)
        right, answers = counts - wrong, np.arange(1, len(labels) + 1)
        pairs = right.sum() * wrong.sum()
        return cls(
            100 * answers / len(labels),
            100 * np.repeat(wrong / counts, counts).cumsum() / answers,
            float(100 * (wrong @ (right.cumsum() - right / 2)) / pairs) if pairs else None,
        )

    @property
    def aurc(self) -> float:
        return float(self.risk.mean())
