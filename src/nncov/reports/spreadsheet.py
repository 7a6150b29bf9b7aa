"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nncov.reports.wording import printable

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    file = io.StringIO()
    # Quoting all text also stops a spreadsheet that splits at semicolons from finding a formula after one.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    file.write(",".join(rows[0]) + "\n")
    writer.writerows([_inert(key, value) for key, value in row.items()] for row in rows)
    return file.getvalue()


def _inert(column: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    # With "./" in front, a file's name still finds the file.
    return ("./" if column == "file" else "'") + text if _FORMULA.match(text) else text
