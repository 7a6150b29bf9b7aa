"""Builds the table and the figures of the depth study from its rows alone."""

from collections.abc import Sequence

import numpy as np

from nncov.reports.charts import Figure, Line, LineChart, format_percent_tick, format_tick
from nncov.reports.summary import Section
from nncov.reports.text import format_number, format_share
from nncov.studies.common.folder import Row
from nncov.studies.common.presentation import Presentation, group_rows
from nncov.studies.depth import CRITERIA, MCDC_CRITERIA, PARAMETER_SWEEPS

POSITION_BINS = 5
_CRITERIA_WITHOUT_MAXIMUM = ("tknp", "nlc")


def present(rows: Sequence[Row]) -> Presentation:
    """Tabulate each model's coverage, and chart each sweep that the rows hold."""
    return Presentation([_model_section(rows)], _build_figures(rows))


def _model_section(rows: Sequence[Row]) -> Section:
    """Tabulate the models without percent signs, so that the table fits a terminal."""
    model_rows = [row for row in rows if row["sweep"] in ("depth", "width")]
    table = []
    for (model,), group in group_rows(model_rows, "model").items():
        by_criterion = {row["criterion"]: row for row in group}
        cells = [str(by_criterion["nc"]["layers"]), format_share(by_criterion["nc"]["accuracy"])]
        for criterion in CRITERIA:
            value = by_criterion[criterion]["value"]
            cells.append(format_number(value) if criterion in _CRITERIA_WITHOUT_MAXIMUM else format_share(value))
        table.append([model, *(cell.removesuffix("%") for cell in cells)])
    titles = ["model", "layers", "right", *CRITERIA]
    return Section("", ["Accuracy and shares are in percent."], titles, table, range(1, len(titles)))


def _build_figures(rows: Sequence[Row]) -> list[Figure]:
    def select(sweep: str) -> list[Row]:
        return [row for row in rows if row["sweep"] == sweep]

    steps = POSITION_BINS - 1
    binned_rows = [{**row, "position": round(row["position"] * steps) / steps} for row in select("position")]
    parameter_charts = []
    for criterion, (parameter, _) in PARAMETER_SWEEPS.items():
        parameter_rows = [{**row, parameter: row["setting"]} for row in select("parameter")]
        parameter_charts += _build_charts(parameter_rows, [criterion], parameter, log_x=parameter == "k")
    figures = [
        Figure(
            "depth",
            "Coverage against depth",
            "A point for each model.",
            _build_charts(select("depth"), CRITERIA, "layers"),
        ),
        Figure(
            "position",
            "Coverage by the position of the layer",
            "From the first layer (0) to the output (1), in five bins: the mean and the range of a family's layers.",
            _build_charts(binned_rows, CRITERIA, "position"),
        ),
        Figure(
            "parameters",
            "Coverage against its parameters",
            "The mean and the range of a family's models.",
            parameter_charts,
        ),
        Figure(
            "width",
            "Coverage against width",
            "One architecture of each family, at several widths.",
            _build_charts(select("width"), CRITERIA, "neurons", log_x=True),
        ),
    ]
    for number, ((family,), family_rows) in enumerate(group_rows(rows, "family").items(), 1):
        size_rows = [row for row in family_rows if row["sweep"] == "size"]
        charts = _build_charts(size_rows, MCDC_CRITERIA, "inputs", line_column="model", log_x=True)
        caption = "The mean and the range of random parts of the suite."
        figures.append(Figure(f"size-{number}", f"MC/DC against suite size: {family}", caption, charts))
    return [figure for figure in figures if figure.charts]


def _build_charts(
    rows: Sequence[Row], criteria: Sequence[str], x_column: str, line_column: str = "family", log_x: bool = False
) -> list[LineChart]:
    """Chart each criterion that has values against `x_column`, with a line for each value of `line_column`."""
    charts = []
    for criterion in criteria:
        defined_rows = [row for row in rows if row["criterion"] == criterion and row["value"] is not None]
        groups = group_rows(defined_rows, line_column)
        lines = [_build_line(label, group, x_column) for (label,), group in groups.items()]
        format_y = format_tick if criterion in _CRITERIA_WITHOUT_MAXIMUM else format_percent_tick
        if lines:
            charts.append(LineChart(criterion, x_column, lines, format_y, log_x=log_x))
    return charts


def _build_line(label: str, rows: Sequence[Row], x_column: str) -> Line:
    """Make a line through the mean value at each x, with a band over the range."""
    points = []
    band = []
    for (x,), group in sorted(group_rows(rows, x_column).items()):
        values = [row["value"] for row in group]
        points.append((x, float(np.mean(values))))
        band.append((x, min(values), max(values)))
    return Line(str(label), points, band)
