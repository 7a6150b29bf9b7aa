"""Holds what a task makes of each input, in a form that is stored and merged without a model or torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from nncov.errors import shorten_text

# A run keeps this many characters of each prediction and label. Its keys are made of the whole text.
MAX_TEXT = 300
_COLUMNS = ("labelled", "failed", "error", "weight", "keys", "label_keys", "row_counts")


@dataclass(frozen=True, eq=False)
class Outcome:
    """This is what a task makes of one input."""

    prediction: str
    """The prediction in a few words. Two runs agree on an input if these are equal."""
    failed: bool = False
    error: float = np.nan
    """How wrong the prediction is, from 0 upwards. It is NaN without a label."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """How sure the model is. `rank` orders by "confidence", which runs from 0 to 1."""
    rows: Any = None
    """The numbers that the metrics need of this input: any number of rows, with the same columns for all inputs."""
    expected: str = ""
    """The label in a few words."""
    weight: float = 1.0
    """How much the error counts in the mean error of a group, such as the number of words in a transcript."""


@dataclass(frozen=True, eq=False)
class Outcomes:
    """These are the outcomes of several inputs, with an array for each field."""

    labelled: np.ndarray
    failed: np.ndarray
    error: np.ndarray
    weight: np.ndarray
    keys: np.ndarray
    """A hash of each prediction."""
    label_keys: np.ndarray
    """A hash of each label, which is filled in after the task has judged."""
    rows: np.ndarray
    """The rows of all inputs, one input after another."""
    row_counts: np.ndarray
    """The number of rows that each input has."""
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    predicted_texts: Sequence[str] | None = None
    expected_texts: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.labelled)

    @property
    def row_inputs(self) -> np.ndarray:
        """For each row, the position of the input that it belongs to."""
        return np.repeat(np.arange(len(self)), self.row_counts)

    @property
    def mean_error(self) -> float | None:
        """The weighted mean of the errors that are finite, or None if there are none."""
        known = np.isfinite(self.error)
        total = self.weight[known].sum()
        return float(self.error[known] @ self.weight[known] / total) if total else None

    @staticmethod
    def of(outcomes: Sequence[Outcome], labelled: Sequence[bool]) -> "Outcomes":
        """Gather the outcomes of single inputs. One without a label has neither failed nor an error."""
        has_label = np.array(labelled, bool)
        rows = [np.atleast_2d(np.asarray([] if each.rows is None else each.rows, np.float64)) for each in outcomes]
        names = dict.fromkeys(name for each in outcomes for name in each.scores)
        return Outcomes(
            labelled=has_label,
            failed=has_label & np.array([each.failed for each in outcomes], bool),
            error=np.where(has_label, np.array([each.error for each in outcomes], np.float64), np.nan),
            weight=np.array([each.weight for each in outcomes], np.float64),
            keys=hash_texts([each.prediction for each in outcomes]),
            label_keys=np.zeros(len(outcomes), np.uint64),
            rows=_stack(rows),
            row_counts=np.array([len(part) if part.size else 0 for part in rows], np.int64),
            scores={name: np.array([float(each.scores.get(name, np.nan)) for each in outcomes]) for name in names},
            predicted_texts=[shorten_text(each.prediction, MAX_TEXT) for each in outcomes],
            expected_texts=[shorten_text(each.expected, MAX_TEXT) for each in outcomes],
        )

    @staticmethod
    def join(parts: Sequence["Outcomes"]) -> "Outcomes":
        """Concatenate at least one part. A score that a part lacks is NaN there, and texts stay if all have them."""
        columns: dict[str, Any] = {key: np.concatenate([getattr(part, key) for part in parts]) for key in _COLUMNS}
        for key in ("predicted_texts", "expected_texts"):
            if all(getattr(part, key) is not None for part in parts):
                columns[key] = [text for part in parts for text in getattr(part, key)]
        scores = {
            name: np.concatenate([part.scores.get(name, np.full(len(part), np.nan)) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.scores)
        }
        return Outcomes(**columns, rows=_stack([part.rows for part in parts]), scores=scores)

    def without_texts(self) -> "Outcomes":
        """Return the outcomes without the predictions and labels in words, which may be private."""
        return replace(self, predicted_texts=None, expected_texts=None)

    def take(self, inputs: np.ndarray) -> "Outcomes":
        """Return the outcomes of the inputs at these positions, which may repeat, or where this mask is true."""
        inputs = np.arange(len(self))[inputs]
        columns: dict[str, Any] = {key: getattr(self, key)[inputs] for key in _COLUMNS}
        for key in ("predicted_texts", "expected_texts"):
            texts = getattr(self, key)
            columns[key] = None if texts is None else [texts[position] for position in inputs]
        counts = columns["row_counts"]
        shifts = self.row_counts.cumsum()[inputs] - counts.cumsum()
        rows = self.rows[np.arange(counts.sum()) + np.repeat(shifts, counts)]
        return Outcomes(**columns, rows=rows, scores={name: values[inputs] for name, values in self.scores.items()})


@dataclass(frozen=True)
class Metric:
    """This says how one of a task's metrics is read."""

    name: str
    higher_is_better: bool = True
    is_fraction: bool = True
    """Whether the value is a share, which reports show as a percentage."""


@dataclass(frozen=True)
class MetricTable:
    """This table breaks a task's metrics down, for example by class."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]

    def to_dict(self) -> dict[str, Any]:
        """Return the table as plain values, as `--json` writes it."""
        return {"title": self.title, "columns": list(self.columns), "rows": [list(row) for row in self.rows]}


def hash_texts(texts: Sequence[str]) -> np.ndarray:
    """Return the keys of some predictions."""
    return np.array([xxhash.xxh3_64_intdigest(text.encode(errors="replace")) for text in texts], np.uint64)


def _stack(parts: Sequence[np.ndarray]) -> np.ndarray:
    filled = [part for part in parts if part.size]
    return np.concatenate(filled) if filled else np.zeros((0, 0))
