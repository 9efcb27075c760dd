"""What a plan makes of some images at any thresholds, beside the user's model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rac_calibration.proof.bounds import RISK, keeps_classes, rate_p
from rac_runtime import RacError, Result
from rac_runtime.quality import Labels, softmax_threshold

Thresholds = Mapping[str, float]
Flags = NDArray[np.bool_]


class BrokenTarget(RacError):
    """No thresholds keep the accuracy, even as measured. The message says by how much."""


@dataclass(frozen=True)
class Outcomes:
    """Images come in this order: those that may not certify, other labelled ones, and unlabelled ones."""

    decide: Callable[[Thresholds], Result]
    model: Result
    """The user's own, in FP32, with its top probability as the confidence."""
    labels: Labels
    classes: int
    tuning: int = 0
    """How many images had a part in some choice, and so may not certify."""
    exact: bool = True
    """Whether the plan's trunk gives the model's labels. A narrow one need not."""
    _results: dict[tuple[tuple[str, float], ...], Result] = field(default_factory=dict, init=False)

    @property
    def unlabelled(self) -> int:
        return len(self.model.label) - len(self.labels)

    @property
    def model_right(self) -> Flags:
        return np.asarray(self.model.label[: len(self.labels)] == self.labels)

    def result(self, thresholds: Thresholds) -> Result:
        if (key := tuple(thresholds.items())) not in self._results:
            self._results[key] = self.decide(thresholds)
        return self._results[key]

    def labelled(self, thresholds: Thresholds) -> Result:
        return self.result(thresholds).rows(slice(len(self.labels)))

    def changes(self, thresholds: Thresholds) -> tuple[Flags, Flags]:
        """The labelled images lost and gained against the model."""
        right, model_right = self.labelled(thresholds).label == self.labels, self.model_right
        return model_right & ~right, right & ~model_right

    def drop(self, thresholds: Thresholds, standard_errors: float = 0.0) -> float:
        """In accuracy, as a share of the labelled images, less what may be put down to chance."""
        lost, gained = (int(flags.sum()) for flags in self.changes(thresholds))
        return (lost - gained - standard_errors * math.sqrt(lost + gained)) / len(self.labels)

    def keeps_classes(self, thresholds: Thresholds, protected: Sequence[int]) -> bool:
        lost, gained = (self.labels[flags] for flags in self.changes(thresholds))
        return keeps_classes(lost, gained, self.classes, protected)

    def wrong_answers(self, thresholds: Thresholds, abstain: float) -> int:
        """With the images under that confidence declined too."""
        result = self.labelled(thresholds)
        return int((result.decided & (result.confidence >= abstain) & (result.label != self.labels)).sum())

    def hides_errors(self, thresholds: Thresholds, budget: float, limit: float) -> bool:
        """Against max-softmax at the FNR that spends the budget: by more than the limit, and than chance."""
        labels, result, model = (
            self.labels,
            self.labelled(thresholds),
            self.model.rows(slice(len(self.labels))),
        )
        ours = result._replace(decided=result.confidence.argsort().argsort() >= round(budget * len(labels)))

        def wrong_answers(side: Result) -> Flags:
            threshold = softmax_threshold(ours, model._replace(confidence=side.confidence), labels)
            return np.asarray((side.confidence >= threshold) & (side.label != labels))

        own, theirs = wrong_answers(ours), wrong_answers(model)
        more, fewer = int((own & ~theirs).sum()), int((theirs & ~own).sum())
        return more - fewer > limit * len(labels) and rate_p(fewer, more + fewer, 0.5) <= RISK

    def broken(self, tried: Iterable[Thresholds], limit: float) -> BrokenTarget:
        accuracy, drop = self.model_right.mean(), min(map(self.drop, tried))
        if drop <= limit:
            return BrokenTarget("a class loses recall at every threshold")
        return BrokenTarget(
            f"at best {accuracy - drop:.2%} against the model's {accuracy:.2%}, "
            f"and the limit is {100 * limit:.3g} points"
        )
