"""Read JSON Lines, and JSON files that hold a list of objects or texts."""

import json
import re
from pathlib import Path
from typing import Any

from nncov.data.table import MAX_CELLS, DataTable, table_from_frame
from nncov.errors import NncovError, describe_error
from nncov.io.files import read_text

_VALUE_START = re.compile(r"[^\s\ufeff]")


def read_json_lines(path: Path, wanted: list[str]) -> DataTable:
    """Read each object as a row, and each string as a row with the one column "text"."""
    rows = []
    for number, value in enumerate(_decode_values(path), 1):
        if not isinstance(value, dict | str):
            raise NncovError(f"{path}, row {number} is neither an object nor a text. Fix or remove it.")
        rows.append({"text": value} if isinstance(value, str) else value)
    names = {key for row in rows for key in row}
    if len(names) * len(rows) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_CELLS:,} cells. Split it, or give its rows the same keys.")

    import pandas

    # As objects, integers stay integers in a column with gaps.
    return table_from_frame(pandas.DataFrame(rows, dtype=object), str(path))


def _decode_values(path: Path) -> list[Any]:
    """Decode all JSON values in a file, however they are spread over lines. A list counts as its items.

    `pandas.read_json` is not used, because it rounds floats and needs each value on one line.
    """
    text = read_text(path)
    decoder = json.JSONDecoder()
    values: list[Any] = []
    position = 0
    while start := _VALUE_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise NncovError(f"{path} is not valid JSON Lines: {describe_error(error)}. Fix it.") from error
        values += value if isinstance(value, list) else [value]
    return values
