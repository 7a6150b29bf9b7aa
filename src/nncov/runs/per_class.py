"""A run broken down by class."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.runs.run import Run


@dataclass(frozen=True)
class ClassRow:
    """An input belongs to the class of its label, or without one to the predicted class."""

    index: int
    name: str
    inputs: int
    labelled: int
    accuracy: float | None
    coverage: dict[str, float | None]
    """By criterion, what the class's inputs cover alone. For region, the share of the class's anchors."""

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def by_class(run: Run) -> list[ClassRow]:
    if run.classes is None:
        return []
    table, count = run.table, run.classes
    known = (table.label >= 0) & (table.label < count)
    group = np.where(known, table.label, table.predicted)
    inputs, labelled, correct = (
        np.bincount(group[rows], minlength=count).tolist() for rows in (group >= 0, known, table.correct)
    )
    columns = {r.label: r.details["by_class"] for r in run.criteria if "by_class" in r.details}
    return [
        ClassRow(
            index,
            run.class_name(index),
            inputs[index],
            labelled[index],
            correct[index] / labelled[index] if labelled[index] else None,
            {label: _at(values, index) for label, values in columns.items()},
        )
        for index in range(count)
    ]


def _at(values: list[float], index: int) -> float | None:
    return values[index] if index < len(values) and not np.isnan(values[index]) else None
