"""Holds what a run keeps of its task, so that gates, comparisons and reports need neither the task nor torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.errors import NncovError, option
from nncov.io.formats import Tree
from nncov.io.schemas import StoredDrawing, StoredTaskRecord
from nncov.results import to_json_dict
from nncov.runs.table import InputTable
from nncov.tasks.drawings import Drawing, choose_drawn_rows
from nncov.tasks.outcomes import Metric, MetricTable

if TYPE_CHECKING:
    from nncov.tasks.base import Task


@dataclass(frozen=True)
class TaskRecord:
    """This describes a task that judges each input. The fields mean what those of `Task` do."""

    metric_kinds: tuple[Metric, ...]
    error_name: str
    slices_test_error: bool
    has_failures: bool
    has_own_metrics: bool
    """Whether the task's code is needed to compute the metrics again."""
    settings: Mapping[str, Any]
    """The values of the options that the task reads."""
    facts: Mapping[str, Any]
    tables: tuple[MetricTable, ...] = ()
    drawings: Mapping[int, Drawing] = field(default_factory=dict)
    """The drawings of a few inputs, by index."""

    @classmethod
    def of(cls, task: "Task") -> "TaskRecord":
        """Describe a task that has been given its model."""
        return cls(
            metric_kinds=tuple(task.metric_kinds),
            error_name=task.error_name,
            slices_test_error=task.slices_test_error,
            has_failures=task.has_failures,
            has_own_metrics=task.has_own_metrics,
            settings=task.settings,
            facts=to_json_dict(task.facts),
        )

    def summarise(
        self, task: "Task", table: InputTable, drawings: Mapping[int, Drawing]
    ) -> tuple[dict[str, float | None], "TaskRecord"]:
        """Return the metrics of a table's inputs, and this record with their tables and the best of the drawings."""
        metrics: dict[str, float | None] = {kind.name: None for kind in self.metric_kinds}
        tables: tuple[MetricTable, ...] = ()
        if table.outcomes is not None and table.labelled.any():
            labelled = table.outcomes.without_texts().take(table.labelled)
            for name, value in task.summarise(labelled).items():
                if name not in metrics:
                    raise NncovError(
                        f"The task {task.name} gives the metric '{name}' without saying which way is better. "
                        f"Add nncov.Metric('{name}', higher_is_better=...) to its metric_kinds."
                    )
                metrics[name] = None if value is None or not np.isfinite(float(value)) else float(value)
            tables = tuple(_to_plain_values(each) for each in task.tabulate(labelled))
        return metrics, replace(self, tables=tables, drawings=keep_best_drawings(table, drawings))

    def to_tree(self) -> Tree:
        """Return the values of a `StoredTaskRecord`."""
        return {
            "metric_kinds": [[kind.name, kind.higher_is_better, kind.is_fraction] for kind in self.metric_kinds],
            "error_name": self.error_name,
            "slices_test_error": self.slices_test_error,
            "has_failures": self.has_failures,
            "has_own_metrics": self.has_own_metrics,
            "settings": self.settings,
            "facts": self.facts,
            "tables": [table.to_dict() for table in self.tables],
            "drawings": drawings_to_tree(self.drawings),
        }

    @classmethod
    def from_stored(cls, stored: StoredTaskRecord) -> "TaskRecord":
        """Rebuild a record from a file."""
        return cls(
            metric_kinds=tuple(Metric(*kind) for kind in stored.metric_kinds),
            error_name=stored.error_name,
            slices_test_error=stored.slices_test_error,
            has_failures=stored.has_failures,
            has_own_metrics=stored.has_own_metrics,
            settings=stored.settings,
            facts=stored.facts,
            tables=tuple(MetricTable(table.title, table.columns, table.rows) for table in stored.tables),
            drawings=drawings_from_stored(stored.drawings),
        )


def setting_differences(first: TaskRecord | None, second: TaskRecord | None) -> list[str]:
    """Name the options of a task in which two runs differ."""
    if first is None or second is None:
        return []
    return [
        f"{option(name)} ({first.settings.get(name, 'none')} and {second.settings.get(name, 'none')})"
        for name in {**first.settings, **second.settings}
        if first.settings.get(name) != second.settings.get(name)
    ]


def keep_best_drawings(table: InputTable, drawings: Mapping[int, Drawing]) -> dict[int, Drawing]:
    """Return the drawings that are the best examples among those of a table's inputs."""
    if table.outcomes is None:
        return {}
    rows = np.flatnonzero(np.isin(table.index, list(drawings)))
    rows = rows[choose_drawn_rows(table.failed[rows], table.outcomes.error[rows], table.hash[rows])]
    return {index: drawings[index] for index in table.index[rows].tolist()}


def drawings_to_tree(drawings: Mapping[int, Drawing]) -> list[Tree]:
    """Return the values of a `StoredDrawing` for each drawing."""
    return [{"index": index, **drawing.to_json()} for index, drawing in drawings.items()]


def drawings_from_stored(stored: list[StoredDrawing]) -> dict[int, Drawing]:
    """Rebuild drawings from a file."""
    return {drawing.index: Drawing.from_json(drawing.model_dump()) for drawing in stored}


def _to_plain_values(table: MetricTable) -> MetricTable:
    """Give a table the values that it has after it has been stored, so that a loaded run reports the same."""
    return MetricTable(**to_json_dict(table.to_dict()))
