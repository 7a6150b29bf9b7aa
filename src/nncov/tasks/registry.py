"""Finds a task by its name, or infers it from a model's first output."""

from nncov.errors import UsageError, suggest_choice
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.classification import Classification
from nncov.tasks.other import Other
from nncov.tasks.transcription import Transcription


class Undecided(Other):
    """Stands in for the task until the model has run and `infer_task` can be asked."""

    name = "auto"


TASKS: dict[str, type[Task]] = {task.name: task for task in (Undecided, Classification, Transcription, Other)}
"""All tasks by name. `infer_task` asks them in this order."""


def create_task(name: str) -> Task:
    """Return a new task of this name."""
    if name not in TASKS:
        raise UsageError(f"Unknown task '{name}'. {suggest_choice(name, TASKS)}")
    return TASKS[name]()


def infer_task(output: ModelOutput) -> Task:
    """Choose the task from the shape of the model's output and from the labels."""
    for task_class in TASKS.values():
        if task_class.matches(output):
            return task_class()
    return Other()
