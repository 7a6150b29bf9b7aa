"""Writes CSV that is safe to open in a spreadsheet, because no cell of it can run as a formula."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nncov.errors import escape_control_characters

# A formula starts with one of = + - @, or with its full-width form.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def format_csv(rows: Sequence[Mapping[str, Any]], separator: str = ",", exact: bool = False) -> str:
    """Return rows that have the same keys as CSV text with a header.

    With `exact`, line breaks and other control characters stay as they are, so that the text reads back the same.
    """
    file = io.StringIO()
    # Quoting all text also stops a spreadsheet that splits at semicolons from finding a formula after one.
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    titles = list(rows[0])
    if all(title.isidentifier() for title in titles):
        file.write(separator.join(titles) + "\n")
    else:
        writer.writerow([_escape_cell(title, exact) for title in titles])
    for row in rows:
        writer.writerow([_escape_cell(value, exact, is_path=column == "file") for column, value in row.items()])
    return file.getvalue()


def _escape_cell(value: Any, exact: bool, is_path: bool = False) -> Any:
    if not isinstance(value, str):
        return value
    text = value if exact else escape_control_characters(value)
    if not _FORMULA.match(text):
        return text
    if is_path and not exact:
        return f"./{text}"  # With this prefix, the name still finds the file.
    return f"'{text}"
