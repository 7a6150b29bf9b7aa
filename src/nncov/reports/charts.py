"""Line charts, laid out for inline SVG so that they follow the page's colours."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nncov.reports.plates import Plate

LEFT, RIGHT, TOP, BOTTOM = 46, 306, 10, 150
MAX_DOTS = 16

Points = Sequence[tuple[float, float | None]]
Spelling = Callable[[float], str]


@dataclass(frozen=True)
class Line:
    label: str
    points: list[tuple[float, float]]
    outline: list[tuple[float, float]]
    """Of its band."""

    @property
    def path(self) -> str:
        return svg_points(self.points)

    @property
    def band(self) -> str:
        return svg_points(self.outline)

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


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    charts: Sequence[Chart] = ()
    plates: Sequence[Plate] = ()


def short(number: float) -> str:
    scale, letter = next((s, letter) for s, letter in ((1e6, "M"), (1e3, "k"), (1, "")) if abs(number) >= s or s == 1)
    return f"{number / scale:.3g}{letter}"


def share(number: float) -> str:
    return f"{100 * number:.4g}%"


def line_chart(
    title: str,
    x_title: str,
    series: Mapping[str, Points],
    spell: Spelling = short,
    from_zero: bool = True,
    log_x: bool = False,
    bands: Mapping[str, Sequence[tuple[float, float, float]]] | None = None,
) -> Chart:
    """A band has the lowest and the highest value at each x."""
    known = {label: [(x, y) for x, y in points if y is not None] for label, points in series.items()}
    outlines = {
        label: [(x, low) for x, low, _ in band] + [(x, high) for x, _, high in reversed(band)]
        for label, band in (bands or {}).items()
        if any(low < high for _, low, high in band)
    }
    everything = [point for points in (*known.values(), *outlines.values()) for point in points]
    xs, ys = ([point[axis] for point in everything] or [1.0] for axis in (0, 1))
    x_ticks = _log_ticks(min(xs), max(xs)) if log_x else ticks(min(0, *xs), max(xs))
    y_ticks, along = ticks(min([*ys, 0] if from_zero else ys), max(ys)), math.log if log_x else float

    def at(x: float, y: float) -> tuple[float, float]:
        across = (along(x) - along(x_ticks[0])) / (along(x_ticks[-1]) - along(x_ticks[0]))
        up = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(LEFT + (RIGHT - LEFT) * across, 1), round(BOTTOM - (BOTTOM - TOP) * up, 1)

    return Chart(
        title,
        x_title,
        [Line(label, [at(*p) for p in known[label]], [at(*p) for p in outlines.get(label, ())]) for label in known],
        [(at(x, 0)[0], short(x)) for x in x_ticks],
        [(at(x_ticks[0], y)[1], spell(y)) for y in y_ticks],
    )


def svg_points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def _log_ticks(low: float, high: float) -> list[float]:
    first = math.floor(math.log10(low))
    return [10.0**power for power in range(first, max(first + 1, math.ceil(math.log10(high))) + 1)]


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range in at most five steps."""
    high = high if high > low else low + (abs(low) or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if (high - low) / (power * factor) <= 4.001)
    return [step * number for number in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
