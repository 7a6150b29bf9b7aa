"""The table in which a run keeps a row for each input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from nncov.io.formats import Tree
from nncov.io.schemas import StoredOutcomes, StoredTable
from nncov.results import data_frame
from nncov.tasks.outcomes import Outcomes

if TYPE_CHECKING:
    import pandas as pd

# These fields are arrays with one value for each input.
_COLUMN_TYPES = {
    "index": np.int64,
    "label": np.int64,
    "predicted": np.int64,
    "failed": np.bool_,
    "finite": np.bool_,
    "hash": np.uint64,
}


@dataclass(frozen=True, eq=False)
class InputTable:
    """This table has one row for each input, in ascending order of index. Each column is an array.

    Example:
        failures = run.table.index[run.table.failed]
        run.table.to_frame().sort_values("gini")
    """

    index: np.ndarray
    """The input's position in the suite."""
    label: np.ndarray
    """The input's label, or -1 if it has none."""
    predicted: np.ndarray
    """The predicted class. It is -1 for a model without classes, and for an input that gave NaN or infinity."""
    failed: np.ndarray
    """Whether the task judged the prediction to be a failure."""
    finite: np.ndarray
    """Whether the input gave no NaN or infinity."""
    hash: np.ndarray
    """A hash of the input's content."""
    scores: Mapping[str, np.ndarray]
    """The task's scores, such as confidence and gini, and those of criteria, such as dsa. NaN means undefined."""
    names: Sequence[str | None] | None = None
    """The file name or the text of each input, if it has one."""
    outcomes: Outcomes | None = None
    """Each input's error, and its prediction and label in words, for a task other than classification."""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def labelled(self) -> np.ndarray:
        """Whether each input has a label."""
        return self.label >= 0 if self.outcomes is None else self.outcomes.labelled

    @property
    def prediction_keys(self) -> np.ndarray:
        """A number for each prediction. Two runs agree on an input where theirs are equal."""
        return self.predicted if self.outcomes is None else self.outcomes.keys

    @property
    def correct(self) -> np.ndarray:
        """Whether each input has a label and did not fail."""
        return np.asarray(self.labelled & ~self.failed)

    @property
    def fingerprint(self) -> str:
        """A hash of all the inputs, in their order."""
        return xxhash.xxh3_128_hexdigest(self.hash.astype("<u8").tobytes())

    def expected_error_rate(self, rows: np.ndarray) -> float | None:
        """Return the error rate that the model's own confidence predicts for the labelled inputs among these rows."""
        is_judged = (self.label[rows] >= 0) & self.finite[rows]
        if "confidence" not in self.scores or not is_judged.any():
            return None
        return float(1 - self.scores["confidence"][rows][is_judged].mean())

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each input, and a column for each score."""
        columns: dict[str, Any] = {"index": self.index}
        if self.names:
            columns["name"] = list(self.names)
        columns |= {"label": self.label, "predicted": self.predicted, "failed": self.failed, "finite": self.finite}
        if self.outcomes is not None:
            missing = [None] * len(self)
            labels = zip(self.outcomes.expected_texts or missing, self.labelled, strict=True)
            columns["label"] = [text if has_label else None for text, has_label in labels]
            columns["predicted"] = list(self.outcomes.predicted_texts or missing)
            columns["error"] = self.outcomes.error
        return data_frame({**columns, **self.scores})

    def describe(self, row: int) -> str:
        """Return the name of the input in this row, or else its index."""
        name = self.names[row] if self.names else None
        return name or f"#{self.index[row]}"

    def take(self, rows: np.ndarray) -> "InputTable":
        """Return a table of these rows."""
        columns = {key: getattr(self, key)[rows] for key in _COLUMN_TYPES}
        scores = {key: values[rows] for key, values in self.scores.items()}
        names = [self.names[row] for row in rows] if self.names else None
        outcomes = None if self.outcomes is None else self.outcomes.take(rows)
        return InputTable(**columns, scores=scores, names=names, outcomes=outcomes)

    def without_samples(self) -> "InputTable":
        """Return the table without file names, and without the words of inputs, predictions and labels."""
        return replace(self, names=None, outcomes=None if self.outcomes is None else self.outcomes.without_texts())

    @staticmethod
    def join(tables: Sequence["InputTable"]) -> "InputTable":
        """Return the rows of all tables, sorted by index. A score that a table lacks is NaN in its rows."""
        columns: dict[str, Any] = {
            key: np.concatenate([np.zeros(0, dtype), *(getattr(table, key) for table in tables)])
            for key, dtype in _COLUMN_TYPES.items()
        }
        scores = {
            key: np.concatenate([table.scores.get(key, np.full(len(table), np.nan)) for table in tables])
            for key in dict.fromkeys(key for table in tables for key in table.scores)
        }
        names = None
        if any(table.names for table in tables):
            names = [name for table in tables for name in table.names or [None] * len(table)]
        parts = [table.outcomes for table in tables if table.outcomes is not None]
        is_complete = parts and sum(map(len, parts)) == len(columns["index"])
        joined = InputTable(
            **columns, scores=scores, names=names, outcomes=Outcomes.join(parts) if is_complete else None
        )
        if (np.diff(joined.index) > 0).all():
            return joined
        return joined.take(joined.index.argsort(kind="stable"))

    def to_tree(self) -> Tree:
        """Return the values of a `StoredTable`."""
        tree: Tree = {
            "index": self.index,
            "label": self.label,
            "predicted": self.predicted,
            "failed": self.failed,
            "finite": self.finite,
            "hash": self.hash,
            "scores": self.scores,
            "names": self.names,
        }
        if self.outcomes is not None:
            tree["outcomes"] = {name: getattr(self.outcomes, name) for name in StoredOutcomes.model_fields}
        return tree

    @classmethod
    def from_stored(cls, stored: StoredTable) -> "InputTable":
        """Rebuild a table from a file."""
        return cls(
            index=stored.index,
            label=stored.label,
            predicted=stored.predicted,
            failed=stored.failed,
            finite=stored.finite,
            hash=stored.hash,
            scores=stored.scores,
            names=stored.names,
            outcomes=None if stored.outcomes is None else Outcomes(**vars(stored.outcomes), failed=stored.failed),
        )
