"""Class names and their indices."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nncov.data.table import Row, normalise_column_name, read_rows, whole_number
from nncov.errors import NncovError, describe_error
from nncov.io.files import PathLike, read_text

ClassesLike = PathLike | Sequence[str] | Mapping[str, int] | Mapping[int, str]

MAX_CLASSES = 10_000_000
_INDEX_TITLES = (
    "index",
    "idx",
    "classindex",
    "classidx",
    "labelid",
    "classid",
    "id",
    "label",
    "target",
    "class",
)
_NAME_TITLES = ("name", "classname", "displayname", "labelname", "description", "class", "label", "category")
_AMBIGUOUS = -1


@dataclass(frozen=True)
class Classes:
    names: Mapping[int, str]
    """What reports call each class."""
    origin: str
    _indices: Mapping[str, int]

    @classmethod
    def from_rows(cls, rows: Mapping[int, Sequence[str]], origin: str) -> "Classes":
        """The first of a class's names is shown; any of them finds it."""
        if not rows or not 0 <= min(rows) <= max(rows) < MAX_CLASSES:
            raise NncovError(f"{origin} needs classes with indices from 0 to {MAX_CLASSES - 1:,}.")
        indices: dict[str, int] = {}
        for index, names in rows.items():
            for key in {spelling for name in names for spelling in (name, _loose(name))}:
                indices[key] = index if indices.get(key, index) == index else _AMBIGUOUS
        return cls({index: names[0] for index, names in sorted(rows.items()) if names}, origin, indices)

    def index(self, name: str) -> int | None:
        """None for a name that is unknown, or that two classes have."""
        found = self._indices.get(name, self._indices.get(_loose(name), _AMBIGUOUS))
        return None if found == _AMBIGUOUS else found


def read_classes(source: ClassesLike) -> Classes:
    if not isinstance(source, str | Path):
        return _from_values(source, "classes")
    path = Path(source)
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            return _from_values(json.loads(text), str(path))
        except (ValueError, RecursionError) as error:
            raise NncovError(f"{path} is not valid JSON: {describe_error(error)}. Fix it.") from error
    rows = read_rows(path, text)
    if path.suffix.lower() not in (".csv", ".tsv") and not _numeric_columns(rows):
        # In a plain list, commas belong to the names.
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        numbered = [re.fullmatch(r"(\d{1,9})(?::\s*|\s+)(\S.*)", line) for line in lines]
        if all(numbered):
            return _from_table([Row(at, [m[1], m[2]]) for at, m in enumerate(numbered, 1) if m], path)
        wnids = [re.findall(r"^n\d{8}\b", line) for line in lines]
        return Classes.from_rows({i: [line, *wnids[i]] for i, line in enumerate(lines)}, str(path))
    return _from_table(rows, path)


def _from_values(values: Any, origin: str) -> Classes:
    if isinstance(values, Mapping):
        values = values.get("id2label", values)
        flipped = all(isinstance(value, int) for value in values.values())
        pairs = [(value, key) if flipped else (key, value) for key, value in values.items()]
    else:
        pairs = list(enumerate(values)) if isinstance(values, list | tuple) else []
    rows: dict[int, list[str]] = {}
    for key, names in pairs:
        index, names = whole_number(str(key)), names if isinstance(names, list | tuple) else [names]
        if index is None or not all(isinstance(name, str) for name in names):
            raise NncovError(f"{origin}: cannot read the entry {key!r}. Give a list of names, or names with indices.")
        rows.setdefault(index, []).extend(reversed(names))  # In [wnid, name], the name is for people.
    return Classes.from_rows(rows, origin)


def _from_table(rows: list[Row], path: Path) -> Classes:
    columns = _numeric_columns(rows)
    if not columns:
        if len(rows[0].cells) > 1:
            raise NncovError(f"{path} has no column of class indices. Add one, or list one name per line.")
        rows = rows[normalise_column_name(rows[0][0]) in (*_NAME_TITLES, "names", "classes", "labels") :]
        return Classes.from_rows({index: row.cells for index, row in enumerate(rows)}, str(path))
    first = next(at for at, row in enumerate(rows) if whole_number(row[columns[0]]) is not None and _is_full(row))
    titles = [normalise_column_name(cell) for cell in rows[first - 1].cells] if first else []
    body = [row for row in rows[first:] if row.cells != rows[first - 1].cells or not first]
    named = [titles.index(title) for title in _INDEX_TITLES if title in titles and titles.index(title) in columns]
    if not named and len({tuple(whole_number(row[column]) for row in body) for column in columns}) > 1:
        raise NncovError(f"{path} has several columns of numbers. Give the one with the indices the title 'index'.")
    column = (named or columns)[0]
    if not named and titles and titles[column] and 0 not in {whole_number(row[column]) for row in body}:
        raise NncovError(
            f"Cannot tell whether the column '{rows[first - 1][column]}' of {path} holds class indices. "
            "If so, give it the title 'index'; if not, remove it."
        )
    shown = [titles.index(title) for title in _NAME_TITLES if title in titles]
    others = [c for c in dict.fromkeys([*shown, *reversed(range(len(rows[0].cells)))]) if c != column]
    # An untitled column of numbers is a row counter, not a name.
    others = [c for c in others if c not in columns or (titles and titles[c])]
    found: dict[int, list[str]] = {}
    for row in body:
        if (index := whole_number(row[column])) is None:
            if not _is_full(row) and row is body[-1]:
                continue  # A footer.
            raise NncovError(f"{path}, line {row.line}: '{row[column]}' is not a class index. Fix or remove the row.")
        found.setdefault(index, []).extend(row[other] for other in others if row[other])
    if min(found) == 1 and len(found) == max(found):
        raise NncovError(
            f"{path} numbers its classes from 1, and a model's outputs count from 0. Subtract 1, or add class 0."
        )
    return Classes.from_rows(found, str(path))


def _is_full(row: Row) -> bool:
    return sum(map(bool, row.cells)) > 1


def _numeric_columns(rows: list[Row]) -> list[int]:
    full = [row for row in rows if _is_full(row)]
    columns = range(len(rows[0].cells))
    return [c for c in columns if full and 2 * sum(whole_number(row[c]) is not None for row in full) >= len(full)]


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
