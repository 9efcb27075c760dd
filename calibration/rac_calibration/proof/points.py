"""Sets the operating points by Learn-then-Test, for calibration, for an export, and on a device."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from rac_calibration.proof.abstention import Cutoffs, within_budget, within_error
from rac_calibration.proof.bounds import RISK, drop_p, rate_p
from rac_calibration.proof.outcomes import Outcomes
from rac_runtime.format.plan import DEFAULT_POINT, OperatingPoint
from rac_runtime.format.record import Ladder, Limits, Rung

ALONE = Rung(1.0, 1.0)
"""Nothing leaves early, and the labels are the trunk's."""
PAYS = 0.9  # of the whole model's time, with room for the error of the cost profile
_SLOWER_THAN_THE_MODEL = (
    "This plan cannot skip its added parts, so it is slower than the model: "
    "search its run again with rac-calibrate --from"
)
Points = Mapping[str, OperatingPoint]


class Proven(NamedTuple):
    points: dict[str, OperatingPoint]
    """From the fastest to the most careful."""
    passed: list[Rung]
    """Those that keep the accuracy, whether or not they were worth taking."""
    shortfall: str
    """What is wrong with the default, such as declining too many images, and what would mend that."""


class Proof:
    """Every test is fixed by the ladder and the limits, and counts only the images that may certify.

    All certified points hold at once, so any rule may then choose among the rungs that passed.
    `budget` is the share of images that may get no decision. In a recheck, `calibrated` are the old points.
    """

    def __init__(
        self,
        ladder: Ladder,
        outcomes: Outcomes,
        limits: Limits,
        budget: float,
        protected: Sequence[int] = (),
        calibrated: Points | None = None,
    ) -> None:
        self._ladder, self._outcomes, self._budget, self._protected = ladder, outcomes, budget, protected
        self._limit = limits.max_accuracy_drop / 100
        self._max_error = None if limits.max_error is None else limits.max_error / 100
        self._calibrated = {rung_of(point): point for point in (calibrated or {}).values()}
        self._earlier = calibrated[DEFAULT_POINT] if calibrated else None
        # FP32 engines give calibration's own decisions, so its proof stands while new images show no harm.
        self._stands = bool(
            outcomes.exact
            and self._earlier
            and self._earlier.certified
            and self._as_measured(rung_of(self._earlier))
        )

    def run(self) -> Proven:
        passed = self._passed()
        options = [rung for rung in reversed(passed) if self._worthwhile(rung)]
        proven = bool(options)
        if not proven:
            options = [self._best_unproven()]
        if self._max_error is not None:  # it may be provable only for a slower rung
            options.sort(key=lambda rung: not self._cutoffs(rung).certified)
        rung, cutoffs = options[0], self._cutoffs(options[0])
        slow = self.cost(rung) > 1
        default = OperatingPoint(
            rung.thresholds(cutoffs.thresholds[0]), proven and cutoffs.certified and not slow
        )
        admitted = passed if proven else list(filter(self._as_measured, (ALONE, *self._ladder.rungs)))
        points = {
            "fast": self._fast(rung) or default,
            DEFAULT_POINT: default,
            "careful": self._careful(admitted, default) or default,
        }
        return Proven(points, passed, _SLOWER_THAN_THE_MODEL if slow else cutoffs.shortfall)

    def cost(self, rung: Rung) -> float:
        """The mean time, as a share of the whole model's."""
        if rung == ALONE:
            return self._ladder.alone_cost
        return float(np.take(self._ladder.exit_costs, self._outcomes.result(rung.thresholds()).exit).mean())

    def _passed(self) -> list[Rung]:
        if self._stands:
            certified = [rung for rung, point in self._calibrated.items() if point.certified]
            return list(dict.fromkeys([ALONE, *reversed(certified)]))
        # Stopping at the first failure holds the risk at RISK, however many rungs are tried.
        return list(takewhile(lambda rung: self._p(rung) <= RISK, (ALONE, *self._ladder.rungs)))

    def _p(self, rung: Rung) -> float:
        outcomes, first = self._outcomes, self._outcomes.tuning
        if rung == ALONE and outcomes.exact:
            return 0.0
        if rung.by_agreement and outcomes.unlabelled:
            differs = (outcomes.result(rung.thresholds()).label != outcomes.model.label)[first:]
            return rate_p(int(differs.sum()), len(differs), self._limit)
        lost, gained = (flags[first:] for flags in outcomes.changes(rung.thresholds()))
        return drop_p(int(lost.sum()), int(gained.sum()), len(lost), self._limit)

    def _worthwhile(self, rung: Rung) -> bool:
        return (rung == ALONE or self.cost(rung) <= PAYS * self.cost(ALONE)) and self._harmless(rung)

    def _harmless(self, rung: Rung) -> bool:
        """Accuracy can hold while one class suffers, or while errors become harder to spot."""
        outcomes, thresholds = self._outcomes, rung.thresholds()
        return outcomes.keeps_classes(thresholds, self._protected) and (
            rung == ALONE or not outcomes.hides_errors(thresholds, self._budget, self._limit)
        )

    def _as_measured(self, rung: Rung) -> bool:
        outcomes, thresholds = self._outcomes, rung.thresholds()
        return outcomes.drop(thresholds) <= self._limit and outcomes.keeps_classes(
            thresholds, self._protected
        )

    def _best_unproven(self) -> Rung:
        """For a narrow trunk that nothing proves: no faster than before, with half the limit as a margin."""
        fastest = rung_of(self._earlier) if self._earlier else ALONE
        rungs = [fastest, *(rung for rung in reversed(self._ladder.rungs) if rung.delta > fastest.delta)]
        for tried in (rungs, [ALONE]):
            if allowed := [rung for rung in tried if self._as_measured(rung) and self._worthwhile(rung)]:
                return min(allowed, key=lambda r: max(self._limit / 2, self._outcomes.drop(r.thresholds())))
        raise self._outcomes.broken((rung.thresholds() for rung in (fastest, ALONE)), self._limit)

    def _fast(self, default: Rung) -> OperatingPoint | None:
        """The fastest whose drop is within the limit as measured, with no margin."""
        for rung in self._ladder.bold:
            if (
                rung.delta < default.delta
                and self.cost(rung) < self.cost(default)
                and self._as_measured(rung)
            ):
                return OperatingPoint(rung.thresholds(self._cutoffs(rung, RISK).thresholds[0]), False)
        return None

    def _careful(self, admitted: Sequence[Rung], default: OperatingPoint) -> OperatingPoint | None:
        """It leaves early no sooner than the default does, and gives no more wrong answers."""
        outcomes, rung = self._outcomes, rung_of(default)
        most = outcomes.wrong_answers(rung.thresholds(), default.thresholds["abstain"])
        for slower in reversed(admitted):
            if slower.delta < rung.delta or not self._is_careful(slower) or not self._harmless(slower):
                continue
            cutoffs = self._cutoffs(slower)
            for abstain in cutoffs.thresholds if cutoffs.certified >= default.certified else ():
                if outcomes.wrong_answers(slower.thresholds(), abstain) <= most:
                    return OperatingPoint(slower.thresholds(abstain), default.certified)
        return None

    def _is_careful(self, rung: Rung) -> bool:
        return rung.delta in (ALONE.delta, self._ladder.careful_delta)

    def _cutoffs(self, rung: Rung, risk: float | None = None) -> Cutoffs:
        outcomes = self._outcomes
        result, rows = outcomes.labelled(rung.thresholds()), slice(outcomes.tuning, None)
        risk = risk or self._share_of_risk(rung)
        if self._max_error is None:
            cutoffs = within_budget(result.confidence[rows], self._budget, risk)
        else:
            wrong = result.label[rows] != outcomes.labels[rows]
            cutoffs = within_error(result.confidence[rows], wrong, self._max_error, risk)
        return (self._as_calibrated(rung) or cutoffs) if cutoffs.shortfall else cutoffs

    def _share_of_risk(self, rung: Rung) -> float:
        """Which rung is taken depends on these same images, so all that might be share the risk.

        Those slower than the careful one are rarely taken, so they give it and the model alone a third each.
        """
        rungs, careful = self._ladder.rungs, self._ladder.careful_delta
        even = RISK / (len(rungs) + 1)
        if self._is_careful(rung):
            return even * (1 + sum(other.delta > careful for other in rungs) / 3)
        return even / 3 if rung.delta > careful else even

    def _as_calibrated(self, rung: Rung) -> Cutoffs | None:
        """Calibration's cutoff, where these images are too few to improve on it and show no harm."""
        own = self._calibrated.get(Rung(rung.delta, rung.overrule))
        if not (point := own or self._earlier):
            return None
        abstain = point.thresholds["abstain"]
        answers = int((self._outcomes.labelled(rung.thresholds()).confidence >= abstain).sum())
        if self._max_error is None:
            harmless = abstain > 0 and rate_p(answers, len(self._outcomes.labels), 1 - self._budget) > RISK
        else:
            wrong = self._outcomes.wrong_answers(rung.thresholds(), abstain)
            harmless = self._stands and wrong <= self._max_error * answers
        return Cutoffs([abstain], self._stands and point is own and point.certified) if harmless else None


def rung_of(point: OperatingPoint) -> Rung:
    return Rung(point.thresholds["delta"], point.thresholds["overrule"])
