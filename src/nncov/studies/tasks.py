"""Runs what is not done yet. A task that fails is recorded, and the rest go on."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from nncov.errors import NncovError, cause
from nncov.runs.options import Progress
from nncov.studies.folder import StudyFolder
from nncov.studies.identity import digest, identity

Record = dict[str, Any]
"""A task's `name` and `seconds`, with its `result` or its `error`."""


@dataclass(frozen=True, eq=False)
class Task:
    """`function(workplace, **arguments)` returns plain values. Another task among the arguments stands for its file."""

    name: str
    function: Callable[..., Mapping[str, Any]]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    suffix: str = ""
    """Of the file that it makes, if any."""

    @property
    def needs(self) -> list["Task"]:
        return [value for value in self.arguments.values() if isinstance(value, Task)]

    @cached_property
    def key(self) -> str:
        given = {key: value.key if isinstance(value, Task) else value for key, value in self.arguments.items()}
        return digest([self.function.__name__, identity(given)])


@dataclass(frozen=True)
class Workplace:
    """What a task may use that does not change its result."""

    file: Path
    device: Any
    progress: Progress | None


def run_tasks(tasks: Sequence[Task], folder: StudyFolder, device: Any, progress: Progress | None) -> dict[Task, Record]:
    """A record for each task. Those that failed before are tried again."""
    records = {task: record for task in tasks if "result" in (record := folder.record(task.key))}
    waiting = list({t.key: t for task in tasks if task not in records for t in _to_do(task, folder)}.values())
    fresh: dict[str, Record] = {}
    for done, task in enumerate(waiting):
        if progress:
            progress("Tasks", done, len(waiting))
        failed = [need.name for need in task.needs if "error" in fresh.get(need.key, {})]
        record = {"error": f"It needs '{failed[0]}', which failed."} if failed else _run(task, folder, device, progress)
        fresh[task.key] = {"name": task.name, **record}
        folder.keep(task.key, fresh[task.key])
    ended = {task: fresh[task.key] for task in (*waiting, *tasks) if task.key in fresh}
    return {**ended, **records}


def _to_do(task: Task, folder: StudyFolder) -> Iterator[Task]:
    """The task, after whatever it needs whose file is not there."""
    for need in task.needs:
        if "result" not in folder.record(need.key) or not folder.file(need.key, need.suffix).exists():
            yield from _to_do(need, folder)
    yield task


def _run(task: Task, folder: StudyFolder, device: Any, progress: Progress | None) -> Record:
    given = {k: folder.file(v.key, v.suffix) if isinstance(v, Task) else v for k, v in task.arguments.items()}
    start = time.perf_counter()
    try:
        record = {"result": task.function(Workplace(folder.file(task.key, task.suffix), device, progress), **given)}
    except Exception as error:
        said = str(error) if isinstance(error, NncovError) else f"{type(error).__name__}: {cause(error)}."
        return {"error": said, "seconds": time.perf_counter() - start}
    return {**record, "seconds": time.perf_counter() - start}
