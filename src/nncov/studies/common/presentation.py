"""Holds the tables and figures that a study, an audit or a correlation shows, and writes them to its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nncov.findings.folder import check_folder_unused
from nncov.io.files import write_bytes, write_text
from nncov.io.spreadsheet import format_csv
from nncov.reports.charts import Figure, RenderedFigure
from nncov.reports.figures import render_figure
from nncov.reports.pages import summary_page
from nncov.reports.summary import Section, Summary
from nncov.studies.common.folder import Row


@dataclass(frozen=True)
class Presentation:
    """Everything that is derived from the rows of a result in order to show it."""

    sections: Sequence[Section] = ()
    """The sections of the summary, which the terminal shows too."""
    figures: Sequence[Figure] = ()
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    """The derived tables, by the names of their CSV files."""
    details: Sequence[Section] = ()
    """The sections that only the HTML page shows, below the figures."""
    # Drawing is slow, so the page reuses what was drawn for the files.
    _rendered: dict[str, RenderedFigure] = field(default_factory=dict, init=False, repr=False, compare=False)

    def write(self, folder: Path, command: str | None = None) -> None:
        """Write each table as CSV, and each figure as SVG and as PDF.

        With a `command`, the folder is marked as one in which that command may replace its own files.
        """
        if command:
            write_text(_marker_path(folder, command), f"nncov {command} replaces its own files here.\n")
        for name, rows in self.tables.items():
            write_text(folder / f"{name}.csv", format_csv(rows) if rows else "")
        for figure in self.figures:
            rendered = render_figure(figure, pdf=True)
            self._rendered[figure.name] = rendered
            write_text(folder / "figures" / f"{figure.name}.svg", rendered.svg)
            write_bytes(folder / "figures" / f"{figure.name}.pdf", rendered.pdf)

    def render_page(self, command: str, summary: Summary) -> str:
        """Render the HTML page: the summary, the figures and the details."""
        figures = [self._rendered.get(figure.name) or render_figure(figure) for figure in self.figures]
        return summary_page(command, summary, figures, self.details)


def _marker_path(folder: Path, command: str) -> Path:
    return folder / f".nncov-{command}"


def check_folder(folder: Path, command: str) -> None:
    """Refuse a folder that holds files, unless the same command wrote them."""
    if not _marker_path(folder, command).exists():
        check_folder_unused(folder)


def group_rows(rows: Sequence[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    """Group rows by their values for `keys`, in the order in which each group first appears."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    return groups


def format_interval(value: float | None, low: float | None, high: float | None, format_spec: str = ".2f") -> str:
    """Write a value, followed by its interval if it has one, as in "0.50 [0.25, 0.75]"."""
    if value is None:
        return "undefined"
    if low is None or high is None:
        return format(value, format_spec)
    return f"{value:{format_spec}} [{low:{format_spec}}, {high:{format_spec}}]"
