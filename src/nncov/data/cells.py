"""From a column of text to numbers, where that is what it holds."""

import re
import unicodedata
from typing import Any

from nncov.data.sheets import Sheet
from nncov.errors import NncovError

MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
_PLAIN = re.compile(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_COMMA = re.compile(r"[-+]?\d{0,18},\d+([eE][-+]?\d{1,2})?")
# Groups of thousands: with a comma or a point only where the other, or a second group, shows what they are.
_SPACED = re.compile(r"[-+]?\d{1,3}([ \u00a0\u202f'\u2019]\d{3})+([.,]\d+)?")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d+)?") for mark, other in (",.", ".,")}


def typed_column(sheet: Sheet, title: str, may_mix: bool = False) -> list[Any]:
    """Whole numbers stay whole. A few words among numbers are an error, or with `may_mix` make all of it text."""
    cells = sheet.columns[title]
    if sheet.separator is None:
        return _among_numbers(cells)
    distinct = {cell: _bare(cell) for cell in set(cells) if cell is not None and cell.lower() not in MISSING}
    odd = {
        cell
        for cell, text in distinct.items()
        if not any(p.fullmatch(text) for p in (_PLAIN, _COMMA, *_GROUPED.values()))
    }
    strays = [row for row, cell in enumerate(cells) if cell in odd]
    if not distinct or len(strays) > sum(cell in distinct for cell in cells) // 4:
        return cells
    if strays and may_mix:
        sheet.warnings.append(
            f"{sheet.where(strays[0])}: '{cells[strays[0]]}' is no number, so {title} is read as text."
        )
        return cells
    if strays:
        raise NncovError(
            f"{sheet.where(strays[0])}: '{cells[strays[0]]}' is not a number like the rest of {title}. Correct it."
        )
    point = _decimal_mark(sheet, title, distinct)
    values = {cell: text.replace("." if point == "," else ",", "").replace(",", ".") for cell, text in distinct.items()}
    numbers = {cell: int(text) if text.lstrip("+-").isdecimal() else float(text) for cell, text in values.items()}
    kind = int if all(number == int(number) for number in numbers.values()) else float
    numbers = {cell: kind(number) for cell, number in numbers.items()}
    return [numbers.get(cell) for cell in cells]


def _among_numbers(cells: list[Any]) -> list[Any]:
    """JSON has types, so a column of text stays text. Among numbers, though, "2" is one and "n/a" is a gap."""
    texts = {cell: cell.strip().lower() for cell in cells if isinstance(cell, str)}
    plain = all(_PLAIN.fullmatch(text) or text in ("", *MISSING) for text in texts.values())
    if not (texts and plain and {int, float} & set(map(type, cells))):
        return cells
    numbers = {
        cell: int(text) if text.lstrip("+-").isdecimal() else float(text)
        for cell, text in texts.items()
        if _PLAIN.fullmatch(text)
    }
    return [numbers.get(cell) if isinstance(cell, str) else cell for cell in cells]


def _bare(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").removeprefix("'")
    text = re.sub(r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2", text)  # As accountants write negatives.
    return re.sub(r"[ \u00a0\u202f'\u2019]", "", text) if _SPACED.fullmatch(text) else text


def _decimal_mark(sheet: Sheet, title: str, distinct: dict[str, str]) -> str:
    def fits(point: str, text: str) -> bool:
        simple = _PLAIN.fullmatch(text) and (point == "." or "." not in text)
        return bool(
            simple
            or _GROUPED["," if point == "." else "."].fullmatch(text)
            or (point == "," and _COMMA.fullmatch(text))
        )

    marks = [point for point in ".," if all(fits(point, text) for text in distinct.values())]
    with_comma = [cell for cell, text in distinct.items() if "," in text]
    with_point = [cell for cell, text in distinct.items() if "." in text]
    # 1.234 is a fraction, except among semicolons, where it may be a thousand.
    doubtful = with_comma or (with_point if sheet.separator == ";" else [])
    if len(marks) == 1 or (marks and not doubtful):
        return marks[0]
    row = next(row for row, cell in enumerate(sheet.columns[title]) if cell in set(doubtful or with_point))
    raise NncovError(
        f"{sheet.where(row)}: cannot tell whether '{sheet.columns[title][row]}' in {title} has a decimal mark or a "
        "thousands separator. Save the numbers without separators, and with one kind of decimal mark."
    )
