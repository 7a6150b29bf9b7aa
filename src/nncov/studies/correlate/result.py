"""Holds the result of `correlate`, with its summary, its heat maps and its HTML page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nncov.errors import ResultWarning, format_count, format_list
from nncov.reports.charts import Figure
from nncov.reports.notebook import wrap_in_frame
from nncov.reports.summary import Section, Summary, assumption_section
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    notebook_html,
    to_json_dict,
    warnings_to_json,
)
from nncov.studies.common.matrices import correlation_heat_map, heat_map_caption
from nncov.studies.common.presentation import Presentation, format_interval, group_rows

if TYPE_CHECKING:
    import pandas as pd

MAX_DRAWN_PAIRS = 10_000
# The summary shows this many groups, and this many pairs of each.
MAX_SHOWN = 15


@dataclass(frozen=True, eq=False)
class Correlations(BaseResult):
    """This is the correlation of each pair of columns in a table, as `nncov.correlate` finds it.

    Args:
        table: The name of the table.
        method: The correlation coefficient.
        correction: The correction of the p-values for many tests.
        resamples: The number of bootstrap resamples behind each interval.
        pairs: For each group and pair of columns `a` and `b`, the `statistic`, its p-values and its interval.
        skipped: The columns that were left out because they hold text.
        warnings: Reasons to distrust the result.
        assumptions: What had to be guessed about the table's layout.

    Example:
        >>> correlations = nncov.correlate("models.csv", by="dataset")  # doctest: +SKIP
        >>> correlations.to_frame().query("significant")  # doctest: +SKIP
    """

    table: str
    method: str
    correction: str
    resamples: int
    pairs: tuple[dict[str, Any], ...] = field(repr=False)
    skipped: tuple[str, ...]
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values = {
            "format": JSON_FORMAT,
            "table": self.table,
            "method": self.method,
            "correction": self.correction,
            "resamples": self.resamples,
            "pairs": self.pairs,
            "skipped": self.skipped,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each pair of columns in each group."""
        return data_frame(list(self.pairs))

    def _summary(self) -> Summary:
        groups = list(group_rows(self.pairs, "group").items())[:MAX_SHOWN]
        sections = [self._group_section(group, pairs) for (group,), pairs in groups]
        if self.skipped:
            sections.append(Section("Notes", [f"Columns of text, left out: {format_list(self.skipped, 12)}."]))
        if self.assumptions:
            sections.append(assumption_section(self.assumptions))
        subtitle = (
            f"{format_count(len(self.pairs), 'pair')}; correction: {self.correction}; {self.resamples:,} resamples"
        )
        return Summary(f"Correlations in {self.table}", subtitle, sections, self.warnings)

    def _group_section(self, group: str | None, pairs: Sequence[Mapping[str, Any]]) -> Section:
        """Tabulate the strongest pairs of one group."""
        defined = [pair for pair in pairs if pair["statistic"] is not None]
        defined.sort(key=lambda pair: -abs(pair["statistic"]))
        rows = [
            [
                pair["a"],
                pair["b"],
                format_interval(pair["statistic"], pair["low"], pair["high"]),
                f"{pair['p']:.2g}",
                f"{pair['p_adjusted']:.2g}",
                f"{pair['n']:,}",
                "yes" if pair["significant"] else "",
            ]
            for pair in defined[:MAX_SHOWN]
        ]
        line = f"{sum(pair['significant'] for pair in pairs):,} of {format_count(len(pairs), 'pair')} hold"
        if len(defined) < len(pairs):
            line += f", and {len(pairs) - len(defined):,} are undefined"
        line += f". The {MAX_SHOWN} strongest:" if len(defined) > MAX_SHOWN else "."
        titles = ["a", "b", f"{self.method} [95%]", "p", "corrected", "n", "holds"]
        return Section("" if group is None else str(group), [line], titles, rows, range(2, 6))

    @cached_property
    def _presentation(self) -> Presentation:
        figures = []
        if len(self.pairs) <= MAX_DRAWN_PAIRS:
            for number, ((group,), pairs) in enumerate(group_rows(self.pairs, "group").items(), 1):
                title = "All rows" if group is None else str(group)
                charts = [correlation_heat_map(title, pairs)]
                figures.append(Figure(f"matrix-{number}", title, heat_map_caption(self.method), charts))
        return Presentation(figures=figures, tables={"pairs": self.pairs}, details=self._summary().nonempty_sections)

    def _page(self) -> str:
        # The page has the summary's tables among its details, below the heat maps.
        return self._presentation.render_page("correlate", replace(self._summary(), sections=()))


@notebook_html.register
def _correlations_html(result: Correlations) -> str:
    return wrap_in_frame(result._page())
