"""A table is a set of named columns that remembers where in its file each row came from."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nncov.errors import NncovError, ResultWarning, UsageError, format_list, option
from nncov.results import Assumption

MAX_CELLS = 2**26
TEXT_COLUMN_NAMES = ("text", "sentence", "prompt", "review", "comment", "content", "input", "question", "message")
LABEL_COLUMN_NAMES = ("label", "labels", "class", "target", "y")
CHAT_COLUMN_NAMES = ("messages", "conversations", "conversation", "chat")
# If a table has several of these, the first holds the prompts.
PROMPT_COLUMN_NAMES = (*CHAT_COLUMN_NAMES, "prompt", "instruction", "question", "query", "input", *TEXT_COLUMN_NAMES)
ANSWER_COLUMN_NAMES = (
    *("expected", "expectedanswer", "expectedoutput", "answer", "answers", "ideal", "reference", "references"),
    *("groundtruth", "completion", "response", "output"),
)
# A subset that nncov wrote has this column. In CSV it has the symbol for each NUL, which no CSV reader takes.
SUBSET_COLUMN = "nncov_source"
NUL_SYMBOL = "\N{SYMBOL FOR NULL}"


@dataclass(frozen=True)
class TableOptions:
    """These are the user's choices about how a file is laid out. Whatever is None is worked out from the file."""

    encoding: str | None = None
    """The encoding of a text file that is not in UTF-8."""
    separator: str | None = None
    header: int | None = None
    """The line of the header, counted from 1, or 0 if there is none."""
    sheet: str | None = None
    default_sheet: str = "data"
    """The sheet to read if a workbook has several and the user named none."""
    holds_inputs: bool = True
    """Whether the rows are a model's inputs. If they are not, a lone column of words names groups and not texts."""

    @classmethod
    def of(cls, options: Any, default_sheet: str = "data") -> "TableOptions":
        """Take the choices from the options of a command, and check them."""
        separator = {"tab": "\t", "\\t": "\t"}.get(options.separator, options.separator)
        if separator is not None and not re.fullmatch(r"[\t!#-/:-@\[-`{-~]", separator):
            raise UsageError(f"{option('separator')} takes one punctuation mark or 'tab', not '{separator}'.")
        return cls(options.encoding, separator, _parse_header(options.header), options.sheet, default_sheet)


@dataclass
class DataTable:
    """This is a table as it was read, from a file of any format or from a DataFrame."""

    name: str
    columns: dict[str, list[Any]]
    """The cells are plain Python values, with None for an empty cell. Content hashes are made from them."""
    lines: list[int]
    """The line on which each row starts, or the row's number in a format without lines. Both count from 1."""
    separator: str | None = None
    """The separator of delimited text. If it is set, all cells are still strings: see `cells.typed_column`."""
    is_plain: bool = False
    """Whether this is a list of texts without a header. Its one column is called "text"."""
    warnings: list[str] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list, kw_only=True)
    categories: dict[str, list[str]] = field(default_factory=dict, kw_only=True)
    """By column, the class names in the order that the file or the dtype gives them.

    The cells of such a column are the names (a pandas category) or indices into them (a Hugging Face ClassLabel).
    """

    @cached_property
    def has_decimal_commas(self) -> bool:
        """Whether some cell near the top can only be a number with a decimal comma."""
        cells = (cell for column in self.columns.values() for cell in column[:200] if isinstance(cell, str))
        return any(re.fullmatch(r"[-+]?\d+,(\d\d?|\d{4,})", cell) for cell in cells)

    def where(self, row: int) -> str:
        """Name the place of a row for a message, as in "test.csv, line 12"."""
        unit = "line" if self.separator or self.is_plain else "row"
        return f"{self.name}, {unit} {self.lines[row]}"

    def match_columns(self, name: str) -> list[str]:
        """Return the column with exactly this name, or else all whose names differ only in case and punctuation."""
        if name in self.columns:
            return [name]
        return [column for column in self.columns if normalise_column_name(column) == normalise_column_name(name)]

    def find_column(self, name: str, option_name: str) -> str:
        """Return the one column that the user meant by `name` in the option `option_name`."""
        matches = self.match_columns(name)
        if len(matches) != 1:
            problem = f"several columns like '{name}'" if matches else f"no column '{name}'"
            raise NncovError(f"{self.name} has {problem}. Give {option(option_name)} one of: {self.list_columns()}.")
        return matches[0]

    def list_columns(self) -> str:
        """Name the columns, for a message."""
        return format_list((name[:40] for name in self.columns), 30)

    def warn(self, warning: ResultWarning) -> None:
        """Add a warning about how the table was read."""
        self.warnings.append(warning)


def table_from_frame(frame: Any, name: str) -> DataTable:
    """Make a table of a pandas DataFrame. The frame's index is left out."""
    names = [str(column) for column in frame.columns]
    check_unique_names(names, name)
    cells = frame.astype(object).where(frame.notna(), None).to_numpy()
    columns = {column: list(map(_to_plain_value, values)) for column, values in zip(names, cells.T, strict=True)}
    categories = {
        column: [str(category) for category in dtype.categories]
        for column, dtype in zip(names, frame.dtypes, strict=True)
        if dtype.name == "category"
    }
    return DataTable(name, columns, list(range(1, len(frame) + 1)), categories=categories)


def table_from_texts(texts: Iterable[str], name: str, lines: Iterable[int]) -> DataTable:
    """Make a table with one column of a list of texts."""
    return DataTable(name, {"text": [str(text) for text in texts]}, list(lines), is_plain=True)


def normalise_column_name(name: str) -> str:
    """Reduce a column name to its lower-case letters and digits, so that "File Name" equals "file_name"."""
    return re.sub(r"[\W_]", "", name.lower())


def check_unique_names(names: Sequence[str], table_name: str) -> None:
    """Raise an error if two columns have the same name."""
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise NncovError(f"{table_name} has two columns called '{repeated[0]}'. Rename one.")


def _parse_header(header: Any) -> int | None:
    """Convert the value of the option `header` to a line number, with 0 for no header."""
    if header is None:
        return None
    text = str(header).lower()
    if text in ("none", "false"):
        return 0
    if text == "true":
        return 1
    # The number 0 is refused, because it means the first line to pandas.
    if not re.fullmatch(r"[1-9]\d{0,8}", text):
        raise UsageError(f"{option('header')} takes the header's line, counted from 1, or 'none', not '{header}'.")
    return int(text)


def _to_plain_value(value: Any) -> Any:
    """Convert a cell to a value that JSON can hold. Dates and the like become text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float | list | dict):
        return value
    return str(value)
