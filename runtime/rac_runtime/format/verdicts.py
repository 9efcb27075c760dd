"""What a gate says of each image, and the result that a caller gets from it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rac_runtime.errors import BadArgument

# A gate's output, a float32 row per image. One tensor means one copy from the device.
ACTION, LABEL, CONFIDENCE = range(3)


class Action(IntEnum):
    GO_ON = 0
    ANSWER = 1
    NO_DECISION = 2


_ANSWER = Action.ANSWER.value


class Decision(NamedTuple):
    """One image of a stream: its place there, from 0, and the fields of `Result`."""

    position: int
    label: int
    decided: bool
    confidence: float
    exit: int


class Result(NamedTuple):
    """One entry per image."""

    label: NDArray[np.int64]
    """The best guess, always a valid class."""
    decided: NDArray[np.bool_]
    """False means no decision."""
    confidence: NDArray[np.float32]
    """The estimated probability that the label is right, comparable across exits."""
    exit: NDArray[np.int64]
    """The stage that ended the image, from 0."""

    @classmethod
    def from_verdicts(cls, verdicts: NDArray[np.float32], exits: NDArray[np.int64]) -> "Result":
        """Engines differ in how they compare NaN, so one may have slipped through its gate."""
        sound = verdicts[:, CONFIDENCE] >= 0
        decided, confidence = sound & (verdicts[:, ACTION] == _ANSWER), np.fmax(verdicts[:, CONFIDENCE], 0)
        return cls(verdicts[:, LABEL].astype(np.int64), decided, confidence, exits)

    @classmethod
    def of_first_verdicts(cls, verdicts: NDArray[np.float32]) -> "Result":
        """Given every stage's verdict on every image, what the scheduler would return."""
        exits = (verdicts[:, :, ACTION] != Action.GO_ON.value).argmax(0)
        return cls.from_verdicts(verdicts[exits, np.arange(len(exits))], exits)

    @classmethod
    def of_one(cls, verdict: Sequence[float], stage: int) -> "Result":
        """As `from_verdicts`, in a third of the time, which counts when one image takes 100 microseconds."""
        sound = verdict[CONFIDENCE] >= 0
        return cls(
            np.array([verdict[LABEL]], np.int64),
            np.array([sound and verdict[ACTION] == _ANSWER]),
            np.array([verdict[CONFIDENCE] if sound else 0], np.float32),
            np.array([stage], np.int64),
        )

    @classmethod
    def join(cls, results: Sequence["Result"]) -> "Result":
        return cls(*(np.concatenate(column) for column in zip(*results, strict=True)))

    def copied_to(self, out: Sequence[Any]) -> "Result":
        """Returns the parts of those arrays that were filled."""
        if not (isinstance(out, tuple) and len(out) == len(self) and all(map(_has_room, out, self))):
            count = len(self.label)
            raise BadArgument(f"out needs four writable arrays of {count} or more, as Result.empty makes")
        filled: list[Any] = [column[: len(self.label)] for column in out]
        for target, source in zip(filled, self, strict=True):
            target[:] = source
        return Result(*filled)

    @classmethod
    def empty(cls, count: int) -> "Result":
        return cls.from_verdicts(np.zeros((count, 3), np.float32), np.zeros(count, np.int64))

    def rows(self, chosen: slice | NDArray[Any]) -> "Result":
        return Result._make(column[chosen] for column in self)

    def same_decision(self, other: "Result") -> NDArray[np.bool_]:
        same = (self.label == other.label) & (self.decided == other.decided) & (self.exit == other.exit)
        return np.asarray(same)


def _has_room(theirs: object, ours: Any) -> bool:
    if not isinstance(theirs, np.ndarray) or theirs.ndim != 1 or not theirs.flags.writeable:
        return False
    least = np.int32 if ours.dtype == np.int64 else ours.dtype
    return len(theirs) >= len(ours) and np.can_cast(least, theirs.dtype)
