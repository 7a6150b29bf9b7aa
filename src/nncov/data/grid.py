"""Split delimited text into a grid of cells. Data, label files, class files and `correlate` all use this.

pandas splits the text, and is told to convert nothing. It would otherwise read the text "NA" as a gap, round long
numbers, rename repeated columns, and turn the first cells of a row that is too long into an index.
"""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nncov.data.table import MAX_CELLS, normalise_column_name
from nncov.errors import NncovError

MAX_COLUMNS = 100_000
# Of two separators that fit equally well, the earlier is taken.
SEPARATORS = "\t;,|"

_SAMPLE_CHARACTERS = 100_000
_QUOTED_CELL = r'"[^"]*(?:""[^"]*)*"'


@dataclass(frozen=True, eq=False)
class Grid:
    """A grid holds the cells of delimited text, before any row is taken for a header."""

    cells: Any
    """A DataFrame of strings without surrounding spaces, indexed by line number. Empty rows are left out."""
    separator: str
    widths: dict[int, int]
    """The number of cells that were written in the row on each line. Shorter rows are filled up with ""."""


class _RowExtent(NamedTuple):
    """This says where a row lies in the text. A quoted cell can make a row span several lines."""

    first_line: int
    last_line: int
    width: int
    filled_width: int
    """The width without the empty cells at the row's end. It is 0 for an empty row."""
    has_valid_quotes: bool


def read_grid(text: str, path: Path, known_names: set[str] | None = None) -> Grid:
    """Split the text of `path` into cells.

    If the first line is one of the normalised `known_names`, there is one column, and commas belong to its texts.
    """
    separator, text = _find_separator(text)
    first_line = text.lstrip().partition("\n")[0]
    if known_names and normalise_column_name(first_line) in known_names and separator not in first_line:
        separator = "\t"
    quoted = separator != "\t" or _is_quoted_tsv(text)
    extents = [row for row in _locate_rows(text, separator, quoted) if row.filled_width]
    misquoted = next((row for row in extents if not row.has_valid_quotes), None)
    if misquoted is not None:
        # pandas would join the rows up to the next quote mark into one cell, and say nothing.
        raise NncovError(
            f"{path}, line {misquoted.first_line} has a quoted cell that is not closed where the cell ends. "
            "Check its quote marks."
        )
    width = max((row.filled_width for row in extents), default=0)
    if width > MAX_COLUMNS or width * len(extents) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_CELLS:,} cells or {MAX_COLUMNS:,} columns. Split it.")
    cells = _split_cells(text, extents, width, separator, quoted) if extents else None
    if cells is None or cells.empty:
        raise NncovError(f"{path} has no rows. Check the path.")
    return Grid(cells, separator, {row.first_line: min(row.width, width) for row in extents})


def read_lookup_rows(text: str, path: Path) -> dict[int, list[str]]:
    """Return the rows of a label file or a class file by line number, without comments and empty columns."""
    cells = read_grid(text, path).cells
    cells = cells[[not cell.startswith("# ") for cell in cells[0]]]
    if cells.empty:
        raise NncovError(f"{path} has no rows. Check the path.")
    cells = cells.loc[:, (cells.to_numpy() != "").any(axis=0)]
    rows = dict(zip(cells.index.tolist(), cells.to_numpy().tolist(), strict=True))
    for line, row in rows.items():
        # A name may be wrapped once. More line breaks mean that two stray quote marks enclose other rows.
        if any(cell.count("\n") > 1 for cell in row):
            raise NncovError(f"{path}, line {line} has a cell that runs over several lines. Check its quote marks.")
        row[:] = [cell.replace("\n", " ") for cell in row]
    return rows


def _split_cells(text: str, extents: list[_RowExtent], width: int, separator: str, quoted: bool) -> Any:
    """Split the rows at `extents` into a DataFrame of clean strings, without the rows that hold nothing."""
    import pandas

    # Rows are padded here, because the parser of pandas can run out of buffer when it pads short rows itself.
    lines = text.split("\n")
    padded = io.BytesIO()
    for row in extents:
        row_text = "\n".join(lines[row.first_line - 1 : row.last_line]).rstrip(separator)
        padded.write(f"{row_text}{separator * (width - row.filled_width)}\n".encode())
    del lines
    padded.seek(0)
    frame = pandas.read_csv(
        padded,
        sep=separator,
        names=range(width),
        header=None,
        index_col=False,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    cells = np.frompyfunc(_clean_cell, 1, 1)(frame.to_numpy())
    frame = pandas.DataFrame(cells, index=[row.first_line for row in extents], dtype=object)
    return frame[(cells != "").any(axis=1)]


def _clean_cell(cell: str) -> str:
    """Remove surrounding spaces, and the apostrophe with which a spreadsheet keeps text from being a formula."""
    cell = cell.strip().strip("\ufeff\u200b")
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _locate_rows(text: str, separator: str, quoted: bool) -> list[_RowExtent]:
    """Find the lines and the width of each row, which pandas does not tell."""
    boundary = re.escape(separator) + r"\n"
    opening = rf"(?<![^{boundary}]) *"
    if quoted:
        # Each quoted cell becomes a NUL, with a CR for each line break. `read_text` leaves neither in the text.
        text = re.sub(opening + _QUOTED_CELL, lambda cell: "\r" * cell[0].count("\n") + "\0", text)
    misplaced_quote = re.compile(rf'{opening}"|\0 *[^ {boundary}]')
    extents = []
    first_line = 1
    for row in text.split("\n"):
        last_line = first_line + row.count("\r")
        filled = row.rstrip(separator)
        filled_width = filled.count(separator) + 1 if filled else 0
        is_misquoted = quoted and ('"' in row or "\0" in row) and misplaced_quote.search(row) is not None
        extents.append(_RowExtent(first_line, last_line, row.count(separator) + 1, filled_width, not is_misquoted))
        first_line = last_line + 1
    return extents


def _find_separator(text: str) -> tuple[str, str]:
    """Return the separator that gives most rows one width, and the text without Excel's "sep=;" line."""
    stated = re.match(r'"?sep=([\t -!#-~])"?\n', text)
    if stated:
        # The line stays as an empty one, so that the others keep their numbers.
        return stated[1], text[stated.end() - 1 :]

    def count_equal_rows(separator: str) -> int:
        rows = _locate_rows(text[:_SAMPLE_CHARACTERS], separator, quoted=separator != "\t")
        return max(Counter(row.width for row in rows if row.width > 1).values(), default=0)

    return max(SEPARATORS, key=count_equal_rows), text


def _is_quoted_tsv(text: str) -> bool:
    """Tell whether a TSV file quotes its cells as spreadsheets do. In most, a quote mark is part of the text."""
    if '"' not in text:
        return False
    if all(re.fullmatch(_QUOTED_CELL, cell.strip()) for cell in re.split(r"[\t\n]", text) if '"' in cell):
        return True
    # Lines of unequal width may be cells with line breaks, if reading them so makes the rows equal.
    line_widths = {line.count("\t") for line in text.split("\n") if line.strip()}
    all_rows = _locate_rows(text, "\t", quoted=True)
    rows = [row for row in all_rows if row.filled_width]
    quotes_hide_tabs = sum(row.width - 1 for row in all_rows) < text.count("\t")
    return (
        len(line_widths) > 1
        and len({row.width for row in rows}) == 1
        and all(row.has_valid_quotes for row in rows)
        and not quotes_hide_tabs
    )
