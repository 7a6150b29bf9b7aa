"""Describes charts as plain data: line charts, heat maps and interval plots, and figures that group them.

`figures.py` renders these descriptions, and `plots.py` does the drawing for it with matplotlib.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Point = tuple[float, float | None]
"""An x and a y. A point whose y is None is left out."""

Interval = tuple[float | None, float | None, float | None]
"""A value, and the lower and upper ends of its interval. None is undefined."""


def format_tick(value: float) -> str:
    """Write a number in at most three digits, as in 0.25, 1.5k and 2M."""
    if abs(value) >= 1e6:
        return f"{value / 1e6:.3g}M"
    if abs(value) >= 1e3:
        return f"{value / 1e3:.3g}k"
    return f"{value:.3g}"


def format_percent_tick(share: float) -> str:
    """Write a share as a percentage without trailing zeros, as in 50% and 2.5%."""
    return f"{100 * share:.4g}%"


@dataclass(frozen=True)
class Line:
    """One series of a line chart. Lines with the same label have the same colour throughout a figure."""

    label: str
    points: Sequence[Point]
    band: Sequence[tuple[float, float, float]] = ()
    """The x, the lowest y and the highest y along a shaded band."""
    forecast: tuple[float, float] | None = None
    """An estimated point, which a dashed line joins to the last measured one."""


@dataclass(frozen=True)
class LineChart:
    """Lines over a numeric x axis."""

    title: str
    x_label: str
    lines: Sequence[Line]
    format_y: Callable[[float], str] = format_tick
    y_includes: Sequence[float] = (0,)
    """The values that the y axis must reach, whatever the data."""
    log_x: bool = False
    subtitle: str = ""
    """A page shows this under the title."""
    size: tuple[int, int] = (320, 190)
    """The width and height in pixels."""

    @property
    def series_labels(self) -> list[str]:
        return [line.label for line in self.lines]


@dataclass(frozen=True)
class HeatMapCell:
    """One cell of a heat map."""

    value: float | None
    """The colour runs from orange at -1 through white to blue at 1. None is grey."""
    text: str
    tooltip: str = ""
    bold: bool = False


@dataclass(frozen=True)
class HeatMap:
    """A grid of coloured cells. Rows and columns stand in the order in which they first appear in `cells`."""

    title: str
    cells: Mapping[tuple[str, str], HeatMapCell]
    """Each cell by its row and column. Other places stay empty."""

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, column in self.cells))

    @property
    def series_labels(self) -> list[str]:
        return []


@dataclass(frozen=True)
class IntervalPlot:
    """A dot with whiskers for each row and series."""

    title: str
    series: Mapping[str, Mapping[str, Interval]]
    """For the label of each series, its interval in each row."""
    limits: tuple[float, float] = (-1, 1)
    """The range that the x axis covers. Whiskers that reach beyond the axis are cut off."""
    format_x: Callable[[float], str] = "{:g}".format

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for intervals in self.series.values() for row in intervals))

    @property
    def series_labels(self) -> list[str]:
        return list(self.series)


Chart = LineChart | HeatMap | IntervalPlot


@dataclass(frozen=True)
class ChartPanel:
    """One chart of a drawn figure, which an HTML page places on its own so that charts wrap on a narrow screen."""

    title: str
    subtitle: str
    svg: str
    """An `<svg>` element, without the title and the legend, that takes its colours from the page."""
    legend: Mapping[str, int]
    """The number of each series' colour, by its label."""
    kind: str
    """The class by which page.css sizes the chart: "line-chart", "heat-map" or "interval-plot"."""


@dataclass(frozen=True)
class RenderedFigure:
    """A drawn figure, as files and as the parts of an HTML page."""

    figure: "Figure"
    svg: str
    pdf: bytes
    """This is empty unless a PDF was asked for."""
    panels: Sequence[ChartPanel]


@dataclass(frozen=True)
class Figure:
    """Charts that belong together. `name` is the stem of the figure's files and its anchor in a page."""

    name: str
    title: str
    caption: str
    charts: Sequence[Chart]
