"""Where each row's trunk comes from: the paper's architecture trained here, or a stand-in."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rac_benchmarks.papers.published import PAIRS, RAC_TRUNKS
from rac_runtime import RacError

Folder = Annotated[str, Meta(pattern=r"\A\w[\w.-]*\Z")]


class Training(Struct, frozen=True, forbid_unknown_fields=True):
    """rac-train's options."""

    epochs: Annotated[int, Meta(ge=1)]
    width: Annotated[int, Meta(ge=1)] = 64
    batch: Annotated[int, Meta(ge=2)] | None = None
    learning_rate: Annotated[float, Meta(gt=0)] | None = None
    flip: bool = True


class Setup(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Folder
    """Of its folder among the work."""
    pairs: list[str]
    """The papers' rows that it fills."""
    data: Folder
    model: str
    size: int
    trunk: Training | str
    """How to train it, or its file of weights."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    stand_in: Annotated[str, Meta(pattern=r"\A[\w ,./()+-]*\Z")] | None = None
    """What to call it, where it is not the paper's architecture on the paper's data."""
    saw_every_training_image: bool = False
    """Then half of the test images calibrate it."""
    layers: tuple[int, ...] | None = None
    k: int | None = None
    """For RAC, in place of the paper's."""

    @property
    def pixels(self) -> dict[str, Any]:
        return {"size": (self.size, self.size), "crop": 1.0, "mean": self.mean, "std": self.std}

    @property
    def banks(self) -> tuple[tuple[int, ...], int]:
        paper = next(RAC_TRUNKS[pair] for pair in self.pairs if pair in RAC_TRUNKS)
        return self.layers or paper.layers, self.k or paper.k


def as_published(epochs: int) -> list[Setup]:
    def setup(pair: str) -> Setup:
        data, model = pair.split("/")
        size = 64 if data == "tiny-imagenet-200" else 32
        return Setup(f"{data}-{model}", [pair], data, model, size, Training(epochs, flip=data != "mnist"))

    return list(map(setup, PAIRS))


def read_setups(path: Path) -> list[Setup]:
    try:
        setups = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Setup])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RacError(f"{path} is not a list of trunks: {error}") from error
    pairs = [pair for setup in setups for pair in setup.pairs]
    if unknown := set(pairs) - set(PAIRS):
        raise RacError(f"in {path}, {min(unknown)} is none of the papers' rows: {', '.join(PAIRS)}")
    if len(set(pairs)) < len(pairs) or len({setup.name for setup in setups}) < len(setups):
        raise RacError(f"in {path}, two trunks have the same name or fill the same row")
    return setups
