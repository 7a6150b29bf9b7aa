"""Line charts, laid out for inline SVG so that they follow the page's colours."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 46, 306, 10, 150
MAX_DOTS = 16

Points = Sequence[tuple[float, float | None]]
Spelling = Callable[[float], str]


@dataclass(frozen=True)
class Line:
    label: str
    points: list[tuple[float, float]]

    @property
    def path(self) -> str:
        return " ".join(f"{x},{y}" for x, y in self.points)

    @property
    def dots(self) -> list[tuple[float, float]]:
        return self.points if len(self.points) <= MAX_DOTS else []


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def short(number: float) -> str:
    scale, letter = next((s, letter) for s, letter in ((1e6, "M"), (1e3, "k"), (1, "")) if abs(number) >= s or s == 1)
    return f"{number / scale:.3g}{letter}"


def share(number: float) -> str:
    return f"{100 * number:.4g}%"


def line_chart(
    title: str, x_title: str, series: Mapping[str, Points], spell: Spelling = short, from_zero: bool = True
) -> Chart:
    known = {label: [(x, y) for x, y in points if y is not None] for label, points in series.items()}
    xs, ys = ([point[axis] for points in known.values() for point in points] or [0.0] for axis in (0, 1))
    x_ticks, y_ticks = _ticks(min(0, *xs), max(xs)), _ticks(min([*ys, 0] if from_zero else ys), max(ys))

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = ((value - ticks[0]) / (ticks[-1] - ticks[0]) for value, ticks in ((x, x_ticks), (y, y_ticks)))
        return round(LEFT + (RIGHT - LEFT) * across, 1), round(BOTTOM - (BOTTOM - TOP) * up, 1)

    return Chart(
        title,
        x_title,
        [Line(label, [at(x, y) for x, y in points]) for label, points in known.items()],
        [(at(x, 0)[0], short(x)) for x in x_ticks],
        [(at(0, y)[1], spell(y)) for y in y_ticks],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range in at most five steps."""
    high = high if high > low else low + (abs(low) or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if (high - low) / (power * factor) <= 4.001)
    return [step * number for number in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
