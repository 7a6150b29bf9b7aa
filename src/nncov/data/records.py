"""Records are texts, or rows of a table, as they were read. A model's encoder turns them into tensors."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nncov.data.chats import Chat
from nncov.errors import shorten_text

RecordValues = tuple[Any, ...]
"""The values of one record: strings, numbers, and None for an empty cell."""

MAX_DESCRIPTION = 300
# Columns that nncov adds to a table start with this, and are left out when the table is read as data.
RESERVED_PREFIX = "nncov_"


@dataclass(frozen=True, eq=False)
class Records:
    """This is a list of records that have the same columns."""

    columns: tuple[str, ...]
    rows: Sequence[RecordValues]
    is_text: bool
    """Whether the records are texts. There is then one column, or two for pairs of texts."""
    label: str = "label"
    """The name of the label column, which is not among `columns`."""

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "Records":
        """Make one record of each text."""
        return cls(("text",), [(str(text),) for text in texts], is_text=True)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Iterable[int]) -> "Records":
        """Return the records at the positions `rows`."""
        return replace(self, rows=[self.rows[row] for row in rows])

    def column(self, position: int) -> list[Any]:
        """Return the values of one column."""
        return [row[position] for row in self.rows]

    def to_user_input(self) -> Any:
        """Return the records as a user's encoder or oracle gets them: a list of texts, or else a DataFrame."""
        if self.is_text and len(self.columns) == 1:
            return self.column(0)
        import pandas

        return pandas.DataFrame(self.rows, columns=self.columns).fillna(np.nan).infer_objects()

    def descriptions(self) -> list[str]:
        """Describe each record in a short text for reports."""
        texts = (" | ".join(row) if self.is_text else describe(self.columns, row) for row in self.rows)
        return [shorten_text(text, MAX_DESCRIPTION) for text in texts]

    def to_json_rows(self) -> np.ndarray:
        """Encode each record as a JSON list, so that all fit in one array. Content hashes are made of these."""
        return np.array([json.dumps(self._plain(row)) for row in self.rows], dtype=object)

    def with_json_rows(self, json_rows: Iterable[str | bytes]) -> "Records":
        """Return records with the same columns as these, and with rows decoded from JSON lists."""
        rows = [tuple(json.loads(text)) for text in json_rows]
        if self.is_text:
            rows = [tuple(Chat.of(cell) if isinstance(cell, list) else cell for cell in row) for row in rows]
        return replace(self, rows=rows)

    def _plain(self, row: RecordValues) -> RecordValues:
        """Return a record as JSON values, in which a chat is its list of messages."""
        return tuple(cell.messages if isinstance(cell, Chat) else cell for cell in row) if self.is_text else row

    def schema(self) -> dict[str, Any]:
        """Return everything but the rows, as it is stored in a findings folder."""
        return {"columns": list(self.columns), "is_text": self.is_text, "label": self.label}

    @classmethod
    def from_schema(cls, schema: dict[str, Any]) -> "Records":
        """Make an empty list of records with the stored columns."""
        return cls(tuple(schema["columns"]), [], schema["is_text"], schema["label"])

    def as_dicts(self, labels: Iterable[Any], **extra_columns: Iterable[Any]) -> list[dict[str, Any]]:
        """Return each record as a dict with its label, and with `extra_columns` under reserved names."""
        added = {self.label: labels, **{RESERVED_PREFIX + name: values for name, values in extra_columns.items()}}
        names = (*self.columns, *added)
        return [
            dict(zip(names, (*self._plain(row), *added_values), strict=True))
            for row, *added_values in zip(self.rows, *added.values(), strict=True)
        ]


def describe(columns: Sequence[str], row: RecordValues) -> str:
    """Write a row of a table as in "age=39, town=Oslo"."""
    return ", ".join(f"{column}={'' if value is None else value}" for column, value in zip(columns, row, strict=True))


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    """Encode rows as the text of a JSON Lines file."""
    return "".join(json.dumps(row) + "\n" for row in rows)
