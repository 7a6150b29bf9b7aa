"""Read JSON Lines, and JSON files that hold a list of objects or texts."""

import json
import re
from pathlib import Path
from typing import Any

from nncov.data.grid import read_text_with_assumptions
from nncov.data.table import MAX_CELLS, DataTable, TableOptions, table_from_frame
from nncov.errors import NncovError, describe_error

_VALUE_START = re.compile(r"[^\s\ufeff]")


def read_json_lines(path: Path, wanted: list[str], options: TableOptions) -> DataTable:
    """Read each object as a row, and each string as a row with the one column "text"."""
    text, assumptions = read_text_with_assumptions(path, options.encoding)
    rows = []
    for number, value in enumerate(_decode_values(text, path), 1):
        if not isinstance(value, dict | str):
            raise NncovError(f"{path}, row {number} is neither an object nor a text. Fix or remove it.")
        rows.append({"text": value} if isinstance(value, str) else value)
    # The fullest row gives the columns' order, which a key that the first row lacks would otherwise change.
    fullest_row = max(rows, key=len, default={})
    names = list(dict.fromkeys(key for row in (fullest_row, *rows) for key in row))
    if len(names) * len(rows) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_CELLS:,} cells. Split it, or give its rows the same keys.")

    import pandas

    # As objects, integers stay integers in a column with gaps.
    table = table_from_frame(pandas.DataFrame(rows, columns=names, dtype=object), str(path))
    table.assumptions += assumptions
    return table


def _decode_values(text: str, path: Path) -> list[Any]:
    """Decode all JSON values in a file, however they are spread over lines. A list counts as its items.

    `pandas.read_json` is not used, because it rounds floats and needs each value on one line.
    """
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
