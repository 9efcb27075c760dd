"""What work costs on a target device, so that calibration can choose parts for it."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rac_runtime.errors import RacError

Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Work(NamedTuple):
    """For one image."""

    parts: float
    macs: float
    weights: float


class CostProfile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Seconds per image, as a linear function of the work."""

    target: str
    per_part: Seconds
    per_mac: Seconds
    per_weight: Seconds

    def __post_init__(self) -> None:
        if not self.per_part + self.per_mac + self.per_weight > 0:
            raise ValueError("nothing takes any time")

    def seconds(self, work: Work) -> float:
        return self.per_part * work.parts + self.per_mac * work.macs + self.per_weight * work.weights

    @classmethod
    def fitted(cls, target: str, works: Sequence[Work], seconds: Sequence[float]) -> "CostProfile":
        """The rates, none negative, with the least squared relative error."""
        design = np.array(works) / np.array(seconds)[:, None]
        scale = np.maximum(design.max(0), 1e-30)
        design /= scale
        fits = []
        for columns in (list(c) for count in (1, 2, 3) for c in combinations(range(3), count)):
            rates = np.zeros(3)
            rates[columns] = np.linalg.lstsq(design[:, columns], np.ones(len(design)), rcond=None)[0]
            fits.append(rates.clip(0))
        best = min(fits, key=lambda rates: float(np.square(design @ rates - 1).sum()))
        return cls(target, *(best / scale).tolist())

    @classmethod
    def read(cls, path: Path) -> "CostProfile":
        try:
            return msgspec.json.decode(path.read_text("utf-8-sig"), type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RacError(f"{path} is not a cost profile from rac-bench --cost-profile: {error}") from error
