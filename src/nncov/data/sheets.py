"""CSV, TSV, JSON Lines, Parquet and plain text, each as titled columns."""

import csv
import io
import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nncov.data.table import MAX_CELLS, Row, normalise_column_name, stated_separator
from nncov.errors import NncovError, describe_error
from nncov.io.files import MAX_TEXT_BYTES, read_text
from nncov.io.user_code import import_extra

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", ".txt")
TEXT_TITLES = ("text", "sentence", "prompt", "review", "comment", "content", "input", "question", "message")
MAX_COLUMNS, MAX_PARQUET_BYTES = 100_000, 2**30
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?")
_TOTALS = ("total", "totals", "sum", "grandtotal", "subtotal")


@dataclass
class Sheet:
    name: str
    columns: dict[str, list[Any]]
    lines: list[int]
    """Where each row is in the file."""
    separator: str | None = None
    """Set if all cells are still text, because the format has no types."""
    is_plain: bool = False
    warnings: list[str] = field(default_factory=list)

    def where(self, row: int) -> str:
        return f"{self.name}, {'line' if self.separator or self.is_plain else 'row'} {self.lines[row]}"


def read_sheet(path: Path, wanted: list[str]) -> Sheet:
    """`wanted` are titles that the user named, which help to find the header."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path)
    text = read_text(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json(path, text)
    # Excel calls its tab-separated files .txt.
    titles = {normalise_column_name(cell) for cell in text.lstrip().partition("\n")[0].split("\t")}
    if suffix == ".txt" and not (
        len(titles) > 1 and titles & {*TEXT_TITLES, "label", *map(normalise_column_name, wanted)}
    ):
        lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        return Sheet(str(path), {"text": list(lines.values())}, list(lines), is_plain=True)
    return _delimited(path, text, wanted)


def frame_sheet(frame: Any, name: str) -> Sheet:
    cleared = frame.astype(object).where(frame.notna(), None)
    titles = _titles([str(title) for title in frame.columns], name)
    return _typed(name, {title: cleared.iloc[:, at].tolist() for at, title in enumerate(titles)}, len(frame))


def _typed(name: str, columns: dict[str, list[Any]], count: int) -> Sheet:
    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, float) and math.isnan(value):
            return None
        return value if value is None or isinstance(value, str | int | float | list | dict) else str(value)

    return Sheet(
        name, {title: list(map(plain, values)) for title, values in columns.items()}, list(range(1, count + 1))
    )


def _parquet(path: Path) -> Sheet:
    parquet, arrow = import_extra("pyarrow.parquet", "parquet"), import_extra("pyarrow", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
            _check_parquet(path, about.num_rows * about.num_columns, size)
            # A value that repeats is stored once, so the true size shows only as the rows are unpacked.
            parts, size = [], 0
            for part in file.iter_batches(batch_size=256):
                _check_parquet(path, 0, size := size + part.nbytes)
                parts.append(part)
            columns = arrow.Table.from_batches(parts, file.schema_arrow).to_pydict()
    except (arrow.ArrowException, OSError) as error:
        raise NncovError(
            f"{path} is truncated or damaged ({describe_error(error)}). Save or download it again."
        ) from error
    return _typed(str(path), {k: v for k, v in columns.items() if not k.startswith("__index_level_")}, about.num_rows)


def _check_parquet(path: Path, cells: int, size: int) -> None:
    if cells > MAX_CELLS or size > MAX_PARQUET_BYTES:
        raise NncovError(
            f"{path} is over the limit of {MAX_CELLS:,} cells or {MAX_PARQUET_BYTES // 2**30} GiB. Split it."
        )


def _json(path: Path, text: str) -> Sheet:
    """Values one after another, on one line each or not; or one list of them."""
    decoder, space, items, at = json.JSONDecoder(), re.compile(r"[\s\ufeff]*"), [], 0
    try:
        while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            item, at = decoder.raw_decode(text, at)
            items += item if isinstance(item, list) else [item]
    except (ValueError, RecursionError) as error:
        raise NncovError(f"{path} is not valid JSON Lines: {describe_error(error)}. Fix it.") from error
    rows = [{"text": item} if isinstance(item, str) else item for item in items]
    if odd := [number for number, row in enumerate(rows, 1) if not isinstance(row, dict)]:
        raise NncovError(f"{path}, row {odd[0]} is neither an object nor a text. Fix or remove it.")
    titles = dict.fromkeys(key for row in rows for key in row)
    if len(titles) * len(rows) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_CELLS:,} cells. Split it, or give its rows the same keys.")
    return _typed(str(path), {title: [row.get(title) for row in rows] for title in titles}, len(rows))


def _delimited(path: Path, text: str, wanted: list[str]) -> Sheet:
    known = {*TEXT_TITLES, *map(normalise_column_name, wanted)}
    separator, text = stated_separator(text)
    first = text.lstrip().partition("\n")[0]
    if normalise_column_name(first) in known and separator not in first:
        separator = "\t"  # One column, in which commas belong to the text.
    rows = [row for row in (_tabbed(text) if separator == "\t" else _quoted(text, separator, path)) if any(row.cells)]
    if not rows:
        raise NncovError(f"{path} has no rows. Check the path.")
    filled = [sum(map(bool, row.cells)) for row in rows[:200]]
    usual = max(Counter(filled).items(), key=lambda pair: pair[::-1])[0]
    # A title above the table has fewer cells. pandas leaves the title of its row counter empty.
    starts = [
        at
        for at, count in enumerate(filled)
        if count >= max(min(2, usual), usual - 1) and not rows[at][0].startswith("# ")
    ]
    start = next(
        (at for at in starts[:10] if known & set(map(normalise_column_name, rows[at].cells))), (starts or [0])[0]
    )
    header, warnings = rows[start].cells, []
    counting = [str(number) for number in range(len(header))]
    if (
        any(map(_NUMBER.fullmatch, header))
        and not known & set(map(normalise_column_name, header)) - set(counting)
        and header != counting
    ):
        header, start = counting, start - 1
        warnings.append(f"{path} seems to have no header, so its columns are called 0 to {len(header) - 1}.")
    body = [row for row in rows[start + 1 :] if row.cells != header or start < 0]
    while len(body) > 1 and (
        normalise_column_name(body[-1][0]) in _TOTALS or (usual > 2 and sum(map(bool, body[-1].cells)) == 1)
    ):
        warnings.append(f"{path}, line {body.pop().line} looks like a footer, and is left out.")
    width = max(at + 1 for at, title in enumerate(header) if title)
    if width > MAX_COLUMNS or width * len(body) > MAX_CELLS:
        raise NncovError(f"{path} is over the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Split it.")
    if ragged := next((row for row in body if any(row.cells[width:])), None):
        raise NncovError(
            f"{path}, line {ragged.line} has more cells than the header's {width}. Quote cells that hold {separator!r}."
        )
    used = {at: title for at, title in enumerate(header) if title and not title.startswith("Unnamed: ")}
    titles = _titles(list(used.values()), str(path))
    columns = {title: [row[at] or None for row in body] for at, title in zip(used, titles, strict=True)}
    return Sheet(str(path), columns, [row.line for row in body], separator, warnings=warnings)


def _titles(titles: list[str], name: str) -> list[str]:
    if twice := [title for title, count in Counter(titles).items() if count > 1]:
        raise NncovError(f"{name} has two columns called '{twice[0]}'. Rename one.")
    return titles


def _quoted(text: str, separator: str, path: Path | None) -> list[Row]:
    """Without a path to name, a fault gives no rows."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line, limit = [], 1, csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        for cells in reader:
            rows.append(Row(line, [_cleaned(cell) for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        if path is None:
            return []
        raise NncovError(f"{path}, line {line}: {describe_error(error)}. Check its quote marks.") from error
    finally:
        csv.field_size_limit(limit)
    return rows


def _tabbed(text: str) -> list[Row]:
    """A line is a row, and a quote mark is text, unless the whole file is quoted as spreadsheets do it."""
    lines = [(number, [cell.strip() for cell in line.split("\t")]) for number, line in enumerate(text.split("\n"), 1)]
    marked = [cell for _, cells in lines for cell in cells if '"' in cell]
    if marked and all(map(_QUOTED.fullmatch, marked)):
        return _quoted(text, "\t", None)
    if marked and len({len(cells) for _, cells in lines if any(cells)}) > 1:
        # Lines of unequal width may be cells with line breaks, if reading them so makes the rows equal.
        rows = [row for row in _quoted(text, "\t", None) if any(row.cells)]
        if len({len(row.cells) for row in rows}) == 1 and not any("\t" in cell for row in rows for cell in row.cells):
            return rows
    return [Row(number, list(map(_cleaned, cells))) for number, cells in lines]


def _cleaned(cell: str) -> str:
    """An apostrophe is how a spreadsheet keeps text from being a formula."""
    cell = cell.strip().strip("\ufeff\u200b")
    return cell[1:] if cell[:2] in ("'=", "'+", "'-", "'@") else cell
