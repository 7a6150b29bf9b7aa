"""Small tables of text, as spreadsheets and editors save them."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, describe_error
from nncov.io.files import read_text

MAX_CELLS = 2**26
_SEPARATORS = "\t;,|"


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path, text: str | None = None) -> list[Row]:
    """The rows that hold something, without surrounding spaces or columns that are wholly empty."""
    text = read_text(path) if text is None else text
    separator, text = stated_separator(text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cell.count("\n") > 1 for cell in cells):
                raise csv.Error("a quoted cell runs over several lines")
            if any(map(str.strip, cells)) and not cells[0].startswith("# "):
                rows.append(Row(line, [" ".join(cell.split("\n")).strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise NncovError(f"{path}, line {line}: {describe_error(error)}. Check its quote marks.") from error
    if not rows:
        raise NncovError(f"{path} has no rows. Check the path.")
    used = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
    if len(used) * len(rows) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_CELLS:,} cells. Remove the columns that are not needed.")
    return [Row(row.line, [row[column] for column in used]) for row in rows]


def stated_separator(text: str) -> tuple[str, str]:
    """The separator that Excel's first line names, or else the likeliest; and the text without that line."""
    if stated := re.match(r'"?sep=(.)"?\n', text):
        return stated[1], text[stated.end() - 1 :]
    return max(_SEPARATORS, key=lambda option: _regularity(text[:100_000], option)), text


def normalise_column_name(cell: str) -> str:
    """A column's title in one spelling."""
    return re.sub(r"[\W_]", "", cell.lower())


def whole_number(cell: str) -> int | None:
    """Spreadsheets and pandas write 3 as 3.0, 3,00 or '3."""
    found = re.fullmatch(r"'?([-+]?\d{1,15})(?:[.,]0{1,2})?", cell)
    return int(found[1]) if found else None


def _regularity(text: str, separator: str) -> int:
    """How many rows share the commonest number of cells, when that is more than one."""
    try:
        quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, quoting=quoting)
        widths = Counter(len(row) for row in rows if len(row) > 1)
    except csv.Error:
        return 0
    return max(widths.values(), default=0)
