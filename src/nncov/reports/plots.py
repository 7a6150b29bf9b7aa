"""Draws the descriptions of `nncov.reports.charts` with matplotlib.

Sizes are in points, which a browser shows as pixels. Margins are estimated from the lengths of the labels, because
matplotlib's layout engines would draw every figure several times.
"""

import io
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from nncov.errors import escape_control_characters, shorten_text
from nncov.reports.charts import (
    Chart,
    ChartPanel,
    Figure,
    HeatMap,
    IntervalPlot,
    Line,
    LineChart,
    RenderedFigure,
    format_tick,
)
from nncov.reports.svg import GRID_COLOUR, MUTED_COLOUR, SERIES_COLOURS, TEXT_COLOUR, Box, SvgDocument

MAX_FIGURE_WIDTH = 1340
MAX_LABEL_LENGTH = 28
MAX_MARKERS = 16
CHARACTER_WIDTH = 7
TITLE_HEIGHT = 24
LEGEND_ROW_HEIGHT = 18
CHART_GAP = 12
CELL_WIDTH = 46
CELL_HEIGHT = 22
INTERVAL_AXIS_WIDTH = 300
POINTS_PER_INCH = 72

# Orange and blue stay apart under the common kinds of colour blindness.
_HEAT_COLOURS = LinearSegmentedColormap.from_list("heat", ["#e68c32", "#ffffff", "#428cdc"], N=255)
_UNDEFINED_CELL_COLOUR = "#dfe3e9"
# Cells keep their colours on a dark page, so their text must not follow the page as TEXT_COLOUR does.
_CELL_TEXT_COLOUR = "#111820"

_PANEL_KINDS = {LineChart: "line-chart", HeatMap: "heat-map", IntervalPlot: "interval-plot"}

_STYLE: dict[str, Any] = {
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": TEXT_COLOUR,
    "text.parse_math": False,  # A "$" in a user's name is not a formula.
    "text.hinting": "no_hinting",
    "axes.facecolor": "none",
    "axes.labelcolor": MUTED_COLOUR,
    "axes.axisbelow": True,
    "grid.color": GRID_COLOUR,
    "xtick.bottom": False,
    "xtick.labelcolor": MUTED_COLOUR,
    "ytick.left": False,
    "ytick.labelcolor": MUTED_COLOUR,
    "ytick.alignment": "center",
    "lines.linewidth": 2,
    "lines.markersize": 5,
    "lines.markeredgewidth": 0,
    "lines.solid_capstyle": "butt",
    "svg.fonttype": "none",  # Text stays text, which can be searched and read aloud.
    "svg.hashsalt": "nncov",  # Otherwise the ids in an SVG file are random.
}
_STYLE_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Layout:
    """The size of a chart's plotting area, and the margins around it that hold its labels."""

    width: float
    height: float
    left: float
    right: float
    top: float
    bottom: float


def draw_figure(figure: Figure, pdf: bool) -> RenderedFigure:
    """Draw a figure once, save it as SVG and perhaps PDF, and cut the SVG into a panel for each chart."""
    layouts = [_measure_chart(chart) for chart in figure.charts]
    with _chart_style():
        canvas = _Canvas(figure, layouts)
        for number, chart in enumerate(figure.charts):
            canvas.draw_chart(number, chart, layouts[number])
        document = SvgDocument(canvas.save("svg", {"Date": None}), canvas.tooltips)
        pdf_bytes = canvas.save("pdf", {"CreationDate": None}) if pdf else b""
    panels = []
    for number, chart in enumerate(figure.charts):
        svg = document.extract_panel(f"chart-{number}", canvas.boxes[number], chart.title)
        legend = {label: canvas.colour_number(label) for label in chart.series_labels if label}
        subtitle = chart.subtitle if isinstance(chart, LineChart) else ""
        panels.append(ChartPanel(chart.title, subtitle, svg, legend, _PANEL_KINDS[type(chart)]))
    return RenderedFigure(figure, document.to_file_text(figure.title), pdf_bytes, panels)


@contextmanager
def _chart_style() -> Iterator[None]:
    """Use our style inside the block, whatever the user's matplotlibrc says, and restore theirs afterwards."""
    # matplotlib's settings are global, so two threads that overlapped here would restore each other's.
    with _STYLE_LOCK, matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A browser draws SVG text in its own fonts, so a glyph that matplotlib's font lacks is missing in PDF only.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _shorten(label: str) -> str:
    return shorten_text(escape_control_characters(label), MAX_LABEL_LENGTH)


def _label_width(labels: Sequence[str]) -> int:
    """Estimate the width of the longest label."""
    return CHARACTER_WIDTH * max((len(_shorten(label)) for label in labels), default=0)


def _measure_chart(chart: Chart) -> _Layout:
    """Choose the size and the margins of a chart."""
    if isinstance(chart, LineChart):
        width, height = chart.size
        bottom = 38 if chart.x_label else 22
        return _Layout(width - 66, height - 8 - bottom, left=50, right=16, top=8, bottom=bottom)
    rows = max(1, len(chart.rows))
    left = 14 + _label_width(chart.rows)
    if isinstance(chart, IntervalPlot):
        row_height = 8 + 9 * len(chart.series)
        return _Layout(INTERVAL_AXIS_WIDTH, row_height * rows, left, right=24, top=4, bottom=22)
    # Column labels slant at 45 degrees, so they reach up and to the right.
    reaches = [round(0.72 * _label_width([column])) for column in chart.columns]
    overhangs = [reach - CELL_WIDTH * (position + 0.5) for position, reach in enumerate(reversed(reaches))]
    width = CELL_WIDTH * max(1, len(reaches))
    top = 14 + max(reaches, default=0)
    return _Layout(width, CELL_HEIGHT * rows, left, right=8 + max([0, *overhangs]), top=top, bottom=4)


def _place_charts(charts: Sequence[Chart], layouts: Sequence[_Layout]) -> tuple[list[Box], float, float]:
    """Place charts from left to right, in as many rows as they need. Return their boxes, and the total size."""
    boxes = []
    x = y = total_width = total_height = 0.0
    for chart, layout in zip(charts, layouts, strict=True):
        width = layout.left + layout.width + layout.right
        height = layout.top + layout.height + layout.bottom
        width_with_title = max(width, 12 + 9 * len(chart.title))
        if x and x + width_with_title > MAX_FIGURE_WIDTH:
            x = 0
            y = total_height + CHART_GAP
        boxes.append(Box(x, y + TITLE_HEIGHT, width, height))
        total_width = max(total_width, x + width_with_title)
        total_height = max(total_height, y + TITLE_HEIGHT + height)
        x += width_with_title + CHART_GAP
    return boxes, total_width, total_height


def _round_ticks(values: Sequence[float]) -> list[float]:
    """Return a few round numbers that enclose the values."""
    low = min(values, default=0)
    high = max(values, default=1)
    if high <= low:
        high = low + (abs(low) or 1)
    return [float(tick) for tick in MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)]


def _set_ticks(axis: Axis, ticks: Sequence[float], format_value: Callable[[float], str]) -> None:
    axis.set_ticks(ticks, [format_value(tick) for tick in ticks])
    axis.grid(True)


class _Canvas:
    """A matplotlib figure with a legend at the top and a box for each chart."""

    def __init__(self, figure: Figure, layouts: Sequence[_Layout]) -> None:
        self.tooltips: dict[str, str] = {}
        self._labels = list(dict.fromkeys(label for chart in figure.charts for label in chart.series_labels))
        boxes, self._width, charts_height = _place_charts(figure.charts, layouts)
        named = [label for label in self._labels if label]
        entry_width = 64 + _label_width(named)
        self._width = max(self._width, entry_width)
        legend_columns = int(self._width // entry_width)
        legend_height = LEGEND_ROW_HEIGHT * math.ceil(len(named) / legend_columns) + 4
        self.boxes = [box._replace(y=box.y + legend_height) for box in boxes]
        self._height = legend_height + charts_height
        size = (self._width / POINTS_PER_INCH, self._height / POINTS_PER_INCH)
        self._figure = matplotlib.figure.Figure(size, dpi=POINTS_PER_INCH)
        if named:
            self._draw_legend(named, legend_columns, as_lines=isinstance(figure.charts[0], LineChart))

    def colour_number(self, label: str) -> int:
        return self._labels.index(label) % len(SERIES_COLOURS)

    def save(self, file_format: str, metadata: dict[str, None]) -> bytes:
        file = io.BytesIO()
        self._figure.savefig(file, format=file_format, metadata=metadata)
        return file.getvalue()

    def draw_chart(self, number: int, chart: Chart, layout: _Layout) -> None:
        """Draw a chart into its box. Its title belongs to the figure, because a page sets titles in HTML."""
        box = self.boxes[number]
        title_x, title_y = self._to_fractions(box.x + 6, box.y - 6)
        self._figure.text(title_x, title_y, escape_control_characters(chart.title), size=13, weight="bold")
        left, bottom = self._to_fractions(box.x + layout.left, box.y + layout.top + layout.height)
        rectangle = (left, bottom, layout.width / self._width, layout.height / self._height)
        axes = self._figure.add_axes(rectangle, frameon=False, gid=f"chart-{number}")
        axes.set_title("", y=1)  # With a fixed position, matplotlib does not measure every label to place the title.
        if isinstance(chart, LineChart):
            self._draw_line_chart(axes, chart, layout)
        elif isinstance(chart, HeatMap):
            self._draw_heat_map(axes, chart)
        else:
            self._draw_interval_plot(axes, chart)

    def _to_fractions(self, x: float, y: float) -> tuple[float, float]:
        """Convert points from the top left corner to matplotlib's fractions from the bottom left corner."""
        return x / self._width, 1 - y / self._height

    def _line_style(self, label: str) -> dict[str, Any]:
        """Return the colour of a series. Every other one is dashed, so that they differ without colour too."""
        number = self.colour_number(label)
        return {"color": SERIES_COLOURS[number], "linestyle": (0, (2.5, 1)) if number % 2 else "solid"}

    def _add_tooltip(self, artist: Artist, text: str) -> None:
        if text:
            gid = f"tooltip-{len(self.tooltips)}"
            artist.set_gid(gid)
            self.tooltips[gid] = text

    def _draw_legend(self, labels: Sequence[str], columns: int, as_lines: bool) -> None:
        dot_style: dict[str, Any] = {} if as_lines else {"linestyle": "none", "marker": "o", "markersize": 7}
        handles = [Line2D([], [], **(self._line_style(label) | dot_style)) for label in labels]
        texts = [_shorten(label) for label in labels]
        self._figure.legend(handles, texts, loc="upper left", ncols=columns, frameon=False, borderaxespad=0.2)

    def _draw_line_chart(self, axes: Axes, chart: LineChart, layout: _Layout) -> None:
        points = [point for line in chart.lines for point in self._draw_line(axes, line)]
        xs = [x for x, _ in points] or [1.0]
        if chart.log_x:
            first_power = math.floor(math.log10(min(xs)))
            x_end = max(*xs, 10.0 ** (first_power + 1))
            x_ticks = [10.0**power for power in range(first_power, math.floor(math.log10(x_end)) + 1)]
            axes.set_xscale("log")
            axes.minorticks_off()
        else:
            x_ticks = _round_ticks([0, *xs])
            x_end = x_ticks[-1]
        y_ticks = _round_ticks([*chart.y_includes, *(y for _, y in points)])
        axes.set(xlim=(x_ticks[0], x_end), ylim=(y_ticks[0], y_ticks[-1]))
        _set_ticks(axes.xaxis, x_ticks, format_tick)
        _set_ticks(axes.yaxis, y_ticks, chart.format_y)
        axes.set_xlabel(escape_control_characters(chart.x_label))
        axes.xaxis.set_label_coords(0.5, -21 / layout.height)
        axes.yaxis.set_label_coords(0, 0)

    def _draw_line(self, axes: Axes, line: Line) -> list[tuple[float, float]]:
        """Draw a line with its band and its forecast. Return all the points that the axes must reach."""
        points = [(x, y) for x, y in line.points if y is not None and math.isfinite(y)]
        if not points:
            return []
        style: dict[str, Any] = self._line_style(line.label) | {"clip_on": False}
        marker = "o" if len(points) <= MAX_MARKERS and not line.forecast else "none"
        axes.plot(*np.transpose(points), marker=marker, gid="line", **style)
        if line.forecast:
            dotted: dict[str, Any] = style | {"linestyle": (0, (1.5, 1)), "marker": "o", "markevery": [0]}
            axes.plot(*np.transpose([points[-1], line.forecast]), **dotted)
            points.append(line.forecast)
        if any(low < high for _, low, high in line.band):
            xs, lows, highs = np.transpose(line.band)
            axes.fill_between(xs, lows, highs, facecolor=style["color"], alpha=0.18, clip_on=False, gid="band")
            points += [*zip(xs, lows, strict=True), *zip(xs, highs, strict=True)]
        return points

    def _draw_heat_map(self, axes: Axes, chart: HeatMap) -> None:
        # The labels are plain texts, which draw several times faster than ticks.
        axes.set_axis_off()
        rows = _label_rows(axes, chart.rows)
        columns = {column: position for position, column in enumerate(chart.columns)}
        axes.set_xlim(-0.5, max(1, len(columns)) - 0.5)
        for column, x in columns.items():
            axes.text(x - 0.1, -0.75, _shorten(column), rotation=45, rotation_mode="anchor")
        corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (0.49, 0.48)
        outlines = []
        colours: list[Any] = []
        for (row, column), cell in chart.cells.items():
            centre = (columns[column], rows[row])
            outlines.append(corners + centre)
            colours.append(_UNDEFINED_CELL_COLOUR if cell.value is None else _HEAT_COLOURS((cell.value + 1) / 2))
            weight = "bold" if cell.bold else "normal"
            text = axes.text(*centre, cell.text, ha="center", va="center", weight=weight, color=_CELL_TEXT_COLOUR)
            self._add_tooltip(text, cell.tooltip)
        axes.add_collection(PolyCollection(outlines, facecolors=colours, linewidths=0, clip_on=False), autolim=False)

    def _draw_interval_plot(self, axes: Axes, chart: IntervalPlot) -> None:
        axes.yaxis.set_visible(False)
        rows = _label_rows(axes, chart.rows)
        ticks = _round_ticks(chart.limits)
        ends = (ticks[0], ticks[-1])
        axes.set_xlim(ends)
        _set_ticks(axes.xaxis, ticks, chart.format_x)
        axes.axvline(0, color=MUTED_COLOUR, linewidth=1, clip_on=False)
        for number, (label, intervals) in enumerate(chart.series.items()):
            style: dict[str, Any] = {"color": SERIES_COLOURS[self.colour_number(label)], "clip_on": False}
            offset = (number + 1) / (len(chart.series) + 1) - 0.5
            whiskers = []
            for row, (value, low, high) in intervals.items():
                y = rows[row] + offset
                if low is not None and high is not None:
                    whiskers.append((y, *np.clip([low, high], *ends)))
                if value is None:
                    axes.text(ends[0], y, "undefined", size=9, va="center", **style)
                    continue
                dot = axes.add_artist(Line2D([np.clip(value, *ends)], [y], marker="o", markersize=7, **style))
                name = f"{row}, {label}" if label else row
                self._add_tooltip(dot, f"{name}: {chart.format_x(round(value, 3))}")
            if whiskers:
                axes.hlines(*np.transpose(whiskers), **style)


def _label_rows(axes: Axes, rows: Sequence[str]) -> dict[str, int]:
    """Write the names of the rows down the left side, and return the y of each."""
    axes.set_ylim(max(1, len(rows)) - 0.5, -0.5)
    margin = 6 / axes.bbox.width
    for y, row in enumerate(rows):
        axes.text(-margin, y, _shorten(row), ha="right", va="center", transform=axes.get_yaxis_transform())
    return {row: y for y, row in enumerate(rows)}
