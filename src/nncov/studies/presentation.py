"""What a study, an audit or a correlation shows, and the files that it makes of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nncov.findings.folder import check_folder_unused
from nncov.io.files import write_text
from nncov.io.spreadsheet import as_csv
from nncov.reports.charts import Figure
from nncov.reports.pages import figure_svg
from nncov.reports.summary import Section
from nncov.studies.table import Row


@dataclass(frozen=True)
class Presentation:
    sections: Sequence[Section] = ()
    figures: Sequence[Figure] = ()
    tables: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    """What is derived from the rows, by the name of its CSV file."""
    details: Sequence[Section] = ()
    """Only for the page, below the figures."""

    def write(self, folder: Path, command: str | None = None) -> None:
        """With a `command`, the folder is marked as one whose files it may replace."""
        if command:
            write_text(folder / f".nncov-{command}", f"nncov {command} replaces its own files here.\n")
        for name, rows in self.tables.items():
            write_text(folder / f"{name}.csv", as_csv(rows) if rows else "")
        for figure in self.figures:
            write_text(folder / "figures" / f"{figure.name}.svg", figure_svg(figure))


def check_folder(folder: Path, command: str) -> None:
    if not (folder / f".nncov-{command}").exists():
        check_folder_unused(folder)


def grouped(rows: Sequence[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    """In the order in which each group first appears."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    return groups


def with_interval(value: float | None, low: float | None, high: float | None, form: str = ".2f") -> str:
    if value is None:
        return "undefined"
    return format(value, form) + ("" if low is None or high is None else f" [{low:{form}}, {high:{form}}]")
