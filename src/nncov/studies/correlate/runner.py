"""Reads a table, chooses the pairs of columns, and correlates them within each group of rows.

Results are read more leniently than a model's inputs: a word such as "failed" is a gap, and numbers may be
percentages or infinite.
"""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nncov.config.specs import split_column_names
from nncov.config.study_options import CorrelateOptions
from nncov.data.cells import MISSING, typed_column
from nncov.data.formats.registry import read_table_file
from nncov.data.table import DataTable, TableOptions, table_from_frame
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, option, suggest_choice
from nncov.reports.pages import write_page
from nncov.studies.common.matrices import CorrelationTest
from nncov.studies.common.presentation import check_folder
from nncov.studies.common.statistics import CORRECTIONS, METHODS, parse_choice
from nncov.studies.correlate.result import MAX_DRAWN_PAIRS, Correlations

MAX_PAIRS = 100_000
# This limits rows times pairs times resamples to about ten minutes of Kendall's tau.
MAX_WORK = 5 * 10**9

RowGroups = dict[str | None, list[int]]
"""The indices of the rows in each group. Without grouping, the only group is None."""

_GAPS = (*MISSING, "", "undefined")
_NUMERAL = re.compile(r"'?[-+\u2212(]?([\d.,\s'\u2019]*\d[.,]?([eE][-+]?\d+)?|inf(inity)?)[-)]?\s?%?", re.IGNORECASE)


def run_correlate(options: CorrelateOptions) -> Correlations:
    """Correlate a table's columns, and write the pairs, heat maps and report if there is a folder for them."""
    method = parse_choice("method", options.method, METHODS)
    correction = parse_choice("correction", options.correction, CORRECTIONS)
    if options.out is not None:
        check_folder(Path(options.out), "correlate")
    result = _correlate_table(options, CorrelationTest(method, correction, options.resamples, options.seed))
    if options.out is not None:
        result._presentation.write(Path(options.out), "correlate")
        write_page(result._page, None, options.out)
    return result


def _correlate_table(options: CorrelateOptions, test: CorrelationTest) -> Correlations:
    # These name the table's columns that become the rows, and the columns, of the correlation matrix.
    matrix_rows = split_column_names(options.rows)
    matrix_columns = split_column_names(options.columns)
    key_names = [name for name in (options.by, options.cluster) if name]
    table = _read_table(options.table, [*key_names, *matrix_rows, *matrix_columns], TableOptions.of(options))
    group_column = find_columns(table, [options.by])[0] if options.by else None
    cluster_column = find_columns(table, [options.cluster])[0] if options.cluster else None
    matrix_rows = find_columns(table, matrix_rows)
    matrix_columns = find_columns(table, matrix_columns)

    candidates = matrix_columns or [name for name in table.columns if name not in (group_column, cluster_column)]
    numbers, text_columns = _read_columns(table, [*matrix_rows, *candidates], required=[*matrix_rows, *matrix_columns])
    if not matrix_columns:
        matrix_columns = [name for name in numbers if name not in matrix_rows]
    groups = _group_rows(table, group_column)
    _check_amount_of_work(table, _count_pairs(matrix_rows, matrix_columns), len(groups), test.resamples)
    column_pairs = _list_pairs(matrix_rows, matrix_columns)
    if not column_pairs:
        raise NncovError(f"{table.name} needs two columns of numbers, and has {len(numbers)}. Check its separator.")
    clusters = None if cluster_column is None else np.array(_read_group_names(table, cluster_column))

    pairs = []
    for done, (group, rows) in enumerate(groups.items()):
        if options.progress:
            options.progress("Groups", done, len(groups))
        group_numbers = {name: values[rows] for name, values in numbers.items()}
        group_clusters = None if clusters is None else clusters[rows]
        pairs += [{"group": group, **pair} for pair in test.test_pairs(group_numbers, column_pairs, group_clusters)]
    warnings = (*map(ResultWarning.of, table.warnings), *_list_warnings(numbers, groups, len(pairs)))
    return Correlations(
        table.name,
        test.method,
        test.correction,
        test.resamples,
        tuple(pairs),
        tuple(text_columns),
        warnings,
        tuple(table.assumptions),
    )


def _read_table(source: Any, expected_columns: list[str], layout: TableOptions) -> DataTable:
    if isinstance(source, str | os.PathLike):
        table = read_table_file(Path(source), expected_columns, layout)
        if table.is_plain:
            raise NncovError(f"{source} has no columns. Save it as CSV or TSV, with a row of titles.")
        return table
    import pandas as pd

    if not isinstance(source, pd.DataFrame | Mapping | list | tuple):
        raise UsageError(f"Cannot correlate a {type(source).__name__}. Give a path, a DataFrame or a list of dicts.")
    return table_from_frame(pd.DataFrame(source), "the table")


def _read_columns(
    table: DataTable, names: Sequence[str], required: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the columns that hold numbers, and the names of the rest, none of which may be `required`."""
    numbers = {}
    text_columns = []
    for name in dict.fromkeys(names):
        values = read_numbers(table, name)
        if values is not None:
            numbers[name] = values
        elif name in required:
            raise NncovError(f"The column {name} of {table.name} holds text, not numbers. Choose another.")
        else:
            text_columns.append(name)
    return numbers, text_columns


def _read_group_names(table: DataTable, column: str) -> list[str]:
    """Return a column as text. Spellings that differ only in letter case or width all become the first of them."""
    cells = table.columns[column]
    if None in cells:
        raise NncovError(f"{table.where(cells.index(None))} has no {column}. Fill it in, or remove the row.")
    spellings = [str(cell) for cell in cells]
    first_spellings: dict[str, str] = {}
    names = [first_spellings.setdefault(unicodedata.normalize("NFKC", text).casefold(), text) for text in spellings]
    for name, spelling in zip(names, spellings, strict=True):
        if name != spelling:
            message = f"{column} has both '{name}' and '{spelling}'. Such spellings count as one."
            table.warn(ResultWarning("spellings-merged", message))
            break
    return names


def _group_rows(table: DataTable, column: str | None) -> RowGroups:
    if not table.lines:
        raise NncovError(f"{table.name} has titles, but no rows. Check the file.")
    if column is None:
        return {None: list(range(len(table.lines)))}
    groups: RowGroups = {}
    for row, name in enumerate(_read_group_names(table, column)):
        groups.setdefault(name, []).append(row)
    return groups


def _count_pairs(matrix_rows: Sequence[str], matrix_columns: Sequence[str]) -> int:
    """Return the most pairs that `_list_pairs` could give, without listing what may be millions."""
    if matrix_rows:
        return len(matrix_rows) * len(matrix_columns)
    return len(matrix_columns) * (len(matrix_columns) - 1) // 2


def _list_pairs(matrix_rows: Sequence[str], matrix_columns: Sequence[str]) -> list[tuple[str, str]]:
    """Pair each of the matrix's rows with each of its columns or, without rows, the columns with each other."""
    if not matrix_rows:
        return list(itertools.combinations(matrix_columns, 2))
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for first, second in itertools.product(matrix_rows, matrix_columns):
        if first != second:
            # A pair that comes up in both orders is one test.
            pairs.setdefault(frozenset((first, second)), (first, second))
    return list(pairs.values())


def _check_amount_of_work(table: DataTable, pair_count: int, group_count: int, resamples: int) -> None:
    if pair_count * group_count > MAX_PAIRS:
        raise NncovError(
            f"That is {pair_count * group_count:,} correlations, and the limit is {MAX_PAIRS:,}. "
            f"Choose some with {option('columns')}."
        )
    work_per_resample = pair_count * len(table.lines)
    if work_per_resample * resamples > MAX_WORK:
        affordable = MAX_WORK // work_per_resample
        suggestion = affordable if affordable >= 100 else 0  # Fewer resamples give no useful interval.
        raise NncovError(
            f"Intervals for {format_count(pair_count, 'pair')} of {len(table.lines):,} rows would take too long. "
            f"Use {option('resamples', suggestion)}, or choose some columns with {option('columns')}."
        )


def _list_warnings(numbers: Mapping[str, np.ndarray], groups: RowGroups, pair_count: int) -> list[ResultWarning]:
    """Warn of gaps, of constant columns, and of too many pairs to draw."""
    gap_counts = {name: int(np.isnan(values).sum()) for name, values in numbers.items()}
    with_gaps = [f"{name} ({count:,})" for name, count in gap_counts.items() if count]
    constant = []
    for group, rows in groups.items():
        for name, values in numbers.items():
            group_values = values[rows]
            if len(rows) > 1 and len(np.unique(group_values[~np.isnan(group_values)])) == 1:
                constant.append(name if group is None else f"{name} in {group}")
    warnings = []
    if with_gaps:
        message = f"Each pair leaves out the rows with a gap in: {format_list(with_gaps, 8)}."
        warnings.append(ResultWarning("rows-with-gaps", message))
    if constant:
        message = f"These columns are constant, so their correlations are undefined: {format_list(constant, 8)}."
        warnings.append(ResultWarning("constant-columns", message))
    if pair_count > MAX_DRAWN_PAIRS:
        message = f"There are over {MAX_DRAWN_PAIRS:,} pairs, so no heat map is drawn."
        warnings.append(ResultWarning("too-many-pairs-to-draw", message))
    return warnings


def find_columns(table: DataTable, wanted: Iterable[str]) -> list[str]:
    """Find the columns that the user named, and return their names as the table spells them, each once."""
    names = []
    for name in wanted:
        matches = table.match_columns(name)
        if len(matches) != 1:
            raise UsageError(f"{table.name} has no one column '{name}'. {suggest_choice(name, table.columns)}")
        names.append(matches[0])
    return list(dict.fromkeys(names))


def read_numbers(table: DataTable, name: str) -> np.ndarray | None:
    """Return a column as floats with NaN for its gaps, or None if it is mostly text.

    A few words among the numbers count as gaps, with a warning.
    """
    cells = [_normalise_cell(cell) for cell in table.columns[name]]
    word_rows = [row for row, cell in enumerate(cells) if cell is not None and not _is_number(cell)]
    if 2 * len(word_rows) > sum(cell is not None for cell in cells):
        return None
    if word_rows:
        examples = format_list((f"'{str(cells[row])[:40]}' (line {table.lines[row]})" for row in word_rows), 3)
        message = f"{name} has {format_count(len(word_rows), 'cell')} of text, taken for gaps: {examples}."
        table.warn(ResultWarning("text-among-numbers", message))
    for row in word_rows:
        cells[row] = None
    if len({str(cell).endswith("%") for cell in cells if cell is not None}) > 1:
        raise NncovError(f"{table.name}: only some numbers of {name} are percentages. Write them all alike.")
    cells = [cell.removesuffix("%").strip() if isinstance(cell, str) else cell for cell in cells]
    return _parse_floats(table, name, cells)


def _normalise_cell(cell: Any) -> Any:
    """Turn full-width digits into plain ones, and any spelling of a gap into None."""
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell)
    return None if str(cell).strip().lower() in _GAPS else cell


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return _NUMERAL.fullmatch(cell.strip()) is not None
    return isinstance(cell, int | float)


def _parse_floats(table: DataTable, name: str, cells: list[Any]) -> np.ndarray:
    """Parse numerals with `float`, which takes any size. Those that may have separators go to `typed_column`."""
    texts = [cell for cell in cells if isinstance(cell, str)]
    # 1,234 may be a thousand, and so may 1.234 among semicolons.
    thousands_mark = "[.,]" if table.separator == ";" else ","
    may_be_grouped = re.compile(rf"[-+]?[1-9]\d{{0,2}}({thousands_mark}\d{{3}})+")
    has_both_marks = any("." in text for text in texts) and any("," in text for text in texts)
    if not has_both_marks and not any(map(may_be_grouped.fullmatch, texts)):
        with suppress(ValueError, OverflowError):
            return np.array([float(cell.replace(",", ".")) if isinstance(cell, str) else cell for cell in cells], float)
    as_text = [None if cell is None else str(cell) for cell in cells]
    values = typed_column(DataTable(table.name, {name: as_text}, table.lines, table.separator or ","), name)
    row = next((row for row, value in enumerate(values) if isinstance(value, str)), None)
    if row is not None:
        raise NncovError(f"{table.where(row)}: cannot read '{values[row]}' in {name} as a number. Correct it.")
    return np.array(values, float)
