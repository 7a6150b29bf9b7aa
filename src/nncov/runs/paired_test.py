"""Compares two models on the same inputs, and corrects p-values for the number of tests.

Failures are compared by McNemar's exact test. Errors are compared by the same idea: if the models are equally good,
each input's change is as likely to have one sign as the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from nncov.runs.run import Run

ALPHA = 0.05
# Up to this many changed errors, every choice of signs is counted.
_MAX_EXACT_CHANGES = 20


@dataclass(frozen=True, eq=False)
class SuitePart:
    """These are some inputs on which two models are compared."""

    kind: Literal["overall", "class", "slice", "group"]
    name: str
    rows: np.ndarray = field(repr=False)
    """The rows of all members in the table of either run."""
    tested_rows: np.ndarray = field(repr=False)
    """The members whose outcomes are compared. For a slice, they played no part in finding it."""
    identity: dict[str, Any] = field(default_factory=dict)
    """What the JSON says of the part, such as the column and the value of a group."""


@dataclass(frozen=True, eq=False)
class PairedChange:
    """This says how one part of a suite fared under the model `a` and under the model `b`."""

    part: SuitePart
    agreement: float | None
    """The share of the members that both models predict alike."""
    tested: int
    """The number of labelled members from which the other figures come."""
    a: float | None
    """The share of inputs that do not fail, or the mean error if `error_name` is set."""
    b: float | None
    newly_failing: int
    newly_passing: int
    p: float | None
    """The two-sided p-value, corrected for the number of parts. It is None without labels."""
    error_name: str | None = None
    """The name of the error that `a` and `b` are means of, for a task that compares errors and not failures."""

    @property
    def gain(self) -> float:
        """By how much `b` is better than `a`."""
        if self.a is None or self.b is None:
            return 0.0
        return self.a - self.b if self.error_name else (self.newly_passing - self.newly_failing) / self.tested

    @property
    def name(self) -> str:
        """The name of the class or the group, or the description of the slice."""
        return self.part.name

    @property
    def verdict(self) -> Literal["worse", "better"] | None:
        """Whether `b` is worse or better than `a`, or None if chance can explain the change."""
        if self.p is None or self.p > ALPHA:
            return None
        return "worse" if self.gain < 0 else "better"

    def to_dict(self) -> dict[str, Any]:
        """Return the change as plain values, as `--json` writes it."""
        return {
            **self.part.identity,
            "size": len(self.part.rows),
            "agreement": self.agreement,
            "tested": self.tested,
            "a": self.a,
            "b": self.b,
            "newly_failing": self.newly_failing,
            "newly_passing": self.newly_passing,
            "p": self.p,
            "verdict": self.verdict,
            **({"error_name": self.error_name} if self.error_name else {}),
        }


def compare_overall(a: Run, b: Run) -> PairedChange:
    """Compare two runs on all their inputs. This is one question, so its p-value needs no correction."""
    rows = np.arange(b.inputs)
    return _compare_part(a, b, SuitePart("overall", "all inputs", rows, rows))


def compare_parts(a: Run, b: Run, parts: Sequence[SuitePart]) -> tuple[PairedChange, ...]:
    """Compare two runs on each part, and correct the p-values together by Holm's method."""
    changes = [_compare_part(a, b, part) for part in parts]
    # The test is conditional on the number of changed outcomes. A part without any cannot give a false alarm.
    p_values = [change.p if change.newly_failing or change.newly_passing or change.gain else None for change in changes]
    corrected = adjust_p_values(p_values, "holm")
    return tuple(change if p is None else replace(change, p=p) for change, p in zip(changes, corrected, strict=True))


def split_by_class(a: Run, b: Run) -> list[SuitePart]:
    """Return a part for each class. An input without a label belongs to the class that `a` predicts."""
    num_classes = min(a.classes or 0, b.classes or 0)
    table = a.table
    classes = np.where((table.label >= 0) & (table.label < num_classes), table.label, table.predicted)
    order = classes.argsort(kind="stable")
    starts = np.searchsorted(classes[order], np.arange(num_classes + 1))
    parts = []
    for index in range(num_classes):
        rows = order[starts[index] : starts[index + 1]]
        parts.append(SuitePart("class", b.class_name(index), rows, rows, {"index": index}))
    return parts


def mcnemar_p(newly_failing: int, newly_passing: int) -> float:
    """Return the chance of so uneven a split, if each changed outcome is as likely to go one way as the other.

    Example:
        >>> round(mcnemar_p(5, 0), 4)
        0.0625
    """
    if newly_failing == newly_passing:
        return 1.0
    from scipy.special import bdtr  # It is slow to import, and most work on stored runs does not need it.

    return min(1.0, 2 * float(bdtr(min(newly_failing, newly_passing), newly_failing + newly_passing, 0.5)))


def sign_flip_p(changes: np.ndarray) -> float:
    """Return the chance of a sum so far from 0, if each change is as likely to be negative as positive.

    Example:
        >>> sign_flip_p(np.array([1.0, 2.0, 3.0, 0.0]))
        0.25
    """
    changes = changes[changes != 0]
    total = abs(float(changes.sum()))
    if len(changes) > _MAX_EXACT_CHANGES:
        return math.erfc(total / math.sqrt(2 * float(changes @ changes)))
    sums = np.zeros(1)
    for change in changes:
        sums = np.concatenate([sums + change, sums - change])
    return float((np.abs(sums) >= total * (1 - 1e-9)).mean())


def _compare_part(a: Run, b: Run, part: SuitePart) -> PairedChange:
    """Count the outcomes in a part, and test them without a correction."""
    agreement = None
    if a._has_predictions and b._has_predictions and len(part.rows):
        agreement = float((a.table.prediction_keys[part.rows] == b.table.prediction_keys[part.rows]).mean())
    rows = part.tested_rows[a.table.labelled[part.tested_rows] & b.table.labelled[part.tested_rows]]
    if not len(rows):
        return PairedChange(part, agreement, tested=0, a=None, b=None, newly_failing=0, newly_passing=0, p=None)
    a_passes = ~a.table.failed[rows]
    b_passes = ~b.table.failed[rows]
    newly_failing = int((a_passes & ~b_passes).sum())
    newly_passing = int((b_passes & ~a_passes).sum())
    change = PairedChange(
        part,
        agreement,
        tested=len(rows),
        a=float(a_passes.mean()),
        b=float(b_passes.mean()),
        newly_failing=newly_failing,
        newly_passing=newly_passing,
        p=mcnemar_p(newly_failing, newly_passing),
    )
    first = a.table.outcomes
    second = b.table.outcomes
    if b._error_name is None or first is None or second is None:
        return change
    rows = rows[np.isfinite(first.error[rows]) & np.isfinite(second.error[rows])]
    if not len(rows) or not first.weight[rows].sum() or not second.weight[rows].sum():
        return replace(change, tested=0, a=None, b=None, p=None, error_name=b._error_name)
    parts_of_a, parts_of_b = (
        each.error[rows] * each.weight[rows] / each.weight[rows].sum() for each in (first, second)
    )
    return replace(
        change,
        tested=len(rows),
        a=float(parts_of_a.sum()),
        b=float(parts_of_b.sum()),
        p=sign_flip_p(parts_of_b - parts_of_a),
        error_name=b._error_name,
    )


def adjust_p_values(p_values: Sequence[float | None], correction: str) -> list[float | None]:
    """Correct p-values by Holm's method, or by Benjamini and Hochberg's. An undefined test does not count."""
    defined = {index: p for index, p in enumerate(p_values) if p is not None}
    order = sorted(defined, key=lambda index: defined[index])
    ascending = np.array([defined[index] for index in order], float)
    ranks = np.arange(1, len(order) + 1)
    if correction == "holm":
        ascending = np.maximum.accumulate(ascending * ranks[::-1])
    elif correction == "bh":
        ascending = np.minimum.accumulate((ascending * len(order) / ranks)[::-1])[::-1]
    adjusted = dict(zip(order, ascending.clip(max=1).tolist(), strict=True))
    return [adjusted.get(index) for index in range(len(p_values))]
