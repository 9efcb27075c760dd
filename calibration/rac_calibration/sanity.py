"""Stops a calibration whose model, preprocessing and labels do not belong together, and says which is off."""

import math
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from rac_calibration.bounds import rate_p
from rac_calibration.policy import outputs_of, trunk_batches
from rac_calibration.trunk import Trunk
from rac_runtime import Preprocessing, RacError
from rac_runtime.confusion import confusion_matrix
from rac_runtime.errors import log
from rac_runtime.intake import batched
from rac_training.datasets import Labelled
from rac_training.options import as_options
from rac_training.scores import Scores, Unfit, as_logits
from rac_training.stored_images import StoredImages

_IMAGES, _IMAGES_PER_CLASS, _MOST_IMAGES = 500, 10, 2000
_NEAR_PERFECT = 0.995
_RISK = 0.001
# An alternative must gain this share of all images, and of those that were wrong.
_GAIN, _GAIN_OF_ERRORS = 0.03, 0.2
_SCREENED_ERRORS, _FINALISTS = 24, 3
_SIDES = (28, 32, 64, 96, 128, 160, 224, 256, 299, 384)
_NEAR_SIDES = 2.4
_POOR = 0.6
_NORMALISATIONS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
)
_MISPLACED_IMAGES = 8
_STEADY = 0.4  # of a class's images, where a weak model would scatter them
_NAMES_IN_A_LINE = 30


def check_size(model: nn.Module, preprocessing: Preprocessing, class_count: int | None) -> int:
    """Returns how many scores the model gives."""
    try:
        return Scores(model, preprocessing, class_count).checked_width()
    except Unfit as error:
        sides = sorted({*_SIDES, preprocessing.height}, key=lambda side: abs(side - preprocessing.height))
        for side in sides:
            for values, advice in (((0.5,) * 3, "three values"), ((0.5,), "one value")):
                if _runs(Scores(model, Preprocessing(side, side, values, values), class_count)):
                    raise RacError(
                        f"{error}. It runs at size {side}, with {advice} in mean and std"
                    ) from error
        raise


def _runs(network: Scores) -> bool:
    try:
        return bool(network.checked_width())
    except RacError:
        return False


class Sanity:
    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, samples: Labelled, images: StoredImages
    ) -> None:
        """`images` are the samples, preprocessed."""
        self._model, self._given, self._samples = model, preprocessing, samples
        self._images = images[: min(_MOST_IMAGES, max(_IMAGES, _IMAGES_PER_CLASS * images.class_count))]

    @cached_property
    def _probabilities(self) -> bool:
        return Scores(self._model, self._given, self._images.class_count).gives_probabilities()

    def check(self, trunk: Trunk, expected: float | None) -> None:
        """A model that reaches the `expected` percentage is not questioned."""
        labels = self._images.labels
        logits = outputs_of(trunk.graph, trunk_batches(self._images, "checking the model"))
        right = logits.argmax(1) == labels
        accuracy = float(right.double().mean())
        if accuracy >= _NEAR_PERFECT:
            log.warning(
                "The model gets %.1f%% of the first %d validation images right. An easy task can reach that. "
                "But if the model was trained on these images, every threshold and guarantee below is wrong",
                100 * accuracy,
                len(labels),
            )
        least = max(0, (expected or 0) / 100 - _GAIN)
        if expected is not None and rate_p(int(right.sum()), len(right), least) > _RISK:
            return
        finding = f"the model gets {accuracy:.0%} of the validation images right"
        confusion = torch.from_numpy(
            confusion_matrix(labels.numpy(), logits.argmax(1).numpy(), logits.shape[1])
        )
        cause = misordered(confusion, self._samples.classes) or self._better_preprocessing(right[:_IMAGES])
        if cause:
            way_out = f" (if all is as you meant, give --expect-accuracy {100 * accuracy:.0f})"
            raise RacError(f"{finding}, {cause}{way_out * (expected is None)}")
        # Guessing as often as the model does: one that always names the commonest class scores just that.
        chance = float(confusion.sum(0).double() @ confusion.sum(1).double()) / len(labels) ** 2
        if expected is not None or (chance < 1 and accuracy < chance + 0.15 * (1 - chance)):
            beside = f"guessing gets {chance:.0%}" if expected is None else f"you expect {expected:g}%"
            raise RacError(
                f"{finding}, and {beside}: check the weights, the class order, and the size, mean and std"
            )

    def _better_preprocessing(self, right: Tensor) -> str | None:
        """Each usual mistake is undone on a few of the errors, and the most promising on all images."""
        errors, hits = (flags.nonzero()[:, 0].tolist() for flags in (~right, right))
        needed = max(_GAIN * len(right), _GAIN_OF_ERRORS * len(errors))
        if len(errors) < needed:
            return None
        screened = errors[:_SCREENED_ERRORS]
        promise = {
            other: self._right(other, screened) for other in self._alternatives(len(hits) / len(right))
        }
        gains = {}
        for other in sorted(promise, key=promise.__getitem__, reverse=True)[:_FINALISTS]:
            hopeful = promise[other] > _GAIN_OF_ERRORS * len(screened)
            if hopeful and (gained := self._right(other, errors)) >= needed:
                lost = len(hits) - self._right(other, hits)
                if gained - lost >= needed and rate_p(lost, gained + lost, 0.5) <= _RISK:
                    gains[other] = gained - lost
        if not gains:
            return None
        best = max(gains, key=gains.__getitem__)
        same_shape = replace(best, mean=self._given.mean, std=self._given.std) == self._given
        kind = "normalisation" if same_shape else "size"
        return (
            f"and {(len(hits) + gains[best]) / len(right):.0%} with {as_options(best, self._given)}: "
            f"its {'channel order' if best.bgr != self._given.bgr else kind} is probably wrong"
        )

    def _alternatives(self, accuracy: float) -> Iterator[Preprocessing]:
        given, channels = self._given, len(self._given.mean)
        measured = self._images[: _SCREENED_ERRORS * 4].pixels().float() / 255
        own = tuple(
            tuple(round(v, 3) for v in of((0, 1, 2)).tolist()) for of in (measured.mean, measured.std)
        )
        for mean, std in (*_NORMALISATIONS, own):
            if min(std) > 0:
                yield replace(given, mean=(mean * 3)[:channels], std=(std * 3)[:channels])
        yield replace(given, bgr=not given.bgr)
        yield replace(given, squash=not given.squash, crop=1.0)
        for side in _SIDES:
            if accuracy < _POOR or abs(math.log(side / given.height)) < math.log(_NEAR_SIDES):
                yield replace(given, height=side, width=side)

    def _right(self, other: Preprocessing, rows: Sequence[int]) -> int:
        """None are, where the model does not run."""
        network, right = Scores(self._model, other, self._images.class_count).eval(), 0
        for batch in batched(rows if _runs(network) else [], 8):
            images = self._images[batch]
            pixels = np.stack([other.prepare(self._samples[index][0]) for index in images.origins.tolist()])
            with torch.no_grad():
                logits = as_logits(network(torch.from_numpy(pixels)), self._probabilities)
            right += int((logits.argmax(1) == images.labels).sum())
        return right


def misordered(confusion: Tensor, classes: Sequence[str]) -> str | None:
    """Where the model keeps naming classes in each other's place. `confusion` is [true, predicted]."""
    counts = confusion.numpy()
    # A class moves only on the evidence of two images, and its first is put down to choosing the best.
    _, outputs = linear_sum_assignment(counts + 1.5 * np.eye(len(counts), dtype=np.float32), maximize=True)
    moved = np.flatnonzero(outputs != np.arange(len(counts)))
    gains, lost = (counts[moved, outputs[moved]] - 1).clip(0), counts[moved, moved].sum()
    steady = counts[moved, outputs[moved]].sum() >= _STEADY * counts[moved].sum()
    if not steady or np.count_nonzero(gains) < 2 or gains.sum() < max(_MISPLACED_IMAGES, 4 * lost):
        return None
    worst = moved[gains.argmax()]
    order = ",".join(classes[label] for label in outputs.argsort())
    return f"and says {classes[outputs[worst]]} for {classes[worst]}: the class order is probably wrong. " + (
        f"Try --classes {shlex.quote(order)}" if len(classes) <= _NAMES_IN_A_LINE else "Give --classes"
    )
