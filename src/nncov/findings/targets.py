"""Makes, moves, compares and stores targets. A target is what a task wants every mutant of a seed to keep."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.judging import report_task_errors
from nncov.data.mutators.geometry import Motion
from nncov.errors import NncovError
from nncov.findings.rows import Rows, are_finite
from nncov.tasks.base import Task
from nncov.tasks.fuzzing import Change


def make_targets(task: Task, labels: Sequence[Any], outputs: Rows) -> list[Any]:
    """Return the target of each input, or None where the task makes none or the output is not finite."""
    rows = zip(labels, outputs, are_finite(outputs), strict=True)
    with report_task_errors(task):
        return [task.fuzz_target(label, output) if is_finite else None for label, output, is_finite in rows]


def predicted_targets(task: Task, outputs: Rows) -> list[Any]:
    """Return each output's own prediction as a target."""
    no_labels = [None] * len(outputs)
    return make_targets(task, no_labels, outputs) if task.can_compare else no_labels


def move_targets(task: Task, targets: Sequence[Any], motions: Iterable[Motion | None]) -> list[Any]:
    """Return each target as it is after its image has been moved."""
    with report_task_errors(task):
        return [
            target if target is None or motion is None else task.move_label(target, motion)
            for target, motion in zip(targets, motions, strict=True)
        ]


def compare_outputs(task: Task, targets: Sequence[Any], outputs: Rows) -> list[Change]:
    """Ask the task how each output departs from its target. It is not asked without a target, or about NaN."""
    rows = zip(targets, outputs, are_finite(outputs), strict=True)
    with report_task_errors(task):
        return [
            task.compare(target, output) if target is not None and is_finite else Change()
            for target, output, is_finite in rows
        ]


def target_to_stored(target: Any) -> Any:
    """Return a target as JSON values and arrays, in which each tensor, tuple and dict is marked as such."""
    if isinstance(target, Tensor):
        return {"tensor": target.detach().cpu().numpy()}
    if isinstance(target, Mapping):
        return {"dict": [[target_to_stored(key), target_to_stored(value)] for key, value in target.items()]}
    if isinstance(target, list | tuple):
        items = [target_to_stored(item) for item in target]
        return items if isinstance(target, list) else {"tuple": items}
    if isinstance(target, np.generic):
        return target.item()
    is_array_of_numbers = isinstance(target, np.ndarray) and target.dtype.kind in "biuf"
    if target is None or is_array_of_numbers or isinstance(target, str | int | float):
        return target
    raise NncovError(
        f"The task's `fuzz_target` gave a {type(target).__name__}, which cannot be stored with the findings. "
        "Use dicts, lists, tuples, texts, numbers, and arrays or tensors of numbers."
    )


def target_from_stored(stored: Any) -> Any:
    """Undo `target_to_stored`."""
    if isinstance(stored, list):
        return [target_from_stored(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "tensor" in stored:
        return torch.tensor(stored["tensor"])
    if "tuple" in stored:
        return tuple(target_from_stored(stored["tuple"]))
    return dict(target_from_stored(stored["dict"]))
