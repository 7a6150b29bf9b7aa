"""The columns of numbers in a table that a person or a script saved."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from nncov.data.cells import MISSING, typed_column
from nncov.data.sheets import Sheet
from nncov.data.table import normalise_column_name
from nncov.errors import NncovError, UsageError, format_count, format_list, suggest_choice

_GAPS = (*MISSING, "", "undefined")
_NUMERAL = re.compile(r"'?[-+\u2212(]?([\d.,\s'\u2019]*\d[.,]?([eE][-+]?\d+)?|inf(inity)?)[-)]?\s?%?", re.IGNORECASE)


def titled(sheet: Sheet, wanted: Iterable[str]) -> list[str]:
    """The sheet's own spelling of each title."""
    found = []
    for name in wanted:
        matches = (
            [name]
            if name in sheet.columns
            else [t for t in sheet.columns if normalise_column_name(t) == normalise_column_name(name)]
        )
        if len(matches) != 1:
            raise UsageError(f"{sheet.name} has no one column '{name}'. {suggest_choice(name, sheet.columns)}")
        found.append(matches[0])
    return list(dict.fromkeys(found))


def numbers_in(sheet: Sheet, title: str) -> np.ndarray | None:
    """NaN for gaps, and for the odd word among numbers, with a warning. None for a column of text."""
    cells = [unicodedata.normalize("NFKC", c) if isinstance(c, str) else c for c in sheet.columns[title]]
    cells = [None if str(cell).strip().lower() in _GAPS else cell for cell in cells]
    words = [row for row, cell in enumerate(cells) if cell is not None and not _is_number(cell)]
    if 2 * len(words) > sum(cell is not None for cell in cells):
        return None
    if words:
        shown = format_list((f"'{str(cells[row])[:40]}' (line {sheet.lines[row]})" for row in words), 3)
        sheet.warnings.append(f"{title}: {format_count(len(words), 'cell')} of text taken for gaps: {shown}.")
    for row in words:
        cells[row] = None
    if len({str(cell).endswith("%") for cell in cells if cell is not None}) > 1:
        raise NncovError(f"{sheet.name}: only some numbers of {title} are percentages. Write them all alike.")
    return _parsed(sheet, title, [cell.removesuffix("%").strip() if isinstance(cell, str) else cell for cell in cells])


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float) or (isinstance(cell, str) and bool(_NUMERAL.fullmatch(cell.strip())))


def _parsed(sheet: Sheet, title: str, cells: list[Any]) -> np.ndarray:
    texts = [cell for cell in cells if isinstance(cell, str)]
    # 1,234 may be a thousand, and so may 1.234 among semicolons. Whatever could be is left to the careful reader.
    grouping = re.compile(rf"[-+]?[1-9]\d{{0,2}}({'[.,]' if sheet.separator == ';' else ','}\d{{3}})+")
    if not any(map(grouping.fullmatch, texts)) and len({mark for text in texts for mark in ".," if mark in text}) < 2:
        try:
            return np.array([float(c.replace(",", ".")) if isinstance(c, str) else c for c in cells], float)
        except (ValueError, OverflowError):
            pass
    written = [None if cell is None else str(cell) for cell in cells]
    values = typed_column(Sheet(sheet.name, {title: written}, sheet.lines, sheet.separator or ","), title)
    if odd := [row for row, value in enumerate(values) if isinstance(value, str)]:
        raise NncovError(f"{sheet.where(odd[0])}: cannot read '{values[odd[0]]}' in {title} as a number. Correct it.")
    return np.array(values, float)
