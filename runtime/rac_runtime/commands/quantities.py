"""Numbers as people type them in options. One that could mean two things is refused, with both named."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import click

Scale = int | Fraction
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_MOST_BARE_MULTIPLE = 10
_MULTIPLE = "a multiple of the whole model's time, such as 1.2x"


class _Ambiguous(Exception):
    """Its message gives the spellings to choose from."""


@dataclass(eq=False)
class Quantity(click.ParamType):  # type: ignore[type-arg]  # click 8.1's is not generic
    """A number with a decimal point or comma, and perhaps a unit."""

    name: str
    """Stands for the value in --help."""
    kind: str
    """Follows "is not" in a refusal."""
    allowed: click.FloatRange | click.IntRange
    units: Mapping[str, Scale] = field(default_factory=dict)
    """Each unit's pattern, in lower case, and its worth in bare numbers."""
    doubt: Callable[[float], str | None] = lambda _: None
    """Why a number needs its unit, if it does."""

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        if not isinstance(value, str):
            return value
        try:
            number = self.allowed(self._read(value.strip().lower()))
        except _Ambiguous as error:
            self.fail(str(error), param, ctx)
        except (ValueError, OverflowError, click.BadParameter):
            number = math.nan
        if math.isnan(number):  # "nan" itself passes any range
            self.fail(f"{value!r} is not {self.kind}", param, ctx)
        return number

    def _read(self, text: str) -> float:
        for unit, scale in self.units.items():
            if found := re.fullmatch(rf"(.+?)\s*(?:{unit})", text):
                return self._scaled(found[1], scale)
        number = self._scaled(text, 1)
        if doubt := self.doubt(number):
            raise _Ambiguous(doubt)
        return number

    def _scaled(self, digits: str, scale: Scale) -> float:
        if _THOUSANDS.fullmatch(digits):
            whole, part = digits.replace(",", ""), digits.replace(",", ".").rstrip("0").rstrip(".")
            raise _Ambiguous(f"the comma in {digits!r} is ambiguous: write {whole} or {part}")
        return float(digits.replace(",", ".")) * scale.numerator / scale.denominator


class _WholeQuantity(Quantity):
    """In its smallest unit it has no decimals, so there a comma can only group digits."""

    def _scaled(self, digits: str, scale: Scale) -> int:
        if scale == 1:
            return int(digits.replace(",", "") if _THOUSANDS.fullmatch(digits) else digits)
        return round(super()._scaled(digits, scale))


def percent(*, doubtful_under: float, most: float = math.inf) -> Quantity:
    """`5`, `0,5` or `0.5%`. A smaller number may be a fraction, so it needs its sign."""

    def doubt(number: float) -> str | None:
        advice = (
            f"this is in percent, and {number:g} may be a fraction: write {100 * number:g}% or {number:g}%"
        )
        return advice if 0 < number < doubtful_under else None

    kind = "a percentage from 0" + f" to {most:g}" * (most < math.inf)
    return Quantity("percent", kind, click.FloatRange(0, most), {"%": 1}, doubt)


def fraction(most: float) -> Quantity:
    """`0.2`, `0,2` or `20%`."""
    kind = f"a fraction above 0 and up to {most:g}, or {100 * most:g}%"
    return Quantity("fraction", kind, click.FloatRange(0, most, min_open=True), {"%": Fraction(1, 100)})


def _doubt_of_multiple(number: float) -> str | None:
    """A large one is more likely in percent or milliseconds."""
    return (
        f"this is {_MULTIPLE}: write {number:g}x if you mean that" if number >= _MOST_BARE_MULTIPLE else None
    )


rate = Quantity("rate", "a number above 0", click.FloatRange(0, math.inf, min_open=True, max_open=True))
multiple = Quantity("multiple", _MULTIPLE, click.FloatRange(0), {"x": 1}, _doubt_of_multiple)
minutes = Quantity(
    "minutes",
    "a time such as 10 (minutes), 90s or 2h",
    click.FloatRange(0, math.inf, max_open=True),
    {"m(in(ute)?s?)?": 1, "h((ou)?rs?)?": 60, "s(ec(ond)?s?)?": Fraction(1, 60)},
)
megabytes = _WholeQuantity(
    "megabytes",
    "a size such as 256 (whole megabytes) or 1.5G",
    click.IntRange(1, 1 << 20),
    {"mi?b?": 1, "gi?b?": 1024},
)
