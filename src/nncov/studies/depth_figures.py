"""The table and the charts of the depth study, from its rows alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nncov.reports import charts
from nncov.reports.charts import Chart, Figure
from nncov.reports.summary import Section
from nncov.reports.text import number, share_text
from nncov.studies.depth import CRITERIA, STRUCTURAL, SWEEPS
from nncov.studies.presentation import Presentation
from nncov.studies.table import Row

_COUNTED = ("tknp", "nlc")
POSITIONS = 5


def present(rows: Sequence[Row]) -> Presentation:
    return Presentation([_table(rows)], _figures(rows))


def _table(rows: Sequence[Row]) -> Section:
    models: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row["sweep"] in ("depth", "width"):
            models.setdefault(row["model"], {})[row["criterion"]] = row
    lines = [
        [name, str(own["nc"]["layers"]), share_text(own["nc"]["accuracy"]), *(_text(own[key]) for key in CRITERIA)]
        for name, own in models.items()
    ]
    return Section(
        "", ["Accuracy and shares are in percent."], ["model", "layers", "right", *CRITERIA], _bare(lines), range(1, 15)
    )


def _figures(rows: Sequence[Row]) -> list[Figure]:
    def of(
        sweep: str, names: Sequence[str], x: Callable[[Row], float], axis: str, line: str, **how: Any
    ) -> list[Chart]:
        found = (
            _chart(name, [r for r in rows if (r["sweep"], r["criterion"]) == (sweep, name)], x, axis, line, **how)
            for name in names
        )
        return [chart for chart in found if chart]

    swept = [
        chart
        for name, (key, _) in SWEEPS.items()
        for chart in of("parameter", [name], lambda row: row["setting"], key, "family", log_x=key == "k")
    ]
    found = [
        Figure(
            "depth",
            "Coverage against depth",
            "A point for each model.",
            of("depth", CRITERIA, lambda r: r["layers"], "layers", "family"),
        ),
        Figure(
            "position",
            "Coverage by the position of the layer",
            "From the first layer (0) to the output (1), in five bins: the mean and the range of a family's layers.",
            of(
                "position",
                CRITERIA,
                lambda r: round(r["position"] * (POSITIONS - 1)) / (POSITIONS - 1),
                "position",
                "family",
            ),
        ),
        Figure("parameters", "Coverage against its parameters", "The mean and the range of a family's models.", swept),
        Figure(
            "width",
            "Coverage against width",
            "One architecture of each family, at several widths.",
            of("width", CRITERIA, lambda r: r["neurons"], "neurons", "family", log_x=True),
        ),
    ]
    for at, family in enumerate(dict.fromkeys(row["family"] for row in rows), 1):
        own = [row for row in rows if row["family"] == family and row["sweep"] == "size"]
        drawn = (
            _chart(n, [r for r in own if r["criterion"] == n], lambda r: r["inputs"], "inputs", "model", log_x=True)
            for n in STRUCTURAL
        )
        caption = "The mean and the range of random parts of the suite."
        found.append(Figure(f"size-{at}", f"MC/DC against suite size: {family}", caption, list(filter(None, drawn))))
    return [figure for figure in found if figure.charts]


def _chart(
    name: str, rows: list[Row], x: Callable[[Row], float], axis: str, line: str, log_x: bool = False
) -> Chart | None:
    groups: dict[str, dict[float, list[float]]] = {}
    for row in rows:
        if row["value"] is not None:
            groups.setdefault(row[line], {}).setdefault(x(row), []).append(row["value"])
    series = {label: [(at, float(np.mean(v))) for at, v in sorted(own.items())] for label, own in groups.items()}
    bands = {label: [(at, min(v), max(v)) for at, v in sorted(own.items())] for label, own in groups.items()}
    spell = charts.short if name in _COUNTED else charts.share
    return charts.line_chart(name, axis, series, spell, log_x=log_x, bands=bands) if groups else None


def _text(row: Row) -> str:
    return number(row["value"]) if row["criterion"] in _COUNTED else share_text(row["value"])


def _bare(lines: list[list[str]]) -> list[list[str]]:
    """Without percent signs, so that the table fits a terminal."""
    return [[line[0], *(cell.removesuffix("%") for cell in line[1:])] for line in lines]
