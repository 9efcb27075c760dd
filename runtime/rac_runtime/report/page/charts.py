"""Lines and labelled marks, scaled for the page's SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 440, 260
_TICKS = 6
_MOST_VERTICES = 250
_LABEL_WIDTH, _LABEL_HEIGHT = 90, 15


class Line(NamedTuple):
    style: str
    x: ArrayLike
    y: ArrayLike


class Mark(NamedTuple):
    style: str
    x: float
    y: float
    text: str


class _Axis:
    def __init__(self, title: str, values: Sequence[ArrayLike], start: float, stop: float) -> None:
        every = np.concatenate([np.ravel(own) for own in values])
        low, high = float(every.min()), float(every.max())
        high = high if high > low else low + 1
        power = 10.0 ** math.floor(math.log10((high - low) / _TICKS))
        step = next(power * n for n in (1, 2, 5, 10, 20) if power * n * _TICKS >= high - low)
        steps = step * np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
        self.title, self._ends = title, ((steps[0], steps[-1]), (start, stop))
        self.ticks = [(f"{value:.6g}", *self.place(value)) for value in steps]

    def place(self, values: ArrayLike) -> list[float]:
        places: list[float] = np.interp(np.ravel(values), *self._ends).round(1).tolist()
        return places


class Chart:
    width, height = WIDTH, HEIGHT

    def __init__(self, across: str, up: str, lines: Sequence[Line], marks: Sequence[Mark] = ()) -> None:
        drawn: list[Line | Mark] = [*lines, *marks]
        self.x = _Axis(across, [0, *(each.x for each in drawn)], 0, WIDTH)
        self.y = _Axis(up, [each.y for each in drawn], HEIGHT, 0)
        self.lines = [(line.style, self._vertices(line)) for line in lines]
        self.marks: list[tuple[Mark, float]] = []
        """Each in the chart's units, with the height of its label."""
        for mark in marks:
            (x,), (y,) = self.x.place(mark.x), self.y.place(mark.y)
            taken = [level for other, level in self.marks if abs(other.x - x) < _LABEL_WIDTH]
            levels = (y + _LABEL_HEIGHT * n for n in (-0.6, 1.2, -1.7, 2.3, -2.8, 3.4))
            free = (level for level in levels if all(abs(level - t) >= _LABEL_HEIGHT for t in taken))
            self.marks.append((mark._replace(x=x, y=y), round(next(free, y), 1)))

    def _vertices(self, line: Line) -> str:
        xs, ys = np.ravel(line.x), np.ravel(line.y)
        kept = np.unique(np.linspace(0, len(xs) - 1, _MOST_VERTICES).round().astype(int))
        return " ".join(
            f"{x},{y}" for x, y in zip(self.x.place(xs[kept]), self.y.place(ys[kept]), strict=True)
        )
