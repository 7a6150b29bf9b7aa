"""Charts, as SVG, as PDF and as the panels of a page."""

import re
import subprocess
import sys
import warnings
from xml.etree import ElementTree

import matplotlib
import pytest

from nncov.reports.charts import Figure, HeatMap, HeatMapCell, IntervalPlot, Line, LineChart
from nncov.reports.figures import render_figure, render_panels
from tests.support.hostile import HOSTILE


def figure_of_every_kind(name="a"):
    charts = [
        LineChart(name, name, [Line(name, [(1, 0.5), (10, None), (100, 2)], [(1, 0, 1), (100, 1, 3)])], log_x=True),
        HeatMap(name, {(name, name): HeatMapCell(1, "1.00", name), ("b", name): HeatMapCell(None, "n/a")}),
        IntervalPlot(name, {name: {name: (0.5, 0.25, 7), "b": (None, None, None)}}),
    ]
    return Figure("test", name, "", charts)


def texts(svg, tag="text"):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(f".//{{*}}{tag}")]


def test_a_figure_gives_the_same_bytes_whatever_the_users_settings():
    first = render_figure(figure_of_every_kind(), pdf=True)
    with matplotlib.rc_context({"font.size": 30, "savefig.bbox": "tight", "text.usetex": True}):
        settings = matplotlib.rcParams.copy()
        second = render_figure(figure_of_every_kind(), pdf=True)
        assert dict.items(matplotlib.rcParams) == dict.items(settings)
    assert (first.svg, first.pdf, first.panels) == (second.svg, second.pdf, second.panels)
    assert first.pdf.startswith(b"%PDF") and b"CreationDate" not in first.pdf and "date" not in first.svg


@pytest.mark.parametrize("name", [r"$\nope{$", "<u>&amp;", "猫 🐈", "_hidden", "#1b2430"])
def test_names_stay_text(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rendered = render_figure(figure_of_every_kind(name), pdf=True)
    # Three titles, the legend, the x label, two rows and a column.
    assert texts(rendered.svg).count(name) == 8
    assert all(name in texts(panel.svg) for panel in rendered.panels)


def test_control_characters_are_escaped_and_a_tooltip_has_the_whole_name():
    svg = render_figure(figure_of_every_kind(HOSTILE + "\x00")).svg
    assert HOSTILE + r"\x00" in texts(svg, "title")


def test_points_lie_where_their_values_say():
    (panel,) = render_panels([LineChart("t", "x", [Line("a", [(0, 0), (1, 6), (4, 8)])])])
    assert texts(panel.svg) == ["0", "1", "2", "3", "4", "x", "0", "2", "4", "6", "8"]
    path = ElementTree.fromstring(panel.svg).find(".//g[@class='line']/path").get("d")
    x0, y0, x1, y1, x2, y2 = map(float, re.findall(r"[\d.]+", path))
    assert [(x1 - x0) / (x2 - x0), (y1 - y0) / (y2 - y0)] == pytest.approx([1 / 4, 6 / 8], abs=1e-3)


def test_a_heat_map_runs_from_orange_through_white_to_blue():
    cells = {("row", str(value)): HeatMapCell(value, "") for value in (-1, 0, 1)}
    (panel,) = render_panels([HeatMap("t", cells)])
    assert re.findall(r"<path [^>]*fill: (#\w+)", panel.svg) == ["#e68c32", "#ffffff", "#428cdc"]


def test_a_series_keeps_its_colour_across_charts_and_follows_the_page():
    lines = [Line(label, [(0, 0), (1, 1)]) for label in "ab"]
    both, second = render_panels([LineChart("t", "x", lines), LineChart("t", "x", lines[1:])])
    assert (both.legend, second.legend) == ({"a": 0, "b": 1}, {"b": 1})
    assert "stroke: var(--series-1)" in second.svg and not re.search(r": #\w{6}", both.svg)


@pytest.mark.parametrize(
    "charts",
    [[], [HeatMap("t", {})], [IntervalPlot("t", {})], [LineChart("t", "x", [Line("a", [(1, None)])], y_includes=())]],
)
def test_a_figure_without_data_can_be_drawn(charts):
    assert len(render_figure(Figure("test", "t", "", charts), pdf=True).panels) == len(charts)


def test_matplotlib_is_imported_only_to_draw_and_pyplot_never():
    script = """
import sys
import nncov.reports.notebook
assert not {"torch", "pandas", "matplotlib", "jinja2"} & set(sys.modules)
import nncov.reports.pages
from nncov.reports.figures import render_figure, render_panels
from nncov.reports.charts import Figure, HeatMap
assert "matplotlib" not in sys.modules
render_figure(Figure("", "", "", [HeatMap("t", {})]), pdf=True)
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
