"""Has the task judge each batch while its outputs are at hand, so that masks, boxes and clips need not be kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nncov.data.batch import Batch
from nncov.data.targets import hash_targets
from nncov.errors import NncovError, describe_error
from nncov.tasks.base import Task
from nncov.tasks.drawings import Drawing, choose_drawn_rows
from nncov.tasks.outcomes import Outcomes


@dataclass(frozen=True, eq=False)
class Judgement:
    """This is what a task made of some inputs."""

    outcomes: Outcomes
    drawings: dict[int, Drawing]
    """The drawings of the inputs that a report may show, by index."""


class Judge:
    """Judges the batches of one data set, and draws the inputs that are among the best examples so far."""

    def __init__(self, keeps_samples: bool) -> None:
        self._keeps_samples = keeps_samples
        self._drawn = [np.zeros(0, bool), np.zeros(0), np.zeros(0, np.uint64)]
        """For the inputs that were drawn and are still among the best: whether each failed, its error and its hash."""

    def judge(self, task: Task, batch: Batch, outputs: Any, hashes: np.ndarray) -> Judgement:
        """Judge a batch, of which `outputs` is what the task decoded and `hashes` are the content hashes."""
        with report_task_errors(task):
            labels = task.read_labels(batch)
            outcomes = replace(task.judge_batch(outputs, labels), label_keys=hash_targets(batch.targets, len(batch)))
            if not self._keeps_samples:
                return Judgement(outcomes.without_texts(), {})
            drawings = {}
            for row in self._new_rows(outcomes, hashes):
                drawing = task.draw(batch.take([row]), outputs[row], labels[row])
                if drawing is not None:
                    drawings[int(batch.indices[row])] = drawing
        return Judgement(outcomes, drawings)

    def _new_rows(self, outcomes: Outcomes, hashes: np.ndarray) -> list[int]:
        """Return the rows of a batch that are better examples than some of those drawn before."""
        earlier = len(self._drawn[0])
        columns = [
            np.concatenate(pair) for pair in zip(self._drawn, (outcomes.failed, outcomes.error, hashes), strict=True)
        ]
        rows = choose_drawn_rows(*columns)
        self._drawn = [column[rows] for column in columns]
        return [row - earlier for row in rows.tolist() if row >= earlier]


@contextmanager
def report_task_errors(task: Task) -> Iterator[None]:
    """Turn an error in a user's task into one that names the task."""
    try:
        yield
    except (NncovError, MemoryError):
        raise
    except Exception as error:
        if type(task).__module__.startswith("nncov."):
            raise
        raise NncovError(
            f"The task {task.name} failed: {type(error).__name__}: {describe_error(error)}. Check its code."
        ) from error
