"""Breaks a run's accuracy and coverage down by class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.runs.run import Run


@dataclass(frozen=True)
class ClassRow:
    """This holds the figures of one class. An input belongs to the class of its label, or else to the predicted one."""

    index: int
    name: str
    inputs: int
    labelled: int
    accuracy: float | None
    coverage: dict[str, float | None]
    """What the class's inputs cover alone, by criterion. For region, it is the share of the class's anchors."""

    def to_dict(self) -> dict[str, Any]:
        """Return the row as plain values, as `--json` writes it."""
        return {
            "index": self.index,
            "name": self.name,
            "inputs": self.inputs,
            "labelled": self.labelled,
            "accuracy": self.accuracy,
            "coverage": self.coverage,
        }


def by_class(run: Run) -> list[ClassRow]:
    """Return a row for each class of the model, or no rows if it has no classes."""
    if run.classes is None:
        return []
    table = run.table
    has_known_label = (table.label >= 0) & (table.label < run.classes)
    classes = np.where(has_known_label, table.label, table.predicted)
    inputs = np.bincount(classes[classes >= 0], minlength=run.classes).tolist()
    labelled = np.bincount(classes[has_known_label], minlength=run.classes).tolist()
    correct = np.bincount(classes[has_known_label & table.correct], minlength=run.classes).tolist()
    coverage = {result.label: result.details["by_class"] for result in run if "by_class" in result.details}
    return [
        ClassRow(
            index=index,
            name=run.class_name(index),
            inputs=inputs[index],
            labelled=labelled[index],
            accuracy=correct[index] / labelled[index] if labelled[index] else None,
            coverage={label: _value_or_none(values, index) for label, values in coverage.items()},
        )
        for index in range(run.classes)
    ]


def _value_or_none(values: Sequence[float], index: int) -> float | None:
    if index >= len(values) or np.isnan(values[index]):
        return None
    return values[index]
