"""Read delimited text, such as CSV and TSV, as a table with a header.

`grid.read_grid` splits the text into cells. This file finds the header and the rows of data among them. It departs
from the plain reading (first row the header, last row data) by three guesses, and each has its own function.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from nncov.data.grid import read_grid
from nncov.data.table import TEXT_COLUMN_NAMES, DataTable, check_unique_names, normalise_column_name
from nncov.errors import NncovError, ResultWarning
from nncov.io.files import read_text

_SAMPLE_ROWS = 200
_HEADER_CANDIDATES = 10
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_TOTAL_WORDS = ("total", "totals", "sum", "grandtotal", "subtotal")


def read_delimited(path: Path, wanted: list[str]) -> DataTable:
    """Read a file with a header and rows. `wanted` has column names that help to find the header."""
    return parse_delimited(read_text(path), path, wanted)


def parse_delimited(text: str, path: Path, wanted: list[str]) -> DataTable:
    """Make a table of the text of `path`. All its cells are strings, or None if they are empty."""
    known_names = {*TEXT_COLUMN_NAMES, *map(normalise_column_name, wanted)}
    grid = read_grid(text, path, known_names)
    table = DataTable(str(path), {}, [], grid.separator)
    counts = (grid.cells.to_numpy()[:_SAMPLE_ROWS] != "").sum(axis=1).tolist()
    usual_count = max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]

    rows = grid.cells.iloc[_count_title_rows(grid.cells, counts, usual_count, known_names) :]
    header = rows.iloc[0].tolist()[: grid.widths[rows.index[0]]]
    if _looks_like_data(header, known_names):
        header = [str(number) for number in range(len(header))]
        message = f"{path} seems to have no header, so its columns are called 0 to {len(header) - 1}."
        table.warn(ResultWarning("table-without-header", message))
    else:
        # Files that were joined repeat their header.
        rows = rows[(rows.to_numpy() != rows.iloc[0].to_numpy()).any(axis=1)]
    while len(rows) > 1 and _looks_like_footer(rows.iloc[-1].tolist(), usual_count):
        message = f"{path}, line {rows.index[-1]} looks like a footer, and is left out."
        table.warn(ResultWarning("table-footer-skipped", message))
        rows = rows.iloc[:-1]
    _check_row_widths(rows, header, path, grid.separator)

    # pandas writes its index as a column without a name, and calls that "Unnamed: 0" when it reads it again.
    names = {position: name for position, name in enumerate(header) if name and not name.startswith("Unnamed: ")}
    check_unique_names(list(names.values()), str(path))
    cells = rows.to_numpy()
    table.columns = {name: [cell or None for cell in cells[:, position]] for position, name in names.items()}
    table.lines = rows.index.tolist()
    return table


def _count_title_rows(cells: Any, counts: list[int], usual_count: int, known_names: set[str]) -> int:
    """Guess how many rows of titles and comments stand above the header, from their `counts` of filled cells."""
    # A header may have one cell fewer than the data, because pandas gives its index no name.
    least_count = max(min(2, usual_count), usual_count - 1)
    candidates = [
        row for row, count in enumerate(counts) if count >= least_count and not cells.iat[row, 0].startswith("# ")
    ]
    for row in candidates[:_HEADER_CANDIDATES]:
        if known_names.intersection(map(normalise_column_name, cells.iloc[row])):
            return row
    return candidates[0] if candidates else 0


def _looks_like_data(first_row: list[str], known_names: set[str]) -> bool:
    """Guess whether a table lacks a header: its first row has a number, and no name that we know."""
    positions = [str(number) for number in range(len(first_row))]
    names = set(map(normalise_column_name, first_row)) - set(positions)
    return any(map(_NUMBER.fullmatch, first_row)) and not names & known_names and first_row != positions


def _looks_like_footer(last_row: list[str], usual_count: int) -> bool:
    """Guess whether the last row is a sum or a note below the table."""
    is_note = usual_count > 2 and sum(map(bool, last_row)) == 1
    return is_note or normalise_column_name(last_row[0]) in _TOTAL_WORDS


def _check_row_widths(rows: Any, header: list[str], path: Path, separator: str) -> None:
    """Raise an error if a row has a cell beyond the header's last name."""
    width = max(position + 1 for position, name in enumerate(header) if name)
    long_lines = rows.index[(rows.to_numpy()[:, width:] != "").any(axis=1)]
    if len(long_lines):
        raise NncovError(
            f"{path}, line {long_lines[0]} has more cells than the header's {width}. "
            f"Quote cells that hold {separator!r}."
        )
