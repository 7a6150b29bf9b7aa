"""Read the columns of numbers in a table of results, for `correlate`.

Results are read more leniently than a model's inputs: a word such as "failed" is a gap, and numbers may be
percentages or infinite.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from nncov.data.cells import MISSING, typed_column
from nncov.data.table import DataTable
from nncov.errors import NncovError, ResultWarning, UsageError, format_count, format_list, suggest_choice

_GAPS = (*MISSING, "", "undefined")
_NUMERAL = re.compile(r"'?[-+\u2212(]?([\d.,\s'\u2019]*\d[.,]?([eE][-+]?\d+)?|inf(inity)?)[-)]?\s?%?", re.IGNORECASE)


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
