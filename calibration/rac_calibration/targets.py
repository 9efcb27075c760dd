"""What the user asks of the auto policy."""

from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, replace

from rac_runtime import RacError
from rac_runtime.format.record import Limits
from rac_runtime.labelled.folders import class_label


@dataclass(frozen=True)
class Guarantees(Limits):
    """The limits, checked."""

    def __post_init__(self) -> None:
        for name in ("max_accuracy_drop", "abstain", "max_error"):
            if (value := getattr(self, name)) is not None and not 0 <= value < 100:
                raise RacError(f"{name.replace('_', ' ')} is a percentage from 0 to under 100, not {value}")
        if self.max_latency is not None and not self.max_latency >= 1:
            raise RacError(
                f"hard images run the whole trunk, so max latency is at least 1, not {self.max_latency}"
            )
        if self.max_error == 0:
            raise RacError("no number of images can certify an error of 0: give a max error above it")
        if self.abstain is not None and self.max_error is not None:
            raise RacError("give a no-decision budget or a max error, not both: each decides the other")

    def for_the_record(self) -> Limits:
        return replace(Limits(**asdict(self)), protect=self._protected_names)

    @property
    def _protected_names(self) -> list[str]:
        return [self.protect] if isinstance(self.protect, str) else list(self.protect)

    def protected(self, classes: Sequence[str], validation_labels: Container[int]) -> list[int]:
        names = self._protected_names
        labels = sorted({class_label(name, classes, f"the protected class {name!r}") for name in names})
        if absent := [label for label in labels if label not in validation_labels]:
            raise RacError(
                f"the protected class {classes[absent[0]]} has no validation images to check it on"
            )
        return labels
