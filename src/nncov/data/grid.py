"""Read delimited text or a workbook as a grid of cells. Data, label files, class files and `correlate` use this.

pandas splits the text, and is told to convert nothing. It would otherwise read the text "NA" as a gap, round long
numbers, rename repeated columns, and turn the first cells of a row that is too long into an index.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nncov.data.formats.excel import is_workbook, read_sheet
from nncov.data.table import MAX_CELLS, TableOptions, normalise_column_name
from nncov.errors import NncovError
from nncov.io.files import read_text_and_guess
from nncov.results import Assumption

MAX_COLUMNS = 100_000
# Of two separators that fit equally well, the earlier is taken.
SEPARATORS = "\t;,|"

# The rows of a file with one column are split at this control character, which is to say not at all.
_NO_SEPARATOR = "\x1f"
_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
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
    lines_after_gaps: frozenset[int]
    """The lines whose row follows an empty one."""
    assumptions: tuple[Assumption, ...] = ()


class _RowExtent(NamedTuple):
    """This says where a row lies in the text. A quoted cell can make a row span several lines."""

    first_line: int
    last_line: int
    width: int
    filled_width: int
    """The width without the empty cells at the row's end. It is 0 for an empty row."""
    has_valid_quotes: bool


def read_text_with_assumptions(path: Path, encoding: str | None) -> tuple[str, list[Assumption]]:
    """Return the text of a file, and an assumption if its encoding had to be guessed."""
    text, guess = read_text_and_guess(path, encoding)
    return text, [] if guess is None else [Assumption("encoding", guess, "encoding")]


def read_grid(path: Path, options: TableOptions, known_names: Collection[str] = ()) -> Grid:
    """Split a file into cells.

    If the first line is one of the normalised `known_names`, there is one column, and commas belong to its texts.
    """
    if is_workbook(path):
        return _read_workbook(path, options)
    text, assumptions = read_text_with_assumptions(path, options.encoding)
    if text.startswith("```"):  # The table was copied from Markdown with its code fence.
        text = re.sub(r"\A```\w*(?=\n)|(?<=\n)```\s*\Z", "", text)
    stated = re.match(r'"?sep=([\t -!#-~])"?\n', text)
    if stated:
        # Excel's "sep=;" line stays as an empty one, so that the others keep their numbers.
        text = text[stated.end() - 1 :]
    separator = options.separator
    if separator is None and stated:
        separator = stated[1]
    if separator is None:
        separator = _guess_separator(text, known_names)
        usual_separator = _SEPARATOR_BY_SUFFIX.get(path.suffix.lower(), ",")
        if separator not in (usual_separator, _NO_SEPARATOR):
            assumptions.append(Assumption("separator", f"The cells of {path} end at {separator!r}.", "separator"))
    return replace(_split_text(text, path, separator), assumptions=tuple(assumptions))


def _read_workbook(path: Path, options: TableOptions) -> Grid:
    """Make a grid of a sheet. Its table may start in any row and column."""
    frame, assumptions = read_sheet(path, options)
    cells = frame.map(_clean_cell).astype(object)
    is_filled = cells.to_numpy() != ""
    if not is_filled.any():
        raise NncovError(f"{path} has no rows. Check the path.")
    filled_columns = np.flatnonzero(is_filled.any(axis=0))
    cells = cells.iloc[is_filled.any(axis=1), filled_columns[0] : filled_columns[-1] + 1]
    cells.columns = range(cells.shape[1])
    lines = cells.index.tolist()
    lines_after_gaps = frozenset(line for previous, line in pairwise(lines) if line > previous + 1)
    return Grid(cells, "\t", dict.fromkeys(lines, cells.shape[1]), lines_after_gaps, tuple(assumptions))


def _split_text(text: str, path: Path, separator: str) -> Grid:
    """Make a grid of delimited text."""
    if separator == _NO_SEPARATOR:
        # A CSV writer closes every quote. In a list that was typed, a quote mark is part of the text.
        quoted = all(row.has_valid_quotes for row in _locate_rows(text, separator, quoted=True))
    else:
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
    widths = {row.first_line: min(row.width, width) for row in extents}
    lines = set(cells.index)
    rows = (row for row in extents if row.first_line in lines)
    after_gaps = (row.first_line for previous, row in pairwise(rows) if row.first_line > previous.last_line + 1)
    return Grid(cells, separator, widths, frozenset(after_gaps))


def read_lookup_rows(path: Path, options: TableOptions) -> dict[int, list[str]]:
    """Return the rows of a label file or a class file by line number, without comments and empty columns."""
    # The user's separator is that of the data, which a file of labels need not share.
    cells = read_grid(path, replace(options, separator=None)).cells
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


def list_lookup_assumptions(path: Any, options: TableOptions) -> list[Assumption]:
    """Return what is assumed about the encoding of labels or classes, if they are given as a text file."""
    if not isinstance(path, str | Path) or Path(path).suffix.lower() not in (*_SEPARATOR_BY_SUFFIX, ".json"):
        return []
    return read_text_with_assumptions(Path(path), options.encoding)[1]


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


def _guess_separator(text: str, known_names: Collection[str]) -> str:
    """Return the separator that gives most rows one width, or `_NO_SEPARATOR` if the text is one column."""
    sample = text[:_SAMPLE_CHARACTERS]
    if len(sample) < len(text) and sample.count('"') % 2:
        sample = sample[: sample.rindex('"')]  # The last quoted cell was cut off.
    first_line = sample.lstrip().partition("\n")[0]
    is_lone_title = normalise_column_name(first_line) in known_names
    equal_rows = {}
    for separator in SEPARATORS:
        quoted = separator != "\t" or _is_quoted_tsv(sample)
        rows = [row for row in _locate_rows(sample, separator, quoted) if row.filled_width]
        count = max(Counter(row.width for row in rows if row.width > 1).values(), default=0)
        # Where the first row is whole, the separator has to split most others, or it is just punctuation.
        if count and (rows[0].width > 1 or (2 * count >= len(rows) and not is_lone_title)):
            equal_rows[separator] = count
    return max(equal_rows, key=equal_rows.__getitem__, default=_NO_SEPARATOR)


def _is_quoted_tsv(text: str) -> bool:
    """Tell whether a TSV file quotes its cells as spreadsheets do. In most, a quote mark is part of the text."""
    if '"' not in text:
        return False
    if all(re.fullmatch(_QUOTED_CELL, cell.strip()) for cell in re.split(r"[\t\n]", text) if '"' in cell):
        return True
    # Lines of unequal width may be cells with line breaks or tabs, if reading them so makes the rows equal.
    line_widths = {line.count("\t") for line in text.split("\n") if line.strip()}
    rows = [row for row in _locate_rows(text, "\t", quoted=True) if row.filled_width]
    # A cell with both a tab and a line break is more likely several rows between two stray quote marks.
    quoted_cells = re.findall(rf"(?<![^\t\n]) *{_QUOTED_CELL}", text)
    quotes_hide_rows = any("\t" in cell and "\n" in cell for cell in quoted_cells)
    return (
        len(line_widths) > 1
        and len({row.width for row in rows}) == 1
        and all(row.has_valid_quotes for row in rows)
        and not quotes_hide_rows
    )
