"""Numbers as people type them in options. One that could mean two things is refused, with both named."""

import math
import re
from collections.abc import Callable

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_MOST_BARE_MULTIPLE = 10


def _number(digits: str, text: str, kind: str) -> float:
    """With a decimal point or a decimal comma."""
    if _THOUSANDS.fullmatch(digits := digits.strip()):
        whole, part = digits.replace(",", ""), digits.replace(",", ".").rstrip("0").rstrip(".")
        raise ValueError(f"the comma in {text!r} is ambiguous: write {whole} or {part}")
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text!r} is not {kind}") from None


def percent(*, doubtful_under: float, most: float = math.inf) -> Callable[[str], float]:
    """An option type for `5`, `0,5` or `0.5%`. A smaller number may be a fraction, so it needs its sign."""

    def percent(text: str) -> float:
        value = _number(text.strip().removesuffix("%"), text, "a percentage")
        if 0 < value < doubtful_under and "%" not in text:
            raise ValueError(
                f"this is in percent, and {text} may be a fraction: write {100 * value:g}% or {value:g}%"
            )
        if not 0 <= value <= most:
            raise ValueError(f"{text} is not a percentage from 0" + f" to {most:g}" * (most < math.inf))
        return value

    return percent


def fraction(most: float) -> Callable[[str], float]:
    """An option type for `0.2`, `0,2` or `20%`, above 0."""

    def fraction(text: str) -> float:
        value = _number(text.strip().removesuffix("%"), text, "a fraction") / (100 if "%" in text else 1)
        if not 0 < value <= most:
            raise ValueError(f"{text} is not a fraction above 0 and up to {most:g}, or {100 * most:g}%")
        return value

    return fraction


def rate(text: str) -> float:
    """`0.001`, `0,001` or `1e-3`."""
    if not 0 < (value := _number(text, text, "a number")) < math.inf:
        raise ValueError(f"{text} is not a number above 0")
    return value


def multiple(text: str) -> float:
    """`1.2`, `1,2` or `1.2x`."""
    kind = "a multiple of the whole model's time, such as 1.2x"
    value = _number(text.strip().lower().removesuffix("x"), text, kind)
    if value >= _MOST_BARE_MULTIPLE and "x" not in text.lower():  # more likely percent or milliseconds
        raise ValueError(f"this is {kind}: write {value:g}x if you mean that")
    return value


def minutes(text: str) -> float:
    """`10`, `10m`, `90s` or `1.5h`."""
    kind = "a time such as 10 (minutes), 90s or 2h"
    found = re.fullmatch(r"([\d.,]+) *(s|m|h|)(?:ecs?|econds?|ins?|inutes?|rs?|ours?)?", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not {kind}")
    return _number(found[1], text, kind) * {"s": 1 / 60, "h": 60}.get(found[2], 1)


def megabytes(text: str) -> int:
    """`256`, `1,024`, `256 MiB` or `1.5GB`, in units of 2^20 bytes."""
    kind = "a size such as 256 (whole megabytes) or 1.5G"
    found = re.fullmatch(r"([\d.,]+) *(?:(m|g)i?b?)?", text.strip().lower())
    size = 0
    if found and found[2] == "g":
        size = round(_number(found[1], text, kind) * 1024)
    elif found and (found[1].isdecimal() or _THOUSANDS.fullmatch(found[1])):
        size = int(found[1].replace(",", ""))
    if not 1 <= size <= 1 << 20:
        raise ValueError(f"{text!r} is not {kind}")
    return size
