"""Runs what is not done yet, here or on Dask. A task that fails is recorded, and the rest go on."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nncov.config.options import Progress
from nncov.errors import NncovError, describe_error
from nncov.io.cluster import ClusterConfig, WorkerDied, connect_cluster
from nncov.results import to_json_dict
from nncov.studies.folder import MANIFEST, StudyFolder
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
    about: Mapping[str, Any] = field(default_factory=dict)
    """The first columns of each of its rows. They are no part of its key."""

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


def outstanding(tasks: Sequence[Task], folder: StudyFolder) -> list[Task]:
    """Those without a result, each after whatever it needs whose file is not there."""
    unfinished = [task for task in tasks if "result" not in folder.record(task.key)]
    return list({each.key: each for task in unfinished for each in _with_needs(task, folder)}.values())


def run_tasks(
    tasks: Sequence[Task], folder: StudyFolder, device: Any, progress: Progress | None, where: ClusterConfig
) -> Iterator[tuple[Task, Record]]:
    """Each task as it ends. Its record is in the folder by then."""
    report = progress or (lambda *_: None)
    if not tasks:
        return
    report("Tasks", 0, len(tasks))
    ending = _on_dask(tasks, folder, device, report, where) if where else _here(tasks, folder, device, progress)
    for done, ended in enumerate(ending, 1):
        report("Tasks", done, len(tasks))
        yield ended


def _here(
    tasks: Sequence[Task], folder: StudyFolder, device: Any, progress: Progress | None
) -> Iterator[tuple[Task, Record]]:
    records: dict[str, Record] = {}
    for task in tasks:
        records[task.key] = _perform(task, folder, device, progress, *_of_needs(task, records))
        yield task, records[task.key]


def _on_dask(
    tasks: Sequence[Task], folder: StudyFolder, device: Any, report: Progress, where: ClusterConfig
) -> Iterator[tuple[Task, Record]]:
    with connect_cluster(where, [folder.path / MANIFEST]) as cluster:
        futures: dict[str, Any] = {}
        for task in tasks:
            futures[task.key] = cluster.submit(partial(_perform, task, folder, device, None), _of_needs(task, futures))
        for at, record in cluster.finished(list(futures.values()), lambda: report("No workers yet", 0, None)):
            if isinstance(record, WorkerDied):
                folder.keep(tasks[at].key, record := {"name": tasks[at].name, "error": str(record)})
            yield tasks[at], record


def _of_needs(task: Task, known: Mapping[str, Any]) -> list[Any]:
    return [known[need.key] for need in task.needs if need.key in known]


def _with_needs(task: Task, folder: StudyFolder) -> Iterator[Task]:
    for need in task.needs:
        if not _whole(need, folder):
            yield from _with_needs(need, folder)
    yield task


def _whole(task: Task, folder: StudyFolder) -> bool:
    return "result" in folder.record(task.key) and (not task.suffix or folder.file(task.key, task.suffix).exists())


def _perform(task: Task, folder: StudyFolder, device: Any, progress: Progress | None, *needed: Record) -> Record:
    # Dask runs a task again when the worker that holds its result dies.
    if _whole(task, folder):
        return folder.record(task.key)
    failed = [record["name"] for record in needed if "error" in record]
    outcome = {"error": f"It needs '{failed[0]}', which failed."} if failed else _run(task, folder, device, progress)
    record = to_json_dict({"name": task.name, **outcome})
    folder.keep(task.key, record)
    return record


def _run(task: Task, folder: StudyFolder, device: Any, progress: Progress | None) -> Record:
    given = {k: folder.file(v.key, v.suffix) if isinstance(v, Task) else v for k, v in task.arguments.items()}
    start, record = time.perf_counter(), Record()
    try:
        record["result"] = task.function(Workplace(folder.file(task.key, task.suffix), device, progress), **given)
    except Exception as error:
        if _is_disk_full(error):
            raise NncovError(f"{error} The finished tasks are kept: make room, and run again.") from error
        record["error"] = (
            str(error) if isinstance(error, NncovError) else f"{type(error).__name__}: {describe_error(error)}."
        )
    return {**record, "seconds": time.perf_counter() - start}


def _is_disk_full(error: BaseException) -> bool:
    """Every later task would fail too, and only after its work."""
    return any(words in str(error).lower() for words in ("no space left", "quota exceeded", "file too large"))
