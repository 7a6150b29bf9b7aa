"""Read .txt files, which hold one text on each line."""

from pathlib import Path

from nncov.data.formats.delimited import parse_delimited
from nncov.data.table import TEXT_COLUMN_NAMES, DataTable, normalise_column_name, table_from_texts
from nncov.io.files import read_text


def read_plain_text(path: Path, wanted: list[str]) -> DataTable:
    """Read each line that is not empty as one text, unless the first line is a header with tabs."""
    text = read_text(path)
    first_line = text.lstrip().partition("\n")[0]
    names = {normalise_column_name(cell) for cell in first_line.split("\t")}
    known_names = {*TEXT_COLUMN_NAMES, "label", *map(normalise_column_name, wanted)}
    # Excel calls its tab-separated files .txt.
    if len(names) > 1 and names & known_names:
        return parse_delimited(text, path, wanted)
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return table_from_texts(lines.values(), str(path), lines.keys())
