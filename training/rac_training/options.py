"""What rac-train and rac-calibrate both ask about a model. Needs no torch."""

import re
from collections.abc import Mapping
from typing import Any, get_args

import click
import msgspec
from PIL import ImageColor

from rac_runtime import Preprocessing, RacError
from rac_runtime.commands.base import Callback, choice, image_size, numbers
from rac_runtime.pixels.images import WHITE, Interpolation

MODELS = (
    "timm:NAME, torchvision:NAME, file.py:builder, module:builder, a .pt2 file, vgg16, resnet18, resnet34."
)
PIXEL_OPTIONS = tuple("size mean std crop interpolation squash bgr background depth allow_dark".split())
_NEEDED = {"height": "--size", "mean": "--mean", "std": "--std"}


def colour(text: str) -> tuple[int, ...]:
    """`black`, `#808080`, `128,128,128`, or `128` for a grey."""
    digits = text.strip()
    if re.fullmatch(r"[0-9a-fA-F]{6}|0\d\d", digits) and digits.strip("0"):
        grey = int(digits) if digits.isdigit() and int(digits) <= 255 else 128
        raise click.BadParameter(f"{text!r} is ambiguous: write '#{digits}' for hex, or a grey as {grey}")
    try:
        levels = numbers(int)(text) if text.strip("[( ")[:1].isdigit() else ImageColor.getrgb(text.strip())
    except (ValueError, click.BadParameter):
        raise ValueError(f"{text!r} is not a colour such as black, '#808080' or 128,128,128") from None
    levels = levels * 3 if len(levels) == 1 else levels
    if len(levels) == 3 and {1} <= set(levels) <= {0, 1} and not digits.startswith("#"):
        full, faint = ",".join(str(255 * level) for level in levels), bytes(levels).hex()
        raise click.BadParameter(f"{text!r} is ambiguous: write {full}, or '#{faint}' for nearly black")
    return levels


def model_options(callback: Callback) -> Callback:
    options = [
        click.option("--weights-key", help="Which weights of a checkpoint with several, such as model_ema."),
        click.option("--size", type=image_size, help="The model's input: SIDE or HEIGHTxWIDTH."),
        click.option("--mean", type=numbers(float), help="Per channel, on pixels from 0 to 1."),
        click.option("--std", type=numbers(float), help="Per channel."),
        click.option("--crop", type=float, help="The central fraction of a photo to keep."),
        click.option("--interpolation", type=choice(*get_args(Interpolation))),
        click.option(
            "--squash/--no-squash", default=None, help="Stretch photos to size, with no side cut off."
        ),
        click.option("--bgr/--rgb", default=None, help="The model takes blue first, as OpenCV reads images."),
        click.option("--background", type=colour, help="Shows through transparent pixels.  [default: white]"),
        click.option(
            "--depth", type=click.IntRange(8, 16), help="The bits that 16-bit files use.  [default: found]"
        ),
        click.option(
            "--allow-dark/--refuse-dark",
            default=None,
            help="Take 16-bit files that stay under a sixteenth of that range as dark images.",
        ),
    ]
    for option in reversed(options):
        callback = option(callback)
    return callback


def given_pixels(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Preprocessing` that these options set."""
    given = {name: options[name] for name in PIXEL_OPTIONS if options.get(name) is not None}
    return dict(zip(("height", "width"), given.pop("size", ()), strict=False)) | given


def known_pixels(
    given: Mapping[str, Any], recorded: Preprocessing | None, carried: Mapping[str, Any]
) -> dict[str, Any]:
    """Someone who gives size, mean and std has a recipe of their own, so a zoo's crop does not apply."""
    if recorded:
        return msgspec.structs.asdict(recorded) | dict(given)
    return dict(given) if _NEEDED.keys() <= given.keys() else {**carried, **given}


def complete(fields: Mapping[str, Any]) -> Preprocessing:
    if missing := [flag for name, flag in _NEEDED.items() if name not in fields]:
        raise RacError(f"give {', '.join(missing)}, as in training: the model and its weights do not say")
    return Preprocessing(**fields)


def as_options(pixels: Preprocessing, unlike: Preprocessing | None = None) -> str:
    """As they are typed: all of them, or those that differ from `unlike`."""

    def spelt(p: Preprocessing) -> list[str]:
        return [
            f"--size {p.height}" + f"x{p.width}" * (p.width != p.height),
            "--mean {} --std {}".format(*(",".join(f"{v:.4g}" for v in vs) for vs in (p.mean, p.std))),
            f"--crop {p.crop:.4g}",
            f"--interpolation {p.interpolation}",
            "--squash" if p.squash else "--no-squash",
            "--bgr" if p.bgr else "--rgb",
            "--background {},{},{}".format(*p.background),
            f"--depth {p.depth}" if p.depth else "",
            "--allow-dark" if p.allow_dark else "--refuse-dark",
        ]

    defaults = ["--no-squash", "--rgb", "--background {},{},{}".format(*WHITE), "--refuse-dark"]
    usual = spelt(unlike) if unlike else defaults
    return " ".join(words for words in spelt(pixels) if words and words not in usual)
