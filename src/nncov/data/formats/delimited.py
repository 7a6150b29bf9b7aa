"""Read delimited text, such as CSV and TSV, or a sheet of a workbook, as a table with a header.

`grid.py` splits the file into cells. The plain reading of them is that the first row is the header and that all
others are data. This file departs from it only where the cells contradict it, and then says so.
"""

import math
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nncov.data.cells import MISSING
from nncov.data.grid import Grid, read_grid
from nncov.data.table import (
    LABEL_COLUMN_NAMES,
    NUL_SYMBOL,
    SUBSET_COLUMN,
    TEXT_COLUMN_NAMES,
    DataTable,
    TableOptions,
    check_unique_names,
    normalise_column_name,
)
from nncov.errors import NncovError, ResultWarning, format_count, option
from nncov.results import Assumption

_SAMPLE_ROWS = 200
_HEADER_CANDIDATES = 10
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")
_TOTAL_WORDS = ("total", "totals", "sum", "grandtotal", "subtotal")
_USUAL_NAMES = frozenset((*TEXT_COLUMN_NAMES, *LABEL_COLUMN_NAMES))
# The title of a lone column of texts ends in one of these, as "review_text" and "Customer feedback" do.
_TEXT_TITLE_WORDS = (*TEXT_COLUMN_NAMES, "body", "tweet", "title", "description", "feedback", "query", "utterance")
_MAX_TITLE_WORDS = 3


def read_delimited(path: Path, wanted: list[str], options: TableOptions) -> DataTable:
    """Read a file with a header and rows. All the table's cells are strings, or None if they are empty.

    `wanted` has the column names that the user gave, which help to find the header.
    """
    wanted_names = set(map(normalise_column_name, wanted))
    grid = read_grid(path, options, {*TEXT_COLUMN_NAMES, *wanted_names})
    table = DataTable(str(path), {}, [], grid.separator, assumptions=list(grid.assumptions))
    rows, has_header = _find_header(grid, table, wanted_names, options)
    if has_header:
        header = rows.iloc[0].tolist()
        rows = _drop_repeated_headers(rows, table)
    else:
        header = [str(position) for position in range(grid.widths[rows.index[0]])]
    while len(rows) > 1 and _ends_in_footer(rows, grid):
        message = f"{path}, line {rows.index[-1]} looks like a footer, and is left out."
        table.warn(ResultWarning("table-footer-skipped", message))
        rows = rows.iloc[:-1]
    _check_row_widths(rows, header, path, grid.separator)

    cells = rows.to_numpy()
    if SUBSET_COLUMN in header:
        cells = np.frompyfunc(lambda cell: cell.replace(NUL_SYMBOL, "\0"), 1, 1)(cells)
    names = _name_columns(header, cells, table)
    table.columns = {name: [cell or None for cell in cells[:, position]] for position, name in names.items()}
    table.lines = rows.index.tolist()
    if options.holds_inputs and not has_header and len(header) == 1 and not _holds_numbers(cells[:, 0]):
        table.columns = {"text": table.columns["0"]}
        table.is_plain = True
    return table


def _find_header(grid: Grid, table: DataTable, wanted_names: set[str], options: TableOptions) -> tuple[Any, bool]:
    """Return the rows below any titles, and whether the first of them is a header."""
    line = options.header
    if line == 0:
        return grid.cells, False
    if line is not None:
        if line not in grid.cells.index:
            raise NncovError(
                f"No row of {table.name} starts on line {line}. Give {option('header')} the header's line."
            )
        return grid.cells.loc[line:], True

    rows = grid.cells.iloc[_count_title_rows(grid.cells.to_numpy()[:_SAMPLE_ROWS], wanted_names) :]
    if rows.shape[1] == 1:
        rows = rows.iloc[_count_titles_above_one_column(rows[0], grid, wanted_names) :]
    sample = rows.to_numpy()[:_SAMPLE_ROWS]
    first_row = sample[0].tolist()
    line = rows.index[0]
    is_lone_column_of_words = len(first_row) == 1 and not _holds_numbers(sample[1:, 0])
    is_lone_text = is_lone_column_of_words and options.holds_inputs
    if _has_known_name(first_row, wanted_names):
        has_header = True
        is_plain_to_see = True
    elif is_lone_text:
        is_plain_to_see = first_row == ["0"] or _is_text_title(first_row[0])
        has_header = is_plain_to_see or (first_row[0].isidentifier() and not wanted_names)
    elif is_lone_column_of_words:
        # The names of groups repeat, and a title does not.
        has_header = first_row[0] not in rows[0].iloc[1:].tolist()
        is_plain_to_see = True
    else:
        has_header = not _starts_with_data(sample, wanted_names)
        is_plain_to_see = not any(map(_NUMBER.fullmatch, first_row)) and any(map(_holds_numbers, sample[1:].T))

    if len(rows) < len(grid.cells):
        message = f"The rows of {table.name} above line {line} are titles, and are left out."
        table.assumptions.append(Assumption("header", message, "header"))
    if not has_header:
        table.assumptions.append(Assumption("header", f"{table.name} has no header.", "header"))
        reading = f"its columns are called 0 to {grid.widths[line] - 1}"
        if len(first_row) == 1:
            reading = "each row is a text" if is_lone_text else "its column is called 0"
        message = f"{table.name} seems to have no header, so {reading}. If it has one, pass {option('header', line)}."
        table.warn(ResultWarning("table-without-header", message))
    elif not is_plain_to_see:
        table.assumptions.append(Assumption("header", f"Line {line} of {table.name} is its header.", "header"))
        if is_lone_text:
            message = f"'{first_row[0]}' is read as the header of {table.name}, and not as a text."
            table.warn(ResultWarning("header-unclear", f"{message} If it is one, pass {option('header', 'none')}."))
    return rows, has_header


def _count_title_rows(sample: np.ndarray, wanted_names: set[str]) -> int:
    """Count the titles and comments above the header. They fill fewer cells than the rows of the table do."""
    is_filled = sample != ""
    counts = is_filled.sum(axis=1)
    widths = sample.shape[1] - is_filled[:, ::-1].argmax(axis=1)
    usual_width = _most_common(widths)
    usual_count = _most_common(counts)
    # pandas gives its index no name, so a header may have a cell fewer than the data, or start with empty cells.
    is_full = (counts >= max(min(2, usual_count), usual_count - 1)) | (~is_filled[:, 0] & (widths >= usual_width))
    candidates = [row for row in np.flatnonzero(is_full).tolist() if not sample[row, 0].startswith("# ")]
    if not candidates:
        return 0
    first = candidates[0]
    if first and _is_commented_header(sample[first - 1], sample[first]):
        return first - 1
    if usual_width == 1 or _has_known_name(sample[first], wanted_names):
        return first
    # A title may have several cells, as "Exported,2024-05-01" has. One usual name below it may be a mere label.
    for row in candidates[1:_HEADER_CANDIDATES]:
        names = {normalise_column_name(cell) for cell in sample[row] if not cell.isdecimal()}
        usual_names_needed = 1 if widths[first] < widths[row] == usual_width else 2
        has_number = any(map(_NUMBER.fullmatch, sample[row]))
        if names & wanted_names or (len(names & _USUAL_NAMES) >= usual_names_needed and not has_number):
            return row
    return first


def _is_commented_header(row: Any, next_row: Any) -> bool:
    """Tell whether a row is the header that `numpy.savetxt` writes: a comment with a title above each number."""
    has_titles = all(cell and not _NUMBER.fullmatch(cell) for cell in row)
    return len(row) > 1 and row[0].startswith("# ") and has_titles and all(map(_NUMBER.fullmatch, next_row))


def _count_titles_above_one_column(column: Any, grid: Grid, wanted_names: set[str]) -> int:
    """Count the titles above a lone column. Only a header that was named, or that follows a gap, shows them."""
    for row, (line, cell) in enumerate(column.iloc[:_HEADER_CANDIDATES].items()):
        may_start_table = row == 0 or line in grid.lines_after_gaps
        if normalise_column_name(cell) in wanted_names - {"0"} or (may_start_table and _is_text_title(cell)):
            return row
    return 0


def _most_common(numbers: np.ndarray) -> int:
    """Return the most common number, and of equally common ones the largest."""
    return int(max(Counter(numbers.tolist()).items(), key=lambda item: (item[1], item[0]))[0])


def _has_known_name(row: Any, wanted_names: set[str]) -> bool:
    """Tell whether a row holds a usual column name, or one that the user gave and that is not a column's number."""
    names = set(map(normalise_column_name, row)) - {str(position) for position in range(len(row))}
    return bool(names & (wanted_names | _USUAL_NAMES))


def _is_text_title(cell: str) -> bool:
    """Tell whether a cell reads like the title of a column of texts."""
    words = re.split(r"[ _]", cell.lower())
    return len(words) <= _MAX_TITLE_WORDS and words[-1].removesuffix("s") in _TEXT_TITLE_WORDS


def _holds_numbers(cells: Any) -> bool:
    """Tell whether most of the cells that are not empty are numbers."""
    filled = [cell for cell in cells if cell]
    return 2 * sum(_NUMBER.fullmatch(cell) is not None for cell in filled) > len(filled)


def _starts_with_data(sample: np.ndarray, wanted_names: set[str]) -> bool:
    """Tell whether the first row is like the others: it has a number above each column of numbers."""
    first_row = sample[0].tolist()
    titles = first_row if first_row[0] else first_row[1:]
    positions = [str(position) for position in range(len(titles))]
    if titles == positions:  # These are the titles that pandas gives to an array.
        return False
    if wanted_names and wanted_names <= set(positions):
        return True
    for title, column in zip(first_row, sample[1:].T, strict=True):
        is_word = title.lower() not in ("", *MISSING) and not _NUMBER.fullmatch(title)
        if is_word and _holds_numbers(column):
            return False
    return any(map(_NUMBER.fullmatch, first_row)) and not _has_years_as_titles(sample)


def _has_years_as_titles(sample: np.ndarray) -> bool:
    """Tell whether the numbers in the first row are rising years, above columns that hold other numbers."""
    columns = [column for column in sample.T if _NUMBER.fullmatch(column[0])]
    years = [column[0] for column in columns]
    return (
        all(map(_YEAR.fullmatch, years))
        and all(earlier < later for earlier, later in pairwise(years))
        and not any(all(map(_YEAR.fullmatch, column)) for column in columns)
    )


def _drop_repeated_headers(rows: Any, table: DataTable) -> Any:
    """Return the rows below the header, without the copies of it that files bring when they are joined."""
    header = rows.iloc[0].to_numpy()
    rows = rows.iloc[1:]
    # A lone text, or a row of numbers, can equal the header by chance.
    if len(header) == 1 or not any(cell and not _NUMBER.fullmatch(cell) for cell in header):
        return rows
    is_copy = (rows.to_numpy() == header).all(axis=1)
    if is_copy.any():
        message = f"{table.name} repeats its header in {format_count(int(is_copy.sum()), 'row')}, left out."
        table.assumptions.append(Assumption("header", message, "header"))
    return rows[~is_copy]


def _ends_in_footer(rows: Any, grid: Grid) -> bool:
    """Tell whether the last row is a sum or a note that cannot be data. The word "Total" alone does not show that."""
    cells = rows.to_numpy()
    last_row = cells[-1]
    above = cells[:-1]
    is_total = normalise_column_name(last_row[0]) in _TOTAL_WORDS
    is_note = len(last_row) > 2 and not any(last_row[1:]) and not _NUMBER.fullmatch(last_row[0])
    if len(last_row) == 1 or not (is_total or is_note):
        return False
    # In some files every row follows an empty line.
    is_set_apart = rows.index[-1] in grid.lines_after_gaps and rows.index[-2] not in grid.lines_after_gaps
    if is_set_apart or _holds_numbers(above[-_SAMPLE_ROWS:, 0]):
        return True
    # One column can add up by chance, as the labels 0, 1 and 1 do.
    return is_total and sum(_ends_in_sum(column) for column in cells.T[1:]) > 1


def _ends_in_sum(column: np.ndarray) -> bool:
    """Tell whether the last cell of a column is the sum of the others, and is not 0."""
    try:
        total = float(column[-1].replace(",", "."))
        numbers = [float(cell.replace(",", ".")) for cell in column[:-1] if cell]
    except ValueError:
        return False
    return total != 0 and math.isclose(total, sum(numbers), rel_tol=1e-4)


def _name_columns(header: list[str], cells: np.ndarray, table: DataTable) -> dict[int, str]:
    """Return the name of each column by its position, and leave out those that have none."""
    # pandas writes its index as a column without a name, and calls that "Unnamed: 0" when it reads it again.
    names = {position: name for position, name in enumerate(header) if name and not name.startswith("Unnamed: ")}
    check_unique_names(list(names.values()), table.name)
    for position in range(min(names, default=0), len(header)):
        if not header[position] and any(cells[:, position]):
            message = f"Column {position + 1} of {table.name} has no title, and is left out. Give it one to use it."
            table.warn(ResultWarning("column-without-title", message))
    return names


def _check_row_widths(rows: Any, header: list[str], path: Path, separator: str) -> None:
    """Raise an error if a row has a cell beyond the header's last name."""
    width = max(position + 1 for position, name in enumerate(header) if name)
    long_lines = rows.index[(rows.to_numpy()[:, width:] != "").any(axis=1)]
    if len(long_lines):
        raise NncovError(
            f"{path}, line {long_lines[0]} has more cells than the header's {width}. Quote cells that hold "
            f"{separator!r}, give every column a title, or name the header's line with {option('header')}."
        )
