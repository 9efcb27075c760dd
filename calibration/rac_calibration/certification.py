"""Sets the operating points, by Learn-then-Test on images that nothing was fitted or chosen on."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_calibration.bounds import RISK, Floats, allowed_count, assurance, classes_that_lose, drop_p, rate_p
from rac_calibration.cascade import Cascade, Setting, Trial
from rac_calibration.forecast import OVERRULES, Claim, Forecast
from rac_calibration.gates import SoftmaxGate
from rac_calibration.policy import tuning_images
from rac_calibration.pool import TRUNK, Pool
from rac_calibration.run import first_verdict
from rac_calibration.targets import Guarantees
from rac_runtime import Result

DEFAULT_POINT = "balanced"
_MOST_DECLINED = 0.1
_CAREFUL_DOUBT = 1 / 3  # of the trunk's error rate
_HOPELESS = -2.5
_LIKELY = 1.28  # passes nine times in ten
_SAMPLE_SIZES = np.geomspace(20, 1e7, 400).round()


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
        self._softmax_wrong = self._wrong_answers(first_verdict([SoftmaxGate()(pool.logits[TRUNK])]))
        self.shortfalls: dict[str, str] = {}
        """What the images could not support, and how many would."""

    def points(self) -> dict[str, Point]:
        """From the fastest to the most careful."""
        claims = self._forecast.claims(self._limit, self._pool.certifying_images, self._pool.frames)
        floor = self._lowest_delta()
        claims = [claim for claim in claims if self._early and claim.setting.delta >= floor]
        sequence = list(takewhile(lambda claim: claim.assurance > _HOPELESS, claims))
        # Stopping at the first failure holds the risk at RISK, however many settings are tried.
        passed = [claim.setting for claim in takewhile(lambda claim: self._p(claim) <= RISK, sequence)]
        balanced = next(filter(self._harmless, reversed(passed)), Setting())

        careful, wary = Setting(), self._wary(claims)
        if wary and balanced.delta > wary.setting.delta:
            self._report_shortfall(claims.index(wary), passed)
        elif wary:
            fused = wary._replace(setting=Setting(wary.setting.delta, OVERRULES[0]), by_agreement=False)
            sound = (claim.setting for claim in (fused, wary) if self._p(claim) <= RISK / 2)
            careful = next(filter(self._harmless, sound), careful)

        faster = (Setting(claim.setting.delta, OVERRULES[0]) for claim in claims[::-1])
        drops = (self._forecast.losses - self._forecast.gains)[: len(claims), 0][::-1]
        likely = (
            s
            for s, drop in zip(faster, drops, strict=True)
            if s.delta < balanced.delta and drop <= self._limit
        )
        fast = next((s for s in likely if self._drop(s) <= self._limit and self._keeps_classes(s)), None)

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

    def _changes(self, setting: Setting) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The labelled images lost and gained against the trunk."""
        right = self._trial.result(setting).label[: len(self._labels)] == self._labels
        return self._trunk_right & ~right, right & ~self._trunk_right

    def _drop(self, setting: Setting) -> float:
        lost, gained = self._changes(setting)
        return float(lost.mean() - gained.mean())

    def _p(self, claim: Claim) -> float:
        if claim.by_agreement:
            differs = (self._trial.result(claim.setting).label != self._trial.trunk_labels)[self._first :]
            return rate_p(int(differs.sum()), len(differs), self._limit)
        lost, gained = (flags[self._first :] for flags in self._changes(claim.setting))
        return drop_p(int(lost.sum()), int(gained.sum()), len(lost), self._limit)

    def _keeps_classes(self, setting: Setting) -> bool:
        classes = len(self._pool.class_sizes)
        losses, gains = (np.bincount(self._labels[f], minlength=classes) for f in self._changes(setting))
        return not classes_that_lose(losses, gains).any() and not (losses > gains)[self._protected].any()

    def _harmless(self, setting: Setting) -> bool:
        """Accuracy can hold while one class suffers, or while errors become harder to spot."""
        wrong = self._wrong_answers(self._trial.result(setting))
        return wrong <= self._softmax_wrong + self._limit and self._keeps_classes(setting)

    def _wrong_answers(self, result: Result) -> float:
        """Their share of the labelled images, once the least confident have used up the budget."""
        count = len(self._labels)
        wrong = (result.label[:count] != self._labels)[result.confidence[:count].argsort()]
        return float(wrong[round(self.budget * count) :].sum() / count)

    def _report_shortfall(self, index: int, passed: Sequence[Setting]) -> None:
        if index < len(passed):
            self.shortfalls["harm"] = "The default is slow: faster settings hurt a class or hide errors"
            return
        forecast, sizes = self._forecast, _SAMPLE_SIZES[:, None]
        paired = assurance(forecast.losses[index], forecast.gains[index], sizes, self._limit)
        agreeing = assurance(forecast.disagreements[index, -1:], 0.0, sizes, self._limit)
        have = self._pool.certifying_images
        remedy = _images_needed(paired.max(1), have, labelled=True)
        if self._limit:
            remedy += f", or {_images_needed(agreeing[:, 0], have + self._pool.frames, labelled=False)}"
        advice = (
            "" if passed else ". Until then the default runs every part, and is slower than the whole model"
        )
        self.shortfalls["accuracy"] = (
            f"{len(self._labels)} validation images certify {'only cautious' if passed else 'no'} early "
            f"exits at an accuracy drop of {self._asked.max_accuracy_drop:g} points. "
            f"More speed takes {remedy}{advice}"
        )

    def _lowest_delta(self) -> float:
        """With a limit on errors, an image that would be declined had better go on to the trunk."""
        if self._asked.max_error is None:
            return 0.0
        confidences = np.sort(self._trial.result(Setting(overrule=OVERRULES[0])).confidence[: self._first])[
            ::-1
        ]
        errors = np.cumsum(1 - confidences) / np.arange(1, len(confidences) + 1)
        return float(confidences[max(0, int((errors <= self._asked.max_error / 100).sum()) - 1)])

    def _abstaining(self, setting: Setting, risk: float) -> Point:
        result = self._trial.result(setting)
        if self._asked.max_error is not None:
            return self._within_error(setting, self._asked.max_error / 100, risk)
        confidences = np.sort(result.confidence[self._first : len(self._labels)])
        count = allowed_count(len(confidences), self.budget, risk)
        if count < 0 < self.budget:
            needed = _with_tuning(math.log(risk) / math.log1p(-self.budget))
            self.shortfalls.setdefault(
                "abstain",
                f"No image is declined: a budget of {self.budget:.2%} takes {needed:,} validation images",
            )
        return Point(setting._replace(abstain=float(confidences[count]) if count >= 0 else 0.0), True)

    def _within_error(self, setting: Setting, limit: float, risk: float) -> Point:
        """Lowers the threshold, from where the test is likeliest to pass, until it fails."""
        result = self._trial.result(setting)
        tuning = np.sort(result.confidence[: self._first])[::-1].astype(np.float64)
        expected, answered = np.cumsum(1 - tuning) / len(tuning), np.arange(1, len(tuning) + 1) / len(tuning)
        start = int(((limit * answered - expected) / np.sqrt(answered)).argmax())
        confidence = result.confidence[self._first : len(self._labels)]
        wrong = (result.label[: len(self._labels)] != self._labels)[self._first :]

        def passes(threshold: float) -> bool:
            answers = wrong[confidence >= threshold]
            return len(answers) > 0 and rate_p(int(answers.sum()), len(answers), limit) <= risk

        passed = list(takewhile(passes, [*tuning[start :: math.ceil(len(tuning) / 200)].tolist(), 0.0]))
        if not passed:
            rate, sizes = expected[start] / answered[start], _SAMPLE_SIZES * answered[start]
            odds = (limit - rate) * np.sqrt(sizes / (limit * (1 - limit))) - math.sqrt(-2 * math.log(risk))
            self.shortfalls.setdefault(
                "error",
                f"An error of {100 * limit:g}% among answers is not certified, so only the surest images are "
                f"answered. It takes {_images_needed(odds, len(wrong), labelled=True)}",
            )
        return Point(setting._replace(abstain=passed[-1] if passed else float(tuning[start])), bool(passed))


def _images_needed(odds: Floats, have: int, labelled: bool) -> str:
    """`odds` is the assurance at each of the sample sizes."""
    enough = _SAMPLE_SIZES[(odds >= _LIKELY) & (have * 1.25 < _SAMPLE_SIZES)]
    kind = "validation images" if labelled else "more unlabelled frames"
    if not len(enough):
        return f"over ten million {kind}"
    count = _with_tuning(enough[0]) if labelled else enough[0] - have
    return f"about {float(f'{count:.2g}'):,.0f} {kind}"


def _with_tuning(certifying: float) -> int:
    """How many validation images leave this many to certify on."""
    total = math.ceil(certifying)
    while total - tuning_images(total) < certifying:
        total = math.ceil(certifying) + tuning_images(total)
    return total
