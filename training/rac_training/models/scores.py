"""A model's class scores, among whatever else it returns."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rac_runtime import Preprocessing, RacError
from rac_runtime.errors import summary
from rac_training.models.normalise import Normalise

TWO_FROM_ONE = (-0.5, 0.5)
"""Times the one logit of a binary model, these are two logits with the same probabilities."""
_LEAST_PROBABILITY = 1e-7
_KEYS = ("logits", "logit", "scores", "out", "output", "outputs")


class WithSpareOutputs(nn.Module):
    """A model, and for each of its first outputs whether it stands for a class."""

    def __init__(self, model: nn.Module, is_class: Sequence[bool]) -> None:
        super().__init__()
        self.model, self.is_class = model, list(is_class)


class Scores(nn.Module):
    """From uint8 images to [images, outputs], spare ones too. With no `class_count`, any number will do."""

    def __init__(self, model: nn.Module, preprocessing: Preprocessing, class_count: int | None) -> None:
        super().__init__()
        self.class_outputs = list(range(class_count or 0))
        """The output that stands for each class."""
        if isinstance(model, WithSpareOutputs):
            self.class_outputs = [output for output, flag in enumerate(model.is_class) if flag]
            class_count, model = len(model.is_class), model.model
        self.normalise, self.model = Normalise(preprocessing), model
        self._preprocessing, self._class_count = preprocessing, class_count

    def forward(self, images: Tensor) -> Tensor:
        return self._scores(self.normalise(images))

    def _scores(self, images: Tensor) -> Tensor:
        returned = self.model(images)
        outputs = {key: value for key, value in _tensors(returned).items() if _has_rows(value, images)}
        if not outputs:
            shape = list(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
            raise RacError(f"the model must return a row of class scores for each image, not this {shape}")
        widths = {key: value.shape[1] if value.ndim > 1 else 1 for key, value in outputs.items()}
        fitting = [key for key, width in widths.items() if self._class_count in (None, width)]
        fitting = fitting or [key for key, width in widths.items() if (width, self._class_count) == (1, 2)]
        if not fitting:  # spare outputs, where the wider tensor cannot be the model's features
            sure = [key for key in widths if key in _KEYS or len(set(widths.values())) == 1]
            fitting = [key for key in sure if widths[key] > (self._class_count or 0)]
        if not fitting:
            given = " and ".join(map(str, widths.values()))
            raise RacError(
                f"the model gives {given} scores an image, but there are {self._class_count} classes"
            )
        chosen = [key for key in _KEYS if key in fitting] or fitting
        if chosen is fitting and len(fitting) > 1 and isinstance(returned, Mapping):
            raise RacError(f'name the model\'s class scores "logits": they could be {" or ".join(fitting)}')
        return outputs[chosen[0]].reshape(-1, widths[chosen[0]])

    def gives_probabilities(self) -> bool:
        """Whether a softmax or sigmoid follows the last layer, and the scores on a trial look the part."""
        with torch.enable_grad():
            scores = self.eval()._scores(self.normalise(self._blank()).requires_grad_().clone())
        values = scores.detach().nan_to_num(1 / scores.shape[1])
        sums_to_one = scores.shape[1] == 1 or bool((values[0].sum() - 1).abs() < 1e-3)
        return sums_to_one and bool(((values >= 0) & (values <= 1)).all()) and _squashes(scores.grad_fn)

    def checked_width(self) -> int:
        """How many scores it gives, on a trial with blank images."""
        try:
            with torch.no_grad():
                return int(self.eval()(self._blank()).shape[1])
        except RacError:
            raise
        except Exception as error:  # the user's code may raise anything
            pixels = self._preprocessing
            raise Unfit(
                f"the model fails on {len(pixels.mean)}x{pixels.height}x{pixels.width} images "
                f"(check size, mean and std): {summary(error)}"
            ) from error

    def _blank(self) -> Tensor:
        return self.normalise.scale.new_zeros((2, *self._preprocessing.shape), dtype=torch.uint8)


class Unfit(RacError):
    """The model does not take images of this shape."""


def as_logits(scores: Tensor, probabilities: bool) -> Tensor:
    if scores.shape[1] > 1:
        return scores.clamp_min(_LEAST_PROBABILITY).log() if probabilities else scores
    return (scores.logit(_LEAST_PROBABILITY) if probabilities else scores) * scores.new_tensor(TWO_FROM_ONE)


def _squashes(step: torch.autograd.graph.Node | None) -> bool:
    if step is None or step.name().startswith(("Addmm", "Mm", "Convolution")):
        return False
    return step.name().startswith(("Sigmoid", "Softmax")) or any(_squashes(s) for s, _ in step.next_functions)


def _tensors(returned: object) -> dict[str, Tensor]:
    if isinstance(returned, Tensor):
        return {"": returned}
    items = enumerate(returned) if isinstance(returned, tuple | list) else {}.items()
    if isinstance(returned, Mapping):
        items = returned.items()
    elif hasattr(returned, "_asdict"):  # a named tuple
        items = returned._asdict().items()
    return {str(key).lower(): value for key, value in items if isinstance(value, Tensor)}


def _has_rows(value: Tensor, images: Tensor) -> bool:
    flat = all(size == 1 for size in value.shape[2:])
    return value.is_floating_point() and value.ndim > 0 and value.shape[0] == images.shape[0] and flat
