"""Read one sheet of an Excel workbook as a grid of cells, with pandas and calamine."""

import re
import zipfile
from pathlib import Path
from typing import Any

from nncov.data.archives import report_damage, zip_sizes
from nncov.data.table import MAX_CELLS, TableOptions, normalise_column_name
from nncov.errors import NncovError, describe_error, format_list, option
from nncov.io.files import MAX_TEXT_BYTES, first_bytes
from nncov.results import Assumption

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_NOTE_SHEET_NAMES = ("notes", "note", "readme", "info", "about", "legend", "instructions", "metadata")
_CELL_REFERENCE = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]*)(\d+)""")
_SHARED_STRING_START = re.compile(rb"<(?:\w+:)?si[\s/>]")
_SHARED_STRING_USE = re.compile(rb"""\st\s*=\s*["']s["'][^<]*<(?:\w+:)?v[^<>]*>\s*(\d{1,10})""")


def is_workbook(path: Path) -> bool:
    """Tell whether a file has the suffix of an Excel workbook."""
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def read_sheet(path: Path, options: TableOptions) -> tuple[Any, list[Assumption]]:
    """Return a sheet as a DataFrame of strings, indexed by row number, and what was assumed in choosing it.

    Numbers become text without loss, so that a sheet goes the same way as its CSV export.
    """
    import pandas
    from python_calamine import CalamineError, SheetVisibleEnum

    if not first_bytes(path).startswith(b"PK"):
        raise NncovError(f"{path} is protected by a password, or is not an .xlsx workbook. Save it again as one.")
    _check_size(path)
    try:
        with pandas.ExcelFile(path, engine="calamine") as workbook:
            names = [
                sheet.name
                for sheet in workbook.book.sheets_metadata
                if sheet.name in workbook.sheet_names
                and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == options.sheet)
                and workbook.book.get_sheet_by_name(sheet.name).height
            ]
            name = _choose_sheet(names, path, options)
            frame = pandas.read_excel(workbook, name, header=None, dtype=object, na_filter=False)
    except (CalamineError, ValueError, OverflowError) as error:
        raise NncovError(
            f"{path} is truncated or damaged ({describe_error(error)}). Save or download it again."
        ) from error
    frame.index += 1
    assumptions = []
    if len(names) > 1 and options.sheet is None:
        assumptions.append(Assumption("sheet", f"The sheet '{name}' of {path} is read.", "sheet"))
    return frame.map(str), assumptions


def _choose_sheet(names: list[str], path: Path, options: TableOptions) -> str:
    """Return the sheet that the user named, or the one named for its use, or the only one beside any notes."""
    if not names:
        raise NncovError(f"{path} has no rows. Check the path.")
    # The option serves all the workbooks of a call, so it cannot bind one that offers no choice.
    if len(names) == 1:
        return names[0]
    if options.sheet in names:
        return options.sheet
    wanted = normalise_column_name(options.sheet or options.default_sheet)
    matches = [name for name in names if normalise_column_name(name) == wanted]
    if not matches and options.sheet is None:
        matches = [name for name in names if normalise_column_name(name) not in _NOTE_SHEET_NAMES]
    if len(matches) != 1:
        raise NncovError(f"{path} has several sheets. Give {option('sheet')} one of: {format_list(names, 30)}.")
    return matches[0]


def _check_size(path: Path) -> None:
    """Raise an error if the workbook would take too much memory, before calamine sees it.

    calamine fills the whole rectangle between a sheet's outermost cells, and copies a shared text into every cell
    that uses it. So a file of a few kilobytes can ask for gigabytes.
    """
    too_large = NncovError(
        f"{path} is over the limit of {MAX_CELLS:,} cells or {MAX_TEXT_BYTES // 2**20} MiB of unpacked text. "
        "Delete the cells far outside the table, or split it."
    )
    sizes = zip_sizes(path)
    if sum(sizes.values()) > MAX_TEXT_BYTES:
        raise too_large
    with report_damage(path), zipfile.ZipFile(path) as archive:
        string_lengths = [
            len(string)
            for name in sizes
            if name.lower().endswith("sharedstrings.xml")
            for string in _SHARED_STRING_START.split(archive.read(name))[1:]
        ]
        for name in sizes:
            xml = archive.read(name)
            if b"sheetData" not in xml:
                continue
            uses = (int(match[1]) for match in _SHARED_STRING_USE.finditer(xml))
            text_bytes = sum(string_lengths[index] for index in uses if index < len(string_lengths))
            if text_bytes > MAX_TEXT_BYTES or _count_spanned_cells(xml) > MAX_CELLS:
                raise too_large


def _count_spanned_cells(xml: bytes) -> int:
    """Return the number of cells from A1 to the last row and the last column of a sheet."""
    last_row = 0
    columns = {b"A"}
    for match in _CELL_REFERENCE.finditer(xml):
        columns.add(match[1])
        last_row = max(last_row, int(match[2]))
    return last_row * max(map(_column_number, columns))


def _column_number(letters: bytes) -> int:
    """Return 1 for the column A, and 27 for AA."""
    number = 0
    for letter in letters.upper()[:10]:
        number = 26 * number + letter - ord("A") + 1
    return number
