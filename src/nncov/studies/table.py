"""results.csv. Each row names its task, so that the table alone says what is done."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nncov.data.cells import typed_column
from nncov.data.formats.registry import read_table_file
from nncov.errors import NncovError
from nncov.io.files import write_text
from nncov.io.formats import FORMATS, check_format
from nncov.io.spreadsheet import format_csv

Row = Mapping[str, Any]
KEY_LENGTH = 12
# The format, the start of the task's key, and how many rows the task has.
_STAMP = re.compile(rf"v(\d{{1,4}})-([0-9a-f]{{{KEY_LENGTH}}})-(\d{{1,9}})")
_NAMES = ("task", "model", "family", "data", "layer", "criterion", "metric", "guide", "suite")


def squared(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """The same columns in every row, with `value` last."""
    given = list(rows)
    columns = [*dict.fromkeys(key for row in given for key in row if key != "value"), "value"]
    return [{key: row.get(key) for key in columns} for row in given]


def write_table(path: Path, by_task: Sequence[tuple[str, Sequence[Row]]]) -> None:
    stamps = [f"v{FORMATS['study']}-{key[:KEY_LENGTH]}-{len(rows)}" for key, rows in by_task for _ in rows]
    rows = squared(row for _, own in by_task for row in own)
    stamped = [{**row, "task": stamp} for row, stamp in zip(rows, stamps, strict=True)]
    write_text(path, format_csv(stamped) if stamped else "")


def read_table(path: Path) -> dict[str, list[Row]]:
    """The rows of each task that has all of them, by the start of its key. Empty for a table without stamps."""
    if not path.is_file() or not path.stat().st_size:
        return {}
    sheet = read_table_file(path, ["task"])
    sheet = replace(sheet, columns={title.lower(): cells for title, cells in sheet.columns.items()})
    if "task" not in sheet.columns:
        return {}
    if missing := [title for title in ("model", "value") if title not in sheet.columns]:
        raise NncovError(f"{path} has no column '{missing[0]}', and is kept. Restore it, or use another --out.")
    columns = {
        title: cells if title in _NAMES else typed_column(sheet, title) for title, cells in sheet.columns.items()
    }
    found: dict[tuple[str, int], list[Row]] = {}
    for at, text in enumerate(columns.pop("task")):
        if not (stamp := _STAMP.fullmatch((text or "").lower())):
            raise NncovError(f"{sheet.where(at)}: its task is not one that nncov wrote. Remove the row.")
        check_format({"format": stamp[1], "version": "unknown version"}, path, "study")
        found.setdefault((stamp[2], int(stamp[3])), []).append({title: own[at] for title, own in columns.items()})
    # Tables from several machines may be joined, and then hold a task more than once.
    distinct = {key: list({tuple(row.items()): row for row in rows}.values()) for key, rows in found.items()}
    return {
        key: rows if len(rows) == count else distinct[key, count][:count]
        for (key, count), rows in found.items()
        if len(rows) == count or (len(rows) % count == 0 and len(distinct[key, count]) >= count)
    }
