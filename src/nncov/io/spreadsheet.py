"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nncov.errors import escape_control_characters

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def as_csv(rows: Sequence[Mapping[str, Any]], separator: str = ",", exact: bool = False) -> str:
    """With `exact`, line breaks and other control characters stay as they are, so that it reads back the same."""
    file = io.StringIO()
    # Quoting all text also stops a spreadsheet that splits at semicolons from finding a formula after one.
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    if all(title.isidentifier() for title in rows[0]):
        file.write(separator.join(rows[0]) + "\n")
    else:
        writer.writerow([_inert("", title, exact) for title in rows[0]])
    writer.writerows([_inert(key, value, exact) for key, value in row.items()] for row in rows)
    return file.getvalue()


def _inert(column: str, value: Any, exact: bool) -> Any:
    if not isinstance(value, str):
        return value
    text = value if exact else escape_control_characters(value)
    # With "./" in front, a file's name still finds the file.
    return ("./" if column == "file" and not exact else "'") + text if _FORMULA.match(text) else text
