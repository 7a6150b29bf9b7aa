"""Finds a task by its name, or infers it from a model's first output."""

import copy
from typing import Any

from nncov.config.options import ModelOptions, TaskOptions
from nncov.errors import UsageError, option, suggest_choice
from nncov.io.user_code import call_factory, load_object, names_user_code
from nncov.tasks.base import ModelOutput, Task
from nncov.tasks.classification import Classification
from nncov.tasks.detection import Detection
from nncov.tasks.generation import TextGeneration
from nncov.tasks.multilabel import Multilabel
from nncov.tasks.other import Other
from nncov.tasks.outcomes import Metric
from nncov.tasks.regression import Regression
from nncov.tasks.segmentation import Segmentation
from nncov.tasks.tokens import Tokens
from nncov.tasks.transcription import Transcription


class Undecided(Other):
    """Stands in for the task until the model has run and `infer_task` can be asked."""

    name = "auto"


TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (
        Undecided,
        Classification,
        Multilabel,
        Regression,
        Detection,
        Segmentation,
        TextGeneration,
        Tokens,
        Transcription,
        Other,
    )
}
"""All tasks by name. `infer_task` asks them in this order."""


def create_task(choice: Any) -> Task:
    """Return a new task from its name, from "file.py:Name", or from a user's subclass of `Task` or an instance."""
    if isinstance(choice, str):
        if choice in TASKS:
            return TASKS[choice]()
        if not names_user_code(choice, TASKS):
            raise UsageError(f"Unknown task '{choice}'. {suggest_choice(choice, TASKS)}")
        choice = load_object(choice)
    task: Task
    if isinstance(choice, Task):
        task = copy.copy(choice)
        Task.__init__(task)  # The user may give one instance to several calls.
    elif isinstance(choice, type) and issubclass(choice, Task):
        task = call_factory(choice.__name__, choice)
        if not hasattr(task, "facts"):  # The user's constructor need not call that of the base class.
            Task.__init__(task)
    else:
        name = getattr(choice, "__name__", f"this {type(choice).__name__}")
        raise UsageError(
            f"{option('task')} takes the name of a task or a subclass of nncov.Task, and {name} is neither."
        )
    task.name = _name_of(type(task))
    return task


def find_task_class(name: str) -> type[Task] | None:
    """Return the task that a stored run names, if it is built in or the user's code has been imported already."""
    classes = [Task]
    for task_class in classes:
        classes += task_class.__subclasses__()
    return TASKS.get(name) or next((each for each in reversed(classes) if _name_of(each) == name), None)


def possible_metrics(options: ModelOptions) -> list[Metric] | None:
    """Return the metrics of the chosen task, or those of all built-in tasks if the model has yet to decide it.

    Return None if the user has given an option of a task, since that may change the task's metrics.
    """
    if any(getattr(options, name) is not None for name in TaskOptions.model_fields):
        return None
    tasks = TASKS.values() if options.task == "auto" else [create_task(options.task)]
    return [metric for task in tasks for metric in task.metric_kinds]


def built_in_name(task: Task) -> str:
    """Return the name of the built-in task that this one is or extends, or else its own name."""
    return next(
        (each.name for each in type(task).__mro__ if each in TASKS.values() and issubclass(each, Task)), task.name
    )


def infer_task(output: ModelOutput, may_classify: bool = True) -> Task:
    """Choose the task from the shape of the model's output and from the labels."""
    for task_class in TASKS.values():
        if (may_classify or task_class is not Classification) and task_class.matches(output):
            return task_class()
    return Other()


def _name_of(task_class: type[Task]) -> str:
    """Return a class's own name for its task. A user's class never takes the name of a built-in one."""
    name: str = vars(task_class).get("name", task_class.__name__)
    return name if TASKS.get(name, task_class) is task_class else task_class.__name__
