"""Sentences, or rows of a table, as they were read. A model's encoder turns them into tensors."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Row = tuple[Any, ...]
"""Text, numbers, and None for an empty cell."""

MAX_DESCRIPTION = 300


@dataclass(frozen=True, eq=False)
class Records:
    columns: tuple[str, ...]
    rows: Sequence[Row]
    is_text: bool
    """Then there is one column, or two for pairs of texts."""
    label: str = "label"
    """What the column of labels is called."""

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "Records":
        return cls(("text",), [(str(text),) for text in texts], True)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Iterable[int]) -> "Records":
        return replace(self, rows=[self.rows[row] for row in rows])

    def column(self, at: int) -> list[Any]:
        return [row[at] for row in self.rows]

    def for_user(self) -> Any:
        """A list of texts, or a pandas DataFrame of rows or of pairs of texts."""
        if self.is_text and len(self.columns) == 1:
            return self.column(0)
        import pandas

        return pandas.DataFrame(self.rows, columns=self.columns).fillna(np.nan).infer_objects()

    def descriptions(self) -> list[str]:
        """What reports call each."""
        texts = (" | ".join(row) if self.is_text else describe(self.columns, row) for row in self.rows)
        return [text if len(text) <= MAX_DESCRIPTION else text[: MAX_DESCRIPTION - 1] + "…" for text in texts]

    def packed(self) -> np.ndarray:
        """Each as a JSON list, so that they fit an array."""
        return np.array([json.dumps(row) for row in self.rows], dtype=object)

    def unpacked(self, packed: Iterable[str | bytes]) -> "Records":
        return replace(self, rows=[tuple(json.loads(text)) for text in packed])

    def form(self) -> dict[str, Any]:
        """All but the rows."""
        return {"columns": list(self.columns), "is_text": self.is_text, "label": self.label}

    @classmethod
    def from_form(cls, form: dict[str, Any]) -> "Records":
        return cls(tuple(form["columns"]), [], form["is_text"], form["label"])

    def as_dicts(self, labels: Iterable[Any], **more: Iterable[Any]) -> list[dict[str, Any]]:
        """With their labels, and with `more` under names that the readers leave out."""
        columns = {self.label: labels, **{f"nncov_{name}": values for name, values in more.items()}}
        rests = zip(*columns.values(), strict=True)
        return [
            dict(zip((*self.columns, *columns), (*row, *rest), strict=True))
            for row, rest in zip(self.rows, rests, strict=True)
        ]


def describe(columns: Sequence[str], row: Row) -> str:
    return ", ".join(f"{column}={'' if value is None else value}" for column, value in zip(columns, row, strict=True))


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
