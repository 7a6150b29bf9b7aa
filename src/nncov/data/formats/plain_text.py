"""Read .txt files, which hold one text on each line."""

from pathlib import Path

from nncov.data.formats.delimited import read_delimited
from nncov.data.grid import read_text_with_assumptions
from nncov.data.table import TEXT_COLUMN_NAMES, DataTable, TableOptions, normalise_column_name, table_from_texts


def read_plain_text(path: Path, wanted: list[str], options: TableOptions) -> DataTable:
    """Read each line that is not empty as one text, unless the first line or the user says that it is a table."""
    text, assumptions = read_text_with_assumptions(path, options.encoding)
    first_line = text.lstrip().partition("\n")[0]
    names = {normalise_column_name(cell) for cell in first_line.split("\t")}
    known_names = {*TEXT_COLUMN_NAMES, "label", *map(normalise_column_name, wanted)}
    # Excel calls its tab-separated files .txt.
    has_header_with_tabs = len(names) > 1 and not names.isdisjoint(known_names) and options.header is None
    if has_header_with_tabs or options.separator or options.header:
        return read_delimited(path, wanted, options)
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    table = table_from_texts(lines.values(), str(path), lines.keys())
    table.assumptions += assumptions
    return table
