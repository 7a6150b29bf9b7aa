"""What a run keeps of each input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from nncov.results import data_frame

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    "index": np.int64,
    "label": np.int64,
    "predicted": np.int64,
    "finite": np.bool_,
    "hash": np.uint64,
}


@dataclass(frozen=True, eq=False)
class InputTable:
    """One row per input, by ascending index."""

    index: np.ndarray
    """The input's position in the suite."""
    label: np.ndarray
    """-1 where there is none."""
    predicted: np.ndarray
    """-1 for a model without classes, and for an input that gave NaN or infinity."""
    finite: np.ndarray
    hash: np.ndarray
    """Of the input's content."""
    scores: Mapping[str, np.ndarray]
    """confidence, gini, margin, entropy, and those of the criteria, such as dsa. NaN where undefined."""
    names: Sequence[str | None] | None = None
    """File names, for inputs that are files."""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def correct(self) -> np.ndarray:
        return np.asarray((self.label >= 0) & (self.label == self.predicted))

    @property
    def failed(self) -> np.ndarray:
        return np.asarray((self.label >= 0) & ~self.correct)

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.hash.astype("<u8").tobytes())

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each input, and a column for each score."""
        columns: dict[str, Any] = {"index": self.index}
        if self.names:
            columns["name"] = list(self.names)
        columns |= {"label": self.label, "predicted": self.predicted, "failed": self.failed, "finite": self.finite}
        return data_frame({**columns, **self.scores})

    def describe(self, row: int) -> str:
        """The input's file name, or else its index."""
        return (self.names[row] if self.names else None) or f"#{self.index[row]}"

    def take(self, rows: np.ndarray) -> "InputTable":
        names = self.names and [self.names[row] for row in rows]
        scores = {key: values[rows] for key, values in self.scores.items()}
        return InputTable(**{key: getattr(self, key)[rows] for key in COLUMNS}, scores=scores, names=names)

    @staticmethod
    def join(parts: Sequence["InputTable"]) -> "InputTable":
        columns: dict[str, Any] = {
            key: np.concatenate([np.zeros(0, dtype), *(getattr(part, key) for part in parts)])
            for key, dtype in COLUMNS.items()
        }
        scores = {
            key: np.concatenate([part.scores.get(key, np.full(len(part), np.nan)) for part in parts])
            for key in dict.fromkeys(key for part in parts for key in part.scores)
        }
        names = None
        if any(part.names for part in parts):
            names = [name for part in parts for name in part.names or [None] * len(part)]
        joined = InputTable(**columns, scores=scores, names=names)
        return joined if (np.diff(joined.index) > 0).all() else joined.take(joined.index.argsort(kind="stable"))
