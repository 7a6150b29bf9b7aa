"""Holds the result of a study, with its summary and its HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nncov.errors import ResultWarning, format_count
from nncov.reports.notebook import wrap_in_frame
from nncov.reports.summary import Section, Summary
from nncov.results import JSON_FORMAT, BaseResult, data_frame, notebook_html, to_json_dict, warnings_to_json
from nncov.studies.common.folder import Row
from nncov.studies.common.presentation import Presentation
from nncov.studies.correlation.grid import BASE_VARIANT
from nncov.studies.registry import find_study

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Study(BaseResult):
    """This is what `nncov.study` has measured.

    Args:
        name: The study's name, such as "depth".
        rows: The table, with a row for each value. None marks what does not apply or is undefined.
        failures: The error of each task that failed, by the task's name.
        scale: How the preset differs from the paper, in words.
        warnings: Reasons to distrust the result.
        method: The correlation coefficient that the analyses use.

    Example:
        >>> study = nncov.study("depth", "depth-study", preset="smoke")  # doctest: +SKIP
        >>> study.to_frame().query("sweep == 'depth'")  # doctest: +SKIP
    """

    name: str
    rows: tuple[dict[str, Any], ...] = field(repr=False)
    failures: Mapping[str, str]
    scale: str = field(repr=False)
    warnings: tuple[ResultWarning, ...]
    method: str = field(repr=False)

    @property
    def tables(self) -> Mapping[str, Sequence[Row]]:
        """The tables that are derived from the rows, by the names of their CSV files."""
        return self._presentation.tables

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values = {
            "format": JSON_FORMAT,
            "name": self.name,
            "rows": self.rows,
            "tables": self.tables,
            "method": self.method,
            "failures": self.failures,
            "scale": self.scale,
            **warnings_to_json(self.warnings),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each measured value."""
        return data_frame(list(self.rows))

    @cached_property
    def _presentation(self) -> Presentation:
        return find_study(self.name).present(self.rows, self.method) if self.rows else Presentation()

    def _summary(self) -> Summary:
        models = {(row["model"], row.get("variant") or BASE_VARIANT) for row in self.rows}
        subtitle = f"{format_count(len(models), 'model')}, {format_count(len(self.rows), 'value')}"
        sections = [
            *self._presentation.sections,
            Section("Scale", [self.scale] if self.scale else []),
            Section("Failed tasks", [f"{name}: {error}" for name, error in self.failures.items()]),
        ]
        return Summary(find_study(self.name).title, subtitle, sections, self.warnings)

    def _page(self) -> str:
        return self._presentation.render_page("study", self._summary())


@notebook_html.register
def _study_html(study: Study) -> str:
    return wrap_in_frame(study._page())
