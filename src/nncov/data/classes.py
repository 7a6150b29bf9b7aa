"""Read class names and their indices from a file, a list or a dict."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nncov.data.cells import parse_integer
from nncov.data.formats.excel import is_workbook
from nncov.data.grid import SEPARATORS, read_lookup_rows
from nncov.data.table import TableOptions, normalise_column_name
from nncov.errors import NncovError, describe_error, option
from nncov.io.files import PathLike, read_text

ClassesLike = PathLike | Sequence[str] | Sequence[int] | Mapping[str, int] | Mapping[int, str]

MAX_CLASSES = 10_000_000
# In both lists, an earlier name is preferred.
_INDEX_COLUMNS = ("index", "idx", "classindex", "classidx", "labelid", "classid", "id", "label", "target", "class")
_NAME_COLUMNS = ("name", "classname", "displayname", "labelname", "description", "class", "label", "category")
_AMBIGUOUS = -1


@dataclass(frozen=True)
class Classes:
    """This maps class names to the indices of a model's outputs, and back."""

    names: Mapping[int, str]
    """The name that reports show for each class."""
    origin: str
    """Where the names came from, for messages."""
    _indices: Mapping[str, int]
    are_values: bool = False
    """Whether the names were given as numbers. Labels that are numbers are then names, and not indices."""

    @classmethod
    def from_rows(cls, rows: Mapping[int, Sequence[str]], origin: str) -> "Classes":
        """Make the mapping from each index's names. The first name is shown, and any of them finds the class."""
        if not rows or min(rows) < 0 or max(rows) >= MAX_CLASSES:
            raise NncovError(f"{origin} needs classes with indices from 0 to {MAX_CLASSES - 1:,}.")
        exact: dict[str, int] = {}
        normalised: dict[str, int] = {}
        for index, names in rows.items():
            for name in names:
                for table, spelling in ((exact, name), (normalised, normalise_class_name(name))):
                    if table.setdefault(spelling, index) != index:
                        table[spelling] = _AMBIGUOUS
        # An exact spelling wins, because "A" and "a" may be two classes.
        indices = normalised | exact
        return cls({index: names[0] for index, names in sorted(rows.items()) if names}, origin, indices)

    @classmethod
    def from_names(cls, names: Sequence[str], origin: str) -> "Classes":
        """Make the mapping from one name for each class, in the order of the outputs."""
        return cls.from_rows({index: [name] for index, name in enumerate(names)}, origin)

    def indices_by_number(self) -> dict[int, int]:
        """Return each class's index by the number that is its name. It is empty unless all names are numbers."""
        numbers = {parse_integer(name): index for index, name in self.names.items()}
        indices = {number: index for number, index in numbers.items() if number is not None}
        return indices if len(indices) == len(self.names) else {}

    def index(self, name: str) -> int | None:
        """Return the index of a class, or None if no class or several have this name."""
        spelling = name if name in self._indices else normalise_class_name(name)
        index = self._indices.get(spelling, _AMBIGUOUS)
        return None if index == _AMBIGUOUS else index


def read_classes(source: ClassesLike, options: TableOptions | None = None) -> Classes:
    """Read classes from a list, a dict, or a file with JSON, a table, or one name on each line."""
    if not isinstance(source, str | Path):
        return _classes_from_values(source, "classes")
    path = Path(source)
    if "," in path.name and not os.path.exists(path):  # noqa: PTH110  # Path.exists raises for a long name.
        raise NncovError(
            f"{path} does not exist. {option('classes')} names a file, with one name on each line, "
            "or a JSON list such as [1, 2, 3]."
        )
    options = options or TableOptions()
    if is_workbook(path):
        return _classes_from_table(read_lookup_rows(path, options), path)
    text = read_text(path, options.encoding)
    if path.suffix.lower() == ".json":
        try:
            return _classes_from_values(json.loads(text), str(path))
        except (ValueError, RecursionError) as error:
            raise NncovError(f"{path} is not valid JSON: {describe_error(error)}. Fix it.") from error
    if path.suffix.lower() in (".csv", ".tsv"):
        return _classes_from_table(read_lookup_rows(path, options), path)
    if _may_have_index_column(text):
        rows = read_lookup_rows(path, options)
        if _find_integer_columns(rows.values()):
            return _classes_from_table(rows, path)
    return _classes_from_lines(text, path)


def _classes_from_values(values: Any, origin: str) -> Classes:
    """Read a list of names, a dict from names to indices or the reverse, or a transformers configuration."""
    pairs: list[tuple[Any, Any]] = []
    if hasattr(values, "tolist"):
        values = values.tolist()  # Such as the `classes_` of scikit-learn.
    if isinstance(values, list | tuple | range) and all(isinstance(value, int | float) for value in values):
        classes = Classes.from_names([str(value) for value in values], origin)
        return replace(classes, are_values=bool(classes.indices_by_number()))
    if isinstance(values, Mapping):
        values = values.get("id2label", values)
        if not isinstance(values, Mapping):
            return _classes_from_values(values, origin)
        pairs = list(values.items())
        if all(isinstance(value, int) for value in values.values()):
            pairs = [(index, name) for name, index in pairs]
    elif isinstance(values, list | tuple):
        pairs = list(enumerate(values))
    elif isinstance(values, set | frozenset):
        raise NncovError(f"{origin} is a set, which has no order. List the names in the order of the model's outputs.")
    names_by_index: dict[int, list[str]] = {}
    for key, value in pairs:
        index = parse_integer(str(key))
        names = value if isinstance(value, list | tuple) else [value]
        if index is None or not all(isinstance(name, str) for name in names):
            raise NncovError(f"{origin}: cannot read the entry {key!r}. Give a list of names, or names with indices.")
        # ImageNet's files have [WordNet id, name], and the name is the one to show.
        names_by_index.setdefault(index, []).extend(reversed(names))
    return Classes.from_rows(names_by_index, origin)


def _classes_from_lines(text: str, path: Path) -> Classes:
    """Read one name on each line, perhaps after its index or its WordNet id. Commas belong to the names."""
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    matches = {number: re.fullmatch(r"(\d{1,9})(?::\s*|\s+)(\S.*)", line) for number, line in lines.items()}
    if lines and all(matches.values()):
        return _classes_from_table({number: list(match.groups()) for number, match in matches.items() if match}, path)
    names_by_index = {index: [line, *re.findall(r"^n\d{8}\b", line)] for index, line in enumerate(lines.values())}
    return Classes.from_rows(names_by_index, str(path))


def _classes_from_table(rows: dict[int, list[str]], path: Path) -> Classes:
    """Read one column of names, or a column of indices beside columns of names. `rows` are keyed by line."""
    integer_columns = _find_integer_columns(rows.values())
    if not integer_columns:
        return _classes_from_column(list(rows.values()), path)
    header, rows = _split_header(rows, integer_columns[0])
    index_column = _choose_index_column(header, list(rows.values()), integer_columns, path)
    name_columns = _order_name_columns(header, index_column, integer_columns)

    names_by_index: dict[int, list[str]] = {}
    last_line = max(rows)
    for line, row in rows.items():
        index = parse_integer(row[index_column])
        is_footer = line == last_line and not _has_several_cells(row)
        if index is not None:
            names_by_index.setdefault(index, []).extend(row[column] for column in name_columns if row[column])
        elif not is_footer:
            raise NncovError(f"{path}, line {line}: '{row[index_column]}' is not a class index. Fix or remove the row.")
    if min(names_by_index) == 1 and len(names_by_index) == max(names_by_index):
        raise NncovError(
            f"{path} numbers its classes from 1, and a model's outputs count from 0. Subtract 1, or add class 0."
        )
    return Classes.from_rows(names_by_index, str(path))


def _classes_from_column(rows: list[list[str]], path: Path) -> Classes:
    """Number the names of a table without indices in their order."""
    if len(rows[0]) > 1:
        raise NncovError(f"{path} has no column of class indices. Add one, or list one name per line.")
    if normalise_column_name(rows[0][0]) in (*_NAME_COLUMNS, "names", "classes", "labels"):
        rows = rows[1:]
    return Classes.from_rows(dict(enumerate(rows)), str(path))


def _split_header(rows: dict[int, list[str]], integer_column: int) -> tuple[list[str], dict[int, list[str]]]:
    """Return the row above the first class, which is blank if there is none, and the rows of classes."""
    first_line = next(
        line for line, row in rows.items() if parse_integer(row[integer_column]) is not None and _has_several_cells(row)
    )
    rows_above = [row for line, row in rows.items() if line < first_line]
    header = rows_above[-1] if rows_above else [""] * len(rows[first_line])
    return header, {line: row for line, row in rows.items() if line >= first_line and row != header}


def _choose_index_column(header: list[str], rows: list[list[str]], integer_columns: list[int], path: Path) -> int:
    """Return the column of integers that is named as the index, or else the only one that can be it."""
    names = [normalise_column_name(cell) for cell in header]
    for name in _INDEX_COLUMNS:
        if name in names and names.index(name) in integer_columns:
            return names.index(name)
    if len({tuple(parse_integer(row[column]) for row in rows) for column in integer_columns}) > 1:
        raise NncovError(f"{path} has several columns of numbers. Give the one with the indices the title 'index'.")
    column = integer_columns[0]
    if names[column] and 0 not in {parse_integer(row[column]) for row in rows}:
        raise NncovError(
            f"Cannot tell whether the column '{header[column]}' of {path} holds class indices. "
            "If so, give it the title 'index'; if not, remove it."
        )
    return column


def _order_name_columns(header: list[str], index_column: int, integer_columns: list[int]) -> list[int]:
    """List the columns that may hold a class's name: first those that are named so, then the rest from the right."""
    names = [normalise_column_name(cell) for cell in header]
    preferred = [names.index(name) for name in _NAME_COLUMNS if name in names]
    columns = dict.fromkeys([*preferred, *reversed(range(len(names)))])
    row_counters = [column for column in integer_columns if not names[column]]
    return [column for column in columns if column != index_column and column not in row_counters]


def _may_have_index_column(text: str) -> bool:
    """Tell whether any line has an integer beside a separator. A plain list is then read without pandas."""
    rows = (re.split(f"[{SEPARATORS}]", line) for line in text.split("\n"))
    return any(parse_integer(cell.strip(' "')) is not None for row in rows if len(row) > 1 for cell in row)


def _find_integer_columns(rows: Iterable[list[str]]) -> list[int]:
    """Return the columns that hold an integer in at least half of the rows. Titles and notes do not count."""
    columns = zip(*filter(_has_several_cells, rows), strict=True)
    return [
        position
        for position, cells in enumerate(columns)
        if 2 * sum(parse_integer(cell) is not None for cell in cells) >= len(cells)
    ]


def _has_several_cells(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1


def normalise_class_name(name: str) -> str:
    """Spell a name so that "Hot_Dog" equals "hot dog"."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
