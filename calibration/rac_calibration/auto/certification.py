"""Sets the operating points, by Learn-then-Test on images that nothing was fitted or chosen on."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_calibration.auto.cascade import Cascade, Setting, Trial
from rac_calibration.auto.forecast import OVERRULES, Claim, Forecast
from rac_calibration.auto.pool import TRUNK, Pool
from rac_calibration.parts.gates import SoftmaxGate, first_verdict
from rac_calibration.proof.abstention import expected_errors, within_budget, within_error
from rac_calibration.proof.bounds import RISK, assurance, classes_that_lose, drop_p, keeps_classes, rate_p
from rac_calibration.proof.sample_sizes import SIZES, images_needed
from rac_calibration.targets import Guarantees
from rac_runtime import Result
from rac_runtime.format.plan import DEFAULT_POINT
from rac_runtime.quality import softmax_threshold

_MOST_DECLINED = 0.1
_CAREFUL_DOUBT = 1 / 3  # of the trunk's error rate
_HOPELESS = -2.5
_PAYS = 0.9  # of the whole model's time, with room for the error of the cost profile


class Point(NamedTuple):
    setting: Setting
    certified: bool


class Certification:
    def __init__(
        self, pool: Pool, cascade: Cascade, forecast: Forecast, asked: Guarantees, protected: Sequence[int]
    ) -> None:
        self._pool, self._forecast, self._asked, self._protected = pool, forecast, asked, list(protected)
        self._trial = Trial(cascade, pool.logits, slice(None))
        self._labels = pool.labels.numpy()
        self._trunk_right = self._trial.trunk_labels[: len(self._labels)] == self._labels
        self._limit = asked.max_accuracy_drop / 100
        self._first = pool.tuning.stop
        self._early = bool(cascade.members)
        error = float(1 - self._trunk_right.mean())
        self.budget = min(error, _MOST_DECLINED) if asked.abstain is None else asked.abstain / 100
        self._whole = first_verdict([SoftmaxGate()(pool.logits[TRUNK][: len(self._labels)])])
        self.shortfalls: dict[str, str] = {}
        """What the images could not support, and how many would."""

    def points(self) -> dict[str, Point]:
        """From the fastest to the most careful."""
        claims = self._forecast.claims(
            self._limit, self._pool.certifying_images, self._pool.unlabelled_images
        )
        floor = self._lowest_delta()
        claims = [claim for claim in claims if self._early and claim.setting.delta >= floor]
        sequence = list(takewhile(lambda claim: claim.assurance > _HOPELESS, claims))
        # Stopping at the first failure holds the risk at RISK, however many settings are tried.
        passed = [claim.setting for claim in takewhile(lambda claim: self._p(claim) <= RISK, sequence)]
        paying = (setting for setting in reversed(passed) if self._trial.cost(setting) <= _PAYS)
        balanced = next(filter(self._harmless, paying), Setting())

        wary = self._wary(claims)
        held_back = wary is not None and balanced.delta > wary.setting.delta
        if wary and held_back:
            worthwhile = next((i for i, claim in enumerate(claims) if claim.cost <= _PAYS), len(claims) - 1)
            self._report_shortfall(max(claims.index(wary), worthwhile), len(passed), balanced)
        careful = self._careful(wary) if wary and not held_back else Setting()
        fast = self._fast(claims, balanced)

        # Which setting is taken depends on these same images, so all that might have been share the risk.
        default = self._abstaining(balanced, RISK / (len(sequence) + 1))
        return {
            "fast": self._abstaining(fast, RISK)._replace(certified=False) if fast else default,
            DEFAULT_POINT: default,
            "careful": self._abstaining(careful, RISK / 3),
        }

    def unchecked_classes(self) -> list[int]:
        """Those with so few right answers that losing all of them could be chance."""
        right = np.bincount(self._labels[self._trunk_right], minlength=len(self._pool.class_sizes))
        few: list[int] = np.flatnonzero(~classes_that_lose(right, 0 * right)).tolist()
        return few

    def _wary(self, claims: Sequence[Claim]) -> Claim | None:
        """The fastest claim whose early answers are all far safer than the trunk's are on average."""
        error = 1 - self._trial.dispute.trunk.confidence[: self._first].mean()
        safe = [claim for claim in claims if 1 - claim.setting.delta <= _CAREFUL_DOUBT * error]
        return next(iter(safe[::-1] or claims), None)

    def _careful(self, wary: Claim) -> Setting:
        """With the fused evidence free to overrule the trunk, if that passes. Two tries share the risk."""
        fused = wary._replace(setting=Setting(wary.setting.delta, OVERRULES[0]), by_agreement=False)
        passed = (claim.setting for claim in (fused, wary) if self._p(claim) <= RISK / 2)
        return next(filter(self._harmless, passed), Setting())

    def _fast(self, claims: Sequence[Claim], balanced: Setting) -> Setting | None:
        """The fastest whose drop is within the limit both as forecast and as measured."""
        forecasts = (self._forecast.losses - self._forecast.gains)[:, 0]
        for claim, forecast in reversed(list(zip(claims, forecasts, strict=False))):
            setting = Setting(claim.setting.delta, OVERRULES[0])
            lost, gained = self._changes(setting)
            within = max(forecast, lost.mean() - gained.mean()) <= self._limit
            if setting.delta < balanced.delta and within and self._keeps_classes(setting):
                return setting
        return None

    def _changes(self, setting: Setting) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The labelled images lost and gained against the trunk."""
        right = self._trial.result(setting).label[: len(self._labels)] == self._labels
        return self._trunk_right & ~right, right & ~self._trunk_right

    def _p(self, claim: Claim) -> float:
        if claim.by_agreement:
            differs = (self._trial.result(claim.setting).label != self._trial.trunk_labels)[self._first :]
            return rate_p(int(differs.sum()), len(differs), self._limit)
        lost, gained = (flags[self._first :] for flags in self._changes(claim.setting))
        return drop_p(int(lost.sum()), int(gained.sum()), len(lost), self._limit)

    def _keeps_classes(self, setting: Setting) -> bool:
        lost, gained = (self._labels[flags] for flags in self._changes(setting))
        return keeps_classes(lost, gained, len(self._pool.class_sizes), self._protected)

    def _harmless(self, setting: Setting) -> bool:
        """Accuracy can hold while one class suffers, or while errors become harder to spot."""
        return not self._hides_errors(setting) and self._keeps_classes(setting)

    def _hides_errors(self, setting: Setting) -> bool:
        """Against max-softmax at the FNR that spends the budget: by more than the limit, and than chance."""
        labels, result = self._labels, self._trial.result(setting)
        rows = slice(len(labels))
        decided = result.confidence[rows].argsort().argsort() >= round(self.budget * len(labels))
        ours = Result(result.label[rows], decided, result.confidence[rows], result.exit[rows])

        def wrong_answers(side: Result) -> NDArray[np.bool_]:
            threshold = softmax_threshold(ours, self._whole._replace(confidence=side.confidence), labels)
            return np.asarray((side.confidence >= threshold) & (side.label != labels))

        own, theirs = wrong_answers(ours), wrong_answers(self._whole)
        more, fewer = int((own & ~theirs).sum()), int((theirs & ~own).sum())
        return more - fewer > self._limit * len(labels) and rate_p(fewer, more + fewer, 0.5) <= RISK

    def _report_shortfall(self, index: int, passed: int, balanced: Setting) -> None:
        if index < passed:
            causes = "save too little, hurt a class or hide errors"
            self.shortfalls["harm"] = f"The default is slow: faster settings {causes}"
            return
        forecast, sizes = self._forecast, SIZES[:, None]
        paired = assurance(forecast.losses[index], forecast.gains[index], sizes, self._limit)
        agreeing = assurance(forecast.disagreements[index, -1:], 0.0, sizes, self._limit)
        have = self._pool.certifying_images
        # Frames cannot help where the parts disagree with the trunk more often than the limit allows.
        remedies = (
            images_needed(paired.max(1), have, labelled=True, otherwise=""),
            images_needed(agreeing[:, 0], have + self._pool.unlabelled_images, labelled=False, otherwise=""),
        )
        remedy = ", or ".join(filter(None, remedies)) or "a larger --max-accuracy-drop"
        alone = balanced.trunk_alone
        advice = ". Until then the default runs the model alone, and the fast point is uncertified" * alone
        self.shortfalls["accuracy"] = (
            f"{len(self._labels)} validation images certify {'no useful' if alone else 'only cautious'} "
            f"early exits at an accuracy drop of {self._asked.max_accuracy_drop:g} points. "
            f"More speed takes {remedy}{advice}"
        )

    def _lowest_delta(self) -> float:
        """With a limit on errors, an image that would be declined had better go on to the trunk."""
        if self._asked.max_error is None:
            return 0.0
        confidences = self._trial.result(Setting(overrule=OVERRULES[0])).confidence
        thresholds, _, errors = expected_errors(confidences[: self._first])
        return float(thresholds[errors <= self._asked.max_error / 100].min(initial=thresholds[0]))

    def _abstaining(self, setting: Setting, risk: float) -> Point:
        result, rows = self._trial.result(setting), slice(self._first, len(self._labels))
        if self._asked.max_error is None:
            cutoff = within_budget(result.confidence[rows], self.budget, risk)
        else:
            tuning, wrong = result.confidence[: self._first], result.label[rows] != self._labels[rows]
            cutoff = within_error(tuning, result.confidence[rows], wrong, self._asked.max_error / 100, risk)
        if cutoff.shortfall:
            self.shortfalls.setdefault("abstention", cutoff.shortfall)
        return Point(setting._replace(abstain=cutoff.threshold), cutoff.certified)
