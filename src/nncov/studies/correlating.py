"""`correlate`."""

import itertools
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.config.options import Progress
from nncov.config.specs import split_column_names
from nncov.data.formats.registry import read_table_file
from nncov.data.table import DataTable, table_from_frame
from nncov.errors import NncovError, UsageError, format_count, format_list
from nncov.io.files import PathLike, check_document
from nncov.reports.charts import Figure
from nncov.reports.notebook import wrap_in_frame
from nncov.reports.pages import write_page
from nncov.reports.summary import Section, Summary
from nncov.results import JSON_FORMAT, BaseResult, data_frame, notebook_html, to_json_dict, warnings_to_json
from nncov.studies.columns import find_columns, read_numbers
from nncov.studies.matrices import CorrelationTest, correlation_heat_map, heat_map_caption
from nncov.studies.presentation import Presentation, check_folder, format_interval, group_rows
from nncov.studies.statistics import RESAMPLES, check_choices

if TYPE_CHECKING:
    import pandas as pd

MAX_PAIRS = 100_000
# Rows times pairs times resamples: about ten minutes of Kendall's tau.
MAX_WORK = 5 * 10**9
MAX_RESAMPLES = 100_000
MAX_DRAWN = 10_000
SHOWN = 15


@dataclass(frozen=True, eq=False)
class Correlations(BaseResult):
    """The correlation of each pair of columns in a table, as `nncov.correlate` finds it."""

    table: str
    method: str
    correction: str
    resamples: int
    pairs: tuple[dict[str, Any], ...] = field(repr=False)
    skipped: tuple[str, ...]
    """The columns of text."""
    warnings: tuple[str, ...]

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
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each pair of columns in each group."""
        return data_frame(list(self.pairs))

    def _outline(self) -> Summary:
        groups = list(group_rows(self.pairs, "group").items())[:SHOWN]
        sections = [self._group_section(group, pairs) for (group,), pairs in groups]
        if self.skipped:
            sections.append(Section("Notes", [f"Columns of text, left out: {format_list(self.skipped, 12)}."]))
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
            for pair in defined[:SHOWN]
        ]
        line = f"{sum(pair['significant'] for pair in pairs):,} of {format_count(len(pairs), 'pair')} hold"
        if len(defined) < len(pairs):
            line += f", and {len(pairs) - len(defined):,} are undefined"
        line += f". The {SHOWN} strongest:" if len(defined) > SHOWN else "."
        titles = ["a", "b", f"{self.method} [95%]", "p", "corrected", "n", "holds"]
        return Section("" if group is None else str(group), [line], titles, rows, range(2, 6))

    @cached_property
    def _presentation(self) -> Presentation:
        figures = []
        if len(self.pairs) <= MAX_DRAWN:
            for number, ((group,), pairs) in enumerate(group_rows(self.pairs, "group").items(), 1):
                title = "All rows" if group is None else str(group)
                charts = [correlation_heat_map(title, pairs)]
                figures.append(Figure(f"matrix-{number}", title, heat_map_caption(self.method), charts))
        return Presentation(figures=figures, tables={"pairs": self.pairs}, details=self._outline().nonempty_sections)

    def _page(self) -> str:
        # The page has the summary's tables among its details, below the heat maps.
        return self._presentation.render_page("correlate", replace(self._outline(), sections=()))


@notebook_html.register
def _correlations_html(result: Correlations) -> str:
    return wrap_in_frame(result._page())


def correlate(
    table: Any,
    *,
    by: str | None = None,
    method: str = "kendall",
    columns: str | Sequence[str] | None = None,
    rows: str | Sequence[str] | None = None,
    cluster: str | None = None,
    correction: str = "holm",
    resamples: int = RESAMPLES,
    seed: int = 0,
    out: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress | None = None,
) -> Correlations:
    """Correlate the columns of numbers in a file, a DataFrame or a list of dicts, within each value of `by`.

    With `rows`, only those columns are set against the others, or against `columns`. Where lines of the table are
    not independent, name the column that they share as `cluster`: intervals then resample whole clusters.

        result = nncov.correlate("models.csv", by="dataset", cluster="arch")
        result.pairs[0]["statistic"]
    """
    check_choices(method := method.lower(), correction := correction.lower())
    if not (0 <= resamples <= MAX_RESAMPLES and seed >= 0):
        raise UsageError(f"--resamples must be from 0 to {MAX_RESAMPLES:,}, and --seed at least 0.")
    if html is not None:
        check_document(html)
    if out is not None:
        check_folder(Path(out), "correlate")
    sheet = _sheet(table, [*filter(None, (by, cluster)), *split_column_names(rows), *split_column_names(columns)])
    keys = {role: find_columns(sheet, [name])[0] for role, name in (("by", by), ("cluster", cluster)) if name}
    first, second = find_columns(sheet, split_column_names(rows)), find_columns(sheet, split_column_names(columns))
    candidates = [*first, *(second or (title for title in sheet.columns if title not in keys.values()))]
    read = {title: read_numbers(sheet, title) for title in dict.fromkeys(candidates)}
    if wordy := [title for title in (*first, *second) if read[title] is None]:
        raise NncovError(f"The column {wordy[0]} of {sheet.name} holds text, not numbers. Choose another.")
    numbers = {title: values for title, values in read.items() if values is not None}
    others = [title for title in second or numbers if second or title not in first]
    groups = _groups(sheet, keys.get("by"))
    count = len(first) * len(others) if first else len(others) * (len(others) - 1) // 2
    _check_size(sheet, count, len(groups), resamples)
    wanted = _wanted(first, others)
    if not wanted:
        raise NncovError(f"{sheet.name} needs two columns of numbers, and has {len(numbers)}. Check its separator.")
    clusters = np.array(_names(sheet, keys["cluster"])) if "cluster" in keys else None
    test = CorrelationTest(method, correction, resamples, seed)
    pairs: list[dict[str, Any]] = []
    for done, (group, at) in enumerate(groups.items()):
        if progress:
            progress("Groups", done, len(groups))
        own = {title: values[at] for title, values in numbers.items()}
        pairs += [
            {"group": group, **p} for p in test.test_pairs(own, wanted, None if clusters is None else clusters[at])
        ]
    warnings = [*sheet.warnings, *_remarks(numbers, groups)]
    warnings += [f"There are over {MAX_DRAWN:,} pairs, so no heat map is drawn."] * (len(pairs) > MAX_DRAWN)
    skipped = tuple(title for title, values in read.items() if values is None)
    result = Correlations(sheet.name, method, correction, resamples, tuple(pairs), skipped, tuple(warnings))
    if out is not None:
        result._presentation.write(Path(out), "correlate")
    write_page(result._page, html, out)
    return result


def _sheet(table: Any, wanted: list[str]) -> DataTable:
    if isinstance(table, str | Path):
        sheet = read_table_file(Path(table), wanted)
        if sheet.is_plain:
            raise NncovError(f"{table} has no columns. Save it as CSV or TSV, with a row of titles.")
        return sheet
    import pandas

    if not isinstance(table, pandas.DataFrame | Mapping | list | tuple):
        raise UsageError(f"Cannot correlate a {type(table).__name__}. Give a path, a DataFrame or a list of dicts.")
    return table_from_frame(pandas.DataFrame(table), "the table")


def _names(sheet: DataTable, title: str) -> list[str]:
    cells = sheet.columns[title]
    if empty := [row for row, cell in enumerate(cells) if cell is None]:
        raise NncovError(f"{sheet.where(empty[0])} has no {title}. Fill it in, or remove the row.")
    first: dict[str, str] = {}
    names = [first.setdefault(unicodedata.normalize("NFKC", str(cell)).casefold(), str(cell)) for cell in cells]
    if other := next(((name, cell) for name, cell in zip(names, cells, strict=True) if name != str(cell)), None):
        sheet.warnings.append(f"{title} has both '{other[0]}' and '{other[1]}'. Such spellings count as one.")
    return names


def _groups(sheet: DataTable, title: str | None) -> dict[str | None, list[int]]:
    if not sheet.lines:
        raise NncovError(f"{sheet.name} has titles, but no rows. Check the file.")
    groups: dict[str | None, list[int]] = {}
    for row, name in enumerate(_names(sheet, title) if title else [None] * len(sheet.lines)):
        groups.setdefault(name, []).append(row)
    return groups


def _wanted(first: Sequence[str], others: Sequence[str]) -> list[tuple[str, str]]:
    pairs = itertools.product(first, others) if first else itertools.combinations(others, 2)
    # A pair that both lists give, in either order, is one test.
    return list({frozenset(pair): pair for pair in reversed(list(pairs)) if pair[0] != pair[1]}.values())[::-1]


def _check_size(sheet: DataTable, pairs: int, groups: int, resamples: int) -> None:
    if pairs * groups > MAX_PAIRS:
        raise NncovError(
            f"That is {pairs * groups:,} correlations, and the limit is {MAX_PAIRS:,}. Choose some with --columns."
        )
    if pairs * len(sheet.lines) * resamples > MAX_WORK:
        most = MAX_WORK // (pairs * len(sheet.lines))
        raise NncovError(
            f"Intervals for {format_count(pairs, 'pair')} of {len(sheet.lines):,} rows would take too long. "
            f"Use --resamples {most if most >= 100 else 0}, or choose some --columns."
        )


def _remarks(numbers: Mapping[str, np.ndarray], groups: Mapping[str | None, list[int]]) -> list[str]:
    gaps = [f"{title} ({count:,})" for title, values in numbers.items() if (count := int(np.isnan(values).sum()))]
    constant = [
        title if group is None else f"{title} in {group}"
        for group, at in groups.items()
        for title, values in numbers.items()
        if len(np.unique(values[at][~np.isnan(values[at])])) == 1 < len(at)
    ]
    remarks = {"Each pair leaves out the rows with a gap in": gaps, "Constant, and so undefined": constant}
    return [f"{text}: {format_list(names, 8)}." for text, names in remarks.items() if names]
