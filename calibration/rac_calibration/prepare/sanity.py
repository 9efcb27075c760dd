"""Stops a calibration whose model, preprocessing and labels do not belong together, and says which is off."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from rac_calibration.graph.trunk import Trunk
from rac_calibration.prepare.class_order import better_outputs
from rac_calibration.prepare.passes import outputs_of, trunk_batches
from rac_calibration.proof.bounds import rate_p
from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import log
from rac_runtime.pixels.intake import batched
from rac_training.data.datasets import Labelled
from rac_training.data.stored_images import StoredImages
from rac_training.models.scores import Scores, Unfit, as_logits
from rac_training.options import as_options

NO_CLASS = "_"
"""In --classes, an output that stands for no class."""
_IMAGES, _IMAGES_PER_CLASS, _MOST_IMAGES = 500, 10, 2000
_NEAR_PERFECT = 0.995
_RISK = 0.001
# An alternative must gain this share of all images, and of those that were wrong.
_GAIN, _GAIN_OF_ERRORS = 0.03, 0.2
_SCREENED, _FINALISTS, _MOST_MISTAKES = 24, 3, 3
_SIDES = (28, 32, 64, 96, 128, 160, 224, 256, 299, 384)
_NEAR_SIDES = 2.4
_POOR = 0.6
_NORMALISATIONS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.5,), (0.5,)),
    ((0.0,), (1.0,)),
    ((0.0,), (1 / 255,)),
)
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


@dataclass(frozen=True, eq=False)
class _Reading:
    """One guess at how the model was meant to be used, and what it answers then."""

    pixels: Preprocessing
    outputs: list[int]
    """The output that stands for each class."""
    guesses: Tensor
    labels: Tensor

    @property
    def right(self) -> Tensor:
        return self.guesses == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.right.double().mean())

    @property
    def chance(self) -> float:
        """Guessing as often as the model does: one that always names the commonest class scores just that."""
        true, guessed = (
            x.bincount(minlength=len(self.outputs)).double() for x in (self.labels, self.guesses)
        )
        return float(true @ guessed) / len(self.labels) ** 2

    @property
    def only_guesses(self) -> bool:
        return self.chance < 1 and self.accuracy < self.chance + 0.15 * (1 - self.chance)

    @property
    def clear_gain(self) -> float:
        """The share of all images that another reading must gain."""
        return max(_GAIN, _GAIN_OF_ERRORS * (1 - self.accuracy))

    def beats(self, other: "_Reading") -> bool:
        if self.pixels == other.pixels:  # another order has passed a test of its own
            return self.accuracy > other.accuracy
        ours, theirs = self.right[:_IMAGES], other.right[:_IMAGES]
        gained, lost = int((ours & ~theirs).sum()), int((theirs & ~ours).sum())
        clear = gained - lost >= other.clear_gain * len(ours) and rate_p(lost, gained + lost, 0.5) <= _RISK
        return clear and not self.only_guesses


class Sanity:
    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, samples: Labelled, images: StoredImages
    ) -> None:
        """`images` are the samples, preprocessed."""
        self._model, self._given, self._samples = model, preprocessing, samples
        self._images = images[: min(_MOST_IMAGES, max(_IMAGES, _IMAGES_PER_CLASS * images.class_count))]
        self._network = Scores(model, preprocessing, images.class_count).eval()
        self._stated = self._network.class_outputs
        self._known: dict[tuple[Preprocessing, int], Tensor] = {}

    def check(self, trunk: Trunk, expected: float | None) -> None:
        """A model that reaches the `expected` percentage is not questioned."""
        rows = list(range(len(self._images)))
        readings = self._readings(self._given, self._own_scores(trunk), rows, self._stated)
        given = readings[0]
        if given.accuracy >= _NEAR_PERFECT:
            log.warning(
                "The model gets %.1f%% of the first %d validation images right. An easy task can reach that. "
                "But if the model was trained on these images, every threshold and guarantee below is wrong",
                100 * given.accuracy,
                len(rows),
            )
        least = max(0, (expected or 0) / 100 - _GAIN)
        if expected is not None and rate_p(int(given.right.sum()), len(rows), least) > _RISK:
            return
        finding = f"the model gets {given.accuracy:.0%} of the validation images right"
        if cause := self._cause(readings):
            way_out = f" (if all is as you meant, give --expect-accuracy {100 * given.accuracy:.0f})"
            raise RacError(f"{finding}, {cause}{way_out * (expected is None)}")
        if expected is not None or given.only_guesses:
            beside = f"guessing gets {given.chance:.0%}" if expected is None else f"you expect {expected:g}%"
            raise RacError(
                f"{finding}, and {beside}: check the weights, the class order, and the size, mean and std"
            )

    def _own_scores(self, trunk: Trunk) -> Tensor:
        batches = trunk_batches(self._images, "checking the model")
        if (width := self._network.checked_width()) <= len(self._stated):
            return outputs_of(trunk.graph, batches)
        if self._network.model is self._model:
            if width < 2 * len(self._stated):
                raise RacError(
                    f"the model has {width} outputs, and there are {len(self._stated)} classes: "
                    "add the images of any that is missing, "
                    f"or give --classes with {NO_CLASS} for each output that is no class"
                )
            log.warning(
                "The model has %d outputs. The first %d stand for the classes, and the others are never an "
                "answer. If that is wrong, give --classes with %s for each output that is no class",
                width,
                len(self._stated),
                NO_CLASS,
            )
        with torch.no_grad():  # the trunk has lost the spare outputs, among which a class may hide
            return torch.cat([self._network(images) for images in batches])

    def _cause(self, readings: list[_Reading]) -> str | None:
        """Undoes one usual mistake after another, for as long as that helps, and names the best outcome."""
        start, explored = self._best(readings), list[_Reading]()
        while start not in explored and len(explored) <= _MOST_MISTAKES:
            explored.append(start)
            readings = [*readings, *self._near(start, {reading.pixels for reading in readings})]
            start = self._best(readings)
        if start is readings[0]:
            return None
        rivals = [
            f". It also gets {rival.accuracy:.0%} with {self._options(rival)}, so check which is true"
            for rival in readings[1:]
            if rival.outputs != start.outputs
            and len(self._mistakes(rival)) <= len(self._mistakes(start))
            and rival.accuracy > start.accuracy - _GAIN
        ]
        mistakes = self._mistakes(start)
        return (
            f"and {start.accuracy:.0%} with {self._options(start)}: its {' and '.join(mistakes)} "
            f"{'are' if mistakes[1:] else 'is'} probably wrong{''.join(rivals[:1])}"
        )

    def _best(self, readings: list[_Reading]) -> _Reading:
        """A reading that needs more mistakes must do clearly better than the best with fewer."""
        best, *others = sorted(readings, key=lambda r: (len(self._mistakes(r)), -r.accuracy))
        for reading in others:
            best = reading if reading.beats(best) else best
        return best

    def _near(self, start: _Reading, tried: set[Preprocessing]) -> Iterator[_Reading]:
        """Each usual mistake is undone on a few images, and the most promising on all of them."""
        errors, hits = (flags[:_IMAGES].nonzero()[:, 0].tolist() for flags in (~start.right, start.right))
        room = bool(errors) and 1 - start.accuracy >= _GAIN
        others = [pixels for pixels in self._alternatives(start) if pixels not in tried]
        # Swapped channels can pass for swapped classes, which a few images cannot tell apart.
        if room or start.outputs != self._stated:
            for pixels in (pixels for pixels in others if pixels.bgr != start.pixels.bgr):
                yield from self._try(pixels, sorted(errors + hits), start.outputs)
        others = [pixels for pixels in others if room and pixels.bgr == start.pixels.bgr]
        promise = {pixels: self._promise(pixels, start, errors, hits) for pixels in others}
        for pixels in sorted(filter(promise.__getitem__, promise), key=promise.__getitem__)[-_FINALISTS:]:
            if start.accuracy < _POOR or self._mends(pixels, start, errors):
                yield from self._try(pixels, sorted(errors + hits), start.outputs)

    def _promise(self, pixels: Preprocessing, start: _Reading, errors: list[int], hits: list[int]) -> float:
        """Its likely accuracy, or 0. Images that were right count too, or one constant answer would win."""
        errors, hits = errors[:_SCREENED], hits[:_SCREENED]
        if start.accuracy >= _POOR and not self._mends(pixels, start, errors):
            return 0.0
        weights = torch.tensor(
            [(1 - start.accuracy) / len(errors) for _ in errors] + [start.accuracy / len(hits) for _ in hits]
        )
        readings = self._try(pixels, errors + hits, start.outputs)
        return max((float(weights[reading.right].sum()) for reading in readings), default=0.0)

    def _mends(self, pixels: Preprocessing, start: _Reading, errors: list[int]) -> bool:
        readings = self._try(pixels, errors, start.outputs)
        return any(
            r.accuracy >= _GAIN_OF_ERRORS for r in readings if r.outputs in (start.outputs, self._stated)
        )

    def _alternatives(self, start: _Reading) -> Iterator[Preprocessing]:
        pixels, channels = start.pixels, len(start.pixels.mean)
        measured = self._images[: _SCREENED * 4].pixels().float() / 255
        measured = measured.flip(3) if pixels.bgr else measured
        own = tuple(
            tuple(round(v, 3) for v in of((0, 1, 2)).tolist()) for of in (measured.mean, measured.std)
        )
        for mean, std in (*_NORMALISATIONS, own):
            if min(std) > 0:
                yield replace(pixels, mean=(mean * 3)[:channels], std=(std * 3)[:channels])
        if channels > 1:
            yield replace(pixels, bgr=not pixels.bgr)
        yield replace(pixels, background=(0, 0, 0))  # what dropping the alpha channel usually shows
        yield replace(pixels, squash=not pixels.squash, crop=1.0)
        for side in _SIDES:
            if start.accuracy < _POOR or abs(math.log(side / pixels.height)) < math.log(_NEAR_SIDES):
                yield replace(pixels, height=side, width=side)

    def _try(self, pixels: Preprocessing, rows: list[int], outputs: list[int]) -> list[_Reading]:
        """There are none where the model, or an image, cannot be used in this way."""
        network = Scores(self._model, pixels, self._images.class_count).eval()
        try:
            network.checked_width()
            for batch in batched([row for row in rows if (pixels, row) not in self._known], 8):
                with torch.no_grad():
                    scores = network(self._prepared(pixels, batch))
                if scores.shape[1] == 1:
                    scores = as_logits(scores, self._gives_probabilities)
                self._known |= {(pixels, row): values for row, values in zip(batch, scores, strict=True)}
        except RacError:
            return []
        return self._readings(pixels, torch.stack([self._known[pixels, row] for row in rows]), rows, outputs)

    def _prepared(self, pixels: Preprocessing, rows: list[int]) -> Tensor:
        """Normalisation and channel order are the network's work, so the stored images serve for any."""
        if replace(self._given, mean=pixels.mean, std=pixels.std, bgr=pixels.bgr) == pixels:
            return self._images.pixels(rows)
        sources = (self._samples[index][0] for index in self._images.origins[rows].tolist())
        return torch.from_numpy(np.stack([*map(pixels.prepare, sources)]))

    @cached_property
    def _gives_probabilities(self) -> bool:
        return self._network.gives_probabilities()

    def _readings(
        self, pixels: Preprocessing, scores: Tensor, rows: list[int], outputs: list[int]
    ) -> list[_Reading]:
        """In the stated order, in that of `outputs`, and in any that the scores themselves speak for."""
        labels = self._images.labels[rows]
        better = better_outputs(labels.numpy(), scores.argmax(1).numpy(), self._stated)
        orders = dict.fromkeys(tuple(order) for order in (self._stated, outputs, better) if order)
        return [_Reading(pixels, list(o), scores[:, list(o)].argmax(1), labels) for o in orders]

    def _mistakes(self, reading: _Reading) -> list[str]:
        ours, given = reading.pixels, self._given
        differs = {
            "normalisation": (ours.mean, ours.std) != (given.mean, given.std),
            "channel order": ours.bgr != given.bgr,
            "background": ours.background != given.background,
            "size": (ours.shape, ours.crop, ours.squash) != (given.shape, given.crop, given.squash),
            "class order": reading.outputs != self._stated,
        }
        return [mistake for mistake, made in differs.items() if made]

    def _options(self, reading: _Reading) -> str:
        options = as_options(reading.pixels, self._given)
        if reading.outputs != self._stated:
            options += f" {_as_classes_option(self._samples.classes, self._stated, reading.outputs)}"
        return options.strip()


def _as_classes_option(classes: Sequence[str], stated: list[int], outputs: list[int]) -> str:
    names = [NO_CLASS] * (max(outputs) + 1)
    for name, output in zip(classes, outputs, strict=True):
        names[output] = name
    if len(names) <= _NAMES_IN_A_LINE:
        return f"--classes {shlex.quote(','.join(names))}"
    name, output = next((n, new) for n, old, new in zip(classes, stated, outputs, strict=True) if old != new)
    return f"--classes and a file that names each output in order, such as {name} on line {output + 1}"
