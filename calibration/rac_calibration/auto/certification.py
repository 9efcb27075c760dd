"""Draws up a cascade's ladder from the tuning images, has it proven, and says what held it back."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from rac_calibration.auto.cascade import Cascade, Trial
from rac_calibration.auto.forecast import OVERRULES, Forecast
from rac_calibration.auto.pool import TRUNK, Pool
from rac_calibration.parts.gates import SoftmaxGate, first_verdict
from rac_calibration.proof.abstention import expected_errors
from rac_calibration.proof.bounds import assurance, classes_that_lose
from rac_calibration.proof.outcomes import Outcomes
from rac_calibration.proof.points import PAYS, Proof
from rac_calibration.proof.sample_sizes import SIZES, images_needed
from rac_calibration.targets import Guarantees
from rac_runtime.format.plan import DEFAULT_POINT
from rac_runtime.format.record import Ladder, Rung

_MOST_DECLINED = 0.1
_CAREFUL_DOUBT = 1 / 3  # of the trunk's error rate
_HOPELESS = -2.5


class Certification:
    def __init__(
        self, pool: Pool, cascade: Cascade, forecast: Forecast, asked: Guarantees, protected: Sequence[int]
    ) -> None:
        self._pool, self._forecast, self._asked = pool, forecast, asked
        self._limit = asked.max_accuracy_drop / 100
        tuning = Trial(cascade, pool.logits, pool.tuning)
        claims = forecast.claims(self._limit, pool.certifying_images, pool.unlabelled_images)
        floor = self._lowest_delta(tuning)
        self._claims = [claim for claim in claims if cascade.members and claim.rung.delta >= floor]
        self.ladder = self._ladder(tuning, cascade)

        self.outcomes = Outcomes(
            Trial(cascade, pool.logits, slice(None)).result,
            first_verdict([SoftmaxGate()(pool.logits[TRUNK])]),
            pool.labels.numpy(),
            len(pool.class_sizes),
            pool.tuning.stop,
        )
        error = float(1 - self.outcomes.model_right.mean())
        self.budget = min(error, _MOST_DECLINED) if asked.abstain is None else asked.abstain / 100
        self.proof = Proof(self.ladder, self.outcomes, asked, self.budget, protected)
        self.points, passed, abstention = self.proof.run()
        found = {"accuracy": self._held_back(passed), "abstention": abstention}
        self.shortfalls = {target: text for target, text in found.items() if text}
        """What the images could not support, and how many would."""

    def unchecked_classes(self) -> list[int]:
        """Those with so few right answers that losing all of them could be chance."""
        outcomes = self.outcomes
        right = np.bincount(outcomes.labels[outcomes.model_right], minlength=outcomes.classes)
        few: list[int] = np.flatnonzero(~classes_that_lose(right, 0 * right)).tolist()
        return few

    def _lowest_delta(self, tuning: Trial) -> float:
        """With a limit on errors, an image that would be declined had better go on to the trunk."""
        if self._asked.max_error is None:
            return 0.0
        thresholds, _, errors = expected_errors(
            tuning.result(Rung(1.0, OVERRULES[0]).thresholds()).confidence
        )
        return float(thresholds[errors <= self._asked.max_error / 100].min(initial=thresholds[0]))

    def _ladder(self, tuning: Trial, cascade: Cascade) -> Ladder:
        deltas, forecast = [claim.rung.delta for claim in self._claims], self._forecast
        # The careful rung is the fastest whose early answers are all far safer than the trunk's on average.
        error = float(1 - tuning.dispute.trunk.confidence.mean())
        safe = [delta for delta in deltas if 1 - delta <= _CAREFUL_DOUBT * error]
        drops = zip(deltas, (forecast.losses - forecast.gains)[:, 0], strict=False)
        return Ladder(
            rungs=tuple(claim.rung for claim in takewhile(lambda c: c.assurance > _HOPELESS, self._claims)),
            careful_delta=min(safe or deltas[:1], default=1.0),
            bold=tuple(Rung(delta, float(OVERRULES[0])) for delta, drop in drops if drop <= self._limit)[
                ::-1
            ],
            exit_costs=tuple(map(float, cascade.costs)),
        )

    def _held_back(self, passed: Sequence[Rung]) -> str:
        """Why the default is slower than even the careful point should be, if it is."""
        delta, claims = self.points[DEFAULT_POINT].thresholds["delta"], self._claims
        if delta <= self.ladder.careful_delta:
            return ""
        careful = [claim.rung.delta for claim in claims].index(self.ladder.careful_delta)
        wanted = max(careful, next((i for i, c in enumerate(claims) if c.cost <= PAYS), len(claims) - 1))
        if claims[wanted].rung in passed:
            causes = "save too little, hurt a class or hide errors"
            unproven = ", or cannot be proven to keep to --max-error" * (self._asked.max_error is not None)
            return f"The default is slow: faster settings {causes}{unproven}"
        alone = delta == 1
        fast = ", and the fast point is uncertified" * (self.points["fast"] != self.points[DEFAULT_POINT])
        advice = f". Until then the default runs the model alone{fast}" * alone
        return (
            f"{len(self._pool.labels)} validation images certify {'no useful' if alone else 'only cautious'} "
            f"early exits at an accuracy drop of {self._asked.max_accuracy_drop:g} points. "
            f"More speed takes {self._remedy(wanted)}{advice}"
        )

    def _remedy(self, index: int) -> str:
        forecast, sizes = self._forecast, SIZES[:, None]
        paired = assurance(forecast.losses[index], forecast.gains[index], sizes, self._limit)
        agreeing = assurance(forecast.disagreements[index, -1:], 0.0, sizes, self._limit)
        have = self._pool.certifying_images
        # Unlabelled images cannot help where the parts disagree with the trunk more often than the limit.
        remedies = (
            images_needed(paired.max(1), have, labelled=True, otherwise=""),
            images_needed(agreeing[:, 0], have + self._pool.unlabelled_images, labelled=False, otherwise=""),
        )
        return ", or ".join(filter(None, remedies)) or "a larger --max-accuracy-drop"
