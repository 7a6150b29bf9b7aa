"""Turn the cells of a column into numbers, where that is what they hold.

pandas is not asked to do this. It needs to be told the decimal mark, and reads a whole column as text because of
one typing error. Here the mark is worked out for each column, and a doubtful cell is an error that names its line.
"""

import re
import unicodedata
from typing import Any

from nncov.data.table import DataTable
from nncov.errors import NncovError, ResultWarning

MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "?", "-")

_POINT_NUMBER = re.compile(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_COMMA_NUMBER = re.compile(r"[-+]?\d{0,18},\d+([eE][-+]?\d{1,2})?")
# The numbers that can be written with each decimal mark. The other mark may then separate the thousands.
_NUMBER_BY_DECIMAL_MARK = {
    ".": re.compile(rf"{_POINT_NUMBER.pattern}|[-+]?[1-9]\d{{0,2}}(,\d{{3}})+(\.\d+)?"),
    ",": re.compile(rf"(?!.*\.){_POINT_NUMBER.pattern}|{_COMMA_NUMBER.pattern}|[-+]?[1-9]\d{{0,2}}(\.\d{{3}})+(,\d+)?"),
}
_THOUSANDS_SPACE = r"[ \u00a0\u202f'\u2019]"
_SPACED_NUMBER = re.compile(rf"[-+]?\d{{1,3}}({_THOUSANDS_SPACE}\d{{3}})+([.,]\d+)?")
_ACCOUNTING_NEGATIVE = re.compile(r"^\(([\d.,]+)\)$|^([\d.,]+)-$")
# A column is text if it has more than one word for this many numbers.
_NUMBERS_PER_WORD = 3


def typed_column(table: DataTable, name: str, may_mix: bool = False) -> list[Any]:
    """Return a column's cells as integers, as floats, or unchanged if the column holds text.

    A few words among numbers are an error. With `may_mix` they give a warning instead, and the column stays text.
    """
    cells = table.columns[name]
    if table.separator is None:
        return _parse_quoted_numbers(cells)
    spellings = {cell: _simplify(cell) for cell in set(cells) if cell is not None and cell.lower() not in MISSING}
    words = {cell for cell, spelling in spellings.items() if not _is_number(spelling)}
    word_rows = [row for row, cell in enumerate(cells) if cell in words]
    number_count = sum(cell in spellings for cell in cells) - len(word_rows)
    if not spellings or _NUMBERS_PER_WORD * len(word_rows) > number_count:
        return cells
    if word_rows:
        problem = f"{table.where(word_rows[0])}: '{cells[word_rows[0]]}' is not a number like the rest of {name}"
        if not may_mix:
            raise NncovError(f"{problem}. Correct it.")
        table.warn(ResultWarning("column-read-as-text", f"{problem}, so the column is read as text."))
        return cells

    thousands_mark = "," if _find_decimal_mark(table, name, spellings) == "." else "."
    numbers = {
        cell: _parse_number(spelling.replace(thousands_mark, "").replace(",", "."))
        for cell, spelling in spellings.items()
    }
    number_type = int if all(number == int(number) for number in numbers.values()) else float
    numbers = {cell: number_type(number) for cell, number in numbers.items()}
    return [numbers.get(cell) for cell in cells]


def parse_integer(cell: str) -> int | None:
    """Return the integer in a cell, or None. Spreadsheets and pandas write 3 also as 3.0, 3,00 or '3."""
    match = re.fullmatch(r"'?([-+]?\d{1,15})(?:[.,]0{1,2})?", cell)
    return int(match[1]) if match else None


def _parse_quoted_numbers(cells: list[Any]) -> list[Any]:
    """In a format with types, read "2" among numbers as a number and "n/a" as a gap. A column of text stays text."""
    texts = {cell: cell.strip().lower() for cell in cells if isinstance(cell, str)}
    has_words = any(not _POINT_NUMBER.fullmatch(text) and text not in ("", *MISSING) for text in texts.values())
    if not texts or has_words or not any(type(cell) in (int, float) for cell in cells):
        return cells
    numbers = {cell: _parse_number(text) for cell, text in texts.items() if _POINT_NUMBER.fullmatch(text)}
    return [numbers.get(cell) if isinstance(cell, str) else cell for cell in cells]


def _parse_number(text: str) -> int | float:
    """Parse an integer as an integer, because a float would round a long one."""
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _is_number(spelling: str) -> bool:
    return any(pattern.fullmatch(spelling) for pattern in _NUMBER_BY_DECIMAL_MARK.values())


def _simplify(cell: str) -> str:
    """Spell a number with plain digits, its minus sign in front, and no spaces between the thousands."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").removeprefix("'")
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text)
    return re.sub(_THOUSANDS_SPACE, "", text) if _SPACED_NUMBER.fullmatch(text) else text


def _find_decimal_mark(table: DataTable, name: str, spellings: dict[str, str]) -> str:
    """Return the one decimal mark that explains all numbers of a column, or raise an error at a doubtful cell."""
    marks = [mark for mark, number in _NUMBER_BY_DECIMAL_MARK.items() if all(map(number.fullmatch, spellings.values()))]
    with_comma = {cell for cell, spelling in spellings.items() if "," in spelling}
    with_point = {cell for cell, spelling in spellings.items() if "." in spelling}
    if len(marks) == 1:
        return marks[0]
    # 1.234 is a fraction, except among semicolons or decimal commas, where it may be a thousand.
    point_is_doubtful = bool(with_point) and (table.separator == ";" or table.has_decimal_commas)
    if marks and not with_comma and not point_is_doubtful:
        return marks[0]
    doubtful_cells = with_comma or with_point
    row = next(row for row, cell in enumerate(table.columns[name]) if cell in doubtful_cells)
    raise NncovError(
        f"{table.where(row)}: cannot tell whether '{table.columns[name][row]}' in {name} has a decimal mark or a "
        "thousands separator. Save the numbers without separators, and with one kind of decimal mark."
    )
