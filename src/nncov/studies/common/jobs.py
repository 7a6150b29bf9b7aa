"""Defines a study's unit of work, the job, and runs jobs in this process or on Dask.

Users, and the files in a study folder, call a job a "task". A job that fails is recorded, and the rest go on.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from nncov.config.options import Progress
from nncov.errors import NncovError, describe_error
from nncov.io.cluster import ClusterConfig, WorkerDied, connect_cluster
from nncov.results import to_json_dict, warnings_to_json
from nncov.studies.common.content_hashes import hash_json, replace_with_hashes
from nncov.studies.common.folder import MANIFEST_NAME, JobRecord, Row, StudyFolder

JobResult = dict[str, Any]


@dataclass(frozen=True)
class JobContext:
    """This is all that a job's function is given. Each dependency has been replaced by the path of its file."""

    setup: Mapping[str, Any]
    settings: Mapping[str, Any]
    output_path: Path
    """Where the job writes its file, if it makes one."""
    device: Any
    progress: Progress | None


@dataclass(frozen=True)
class JobKind:
    """A kind of job is a function, with the name under which its results are stored."""

    stored_name: str
    """This is hashed into each job's key, so changing it makes finished studies run again."""
    function: Callable[[JobContext], JobResult]
    file_suffix: str = ""
    """The suffix of the file that the job makes, if it makes one."""


@dataclass(frozen=True, eq=False)
class Job:
    """A job is one call of a function, whose result is stored under a hash of its inputs.

    The keys of `setup` and `settings` are hashed along with their values, so they are part of the stored format.
    A value that is another job makes this one depend on that job's file.
    """

    name: str
    kind: JobKind
    setup: Mapping[str, Any]
    """The model and its data, as the options of nncov's functions."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else decides the result."""
    row_labels: Mapping[str, Any] = field(default_factory=dict)
    """The first columns of each of the job's rows. They are no part of its key."""

    @property
    def dependencies(self) -> list["Job"]:
        return [value for value in (*self.setup.values(), *self.settings.values()) if isinstance(value, Job)]

    @cached_property
    def key(self) -> str:
        inputs = _replace_jobs({**self.setup, **self.settings}, lambda job: job.key)
        return hash_json([self.kind.stored_name, replace_with_hashes(inputs)])


def rows_result(rows: Iterable[Row], warnings: Iterable[str] = ()) -> JobResult:
    """Return the result of a job that adds rows to the study's table."""
    return {"rows": list(rows), **warnings_to_json(warnings)}


def find_pending_jobs(jobs: Sequence[Job], folder: StudyFolder) -> list[Job]:
    """Return the jobs without a result, each preceded by those of its dependencies whose files are missing."""
    pending: dict[str, Job] = {}

    def add(job: Job) -> None:
        for dependency in job.dependencies:
            if not _is_complete(dependency, folder):
                add(dependency)
        pending[job.key] = job

    for job in jobs:
        if folder.read_record(job.key).result is None:
            add(job)
    return list(pending.values())


def run_jobs(
    jobs: Sequence[Job], folder: StudyFolder, device: Any, progress: Progress | None, cluster: ClusterConfig
) -> Iterator[tuple[Job, JobRecord]]:
    """Run jobs, and yield each as it ends. Its record is in the folder by then."""
    if not jobs:
        return
    report = progress or (lambda *_: None)
    report("Tasks", 0, len(jobs))
    if cluster:
        finished = _run_on_dask(jobs, folder, device, report, cluster)
    else:
        finished = _run_in_process(jobs, folder, device, progress)
    for count, (job, record) in enumerate(finished, 1):
        report("Tasks", count, len(jobs))
        yield job, record


def _run_in_process(
    jobs: Sequence[Job], folder: StudyFolder, device: Any, progress: Progress | None
) -> Iterator[tuple[Job, JobRecord]]:
    records: dict[str, JobRecord] = {}
    for job in jobs:
        records[job.key] = _run_and_record(job, folder, device, progress, *_select_dependencies(job, records))
        yield job, records[job.key]


def _run_on_dask(
    jobs: Sequence[Job], folder: StudyFolder, device: Any, report: Progress, config: ClusterConfig
) -> Iterator[tuple[Job, JobRecord]]:
    with connect_cluster(config, [folder.path / MANIFEST_NAME]) as cluster:
        futures: dict[str, Any] = {}
        for job in jobs:
            call = partial(_run_and_record, job, folder, device, None)
            futures[job.key] = cluster.submit(call, _select_dependencies(job, futures))
        for index, record in cluster.finished(list(futures.values()), lambda: report("No workers yet", 0, None)):
            job = jobs[index]
            if isinstance(record, WorkerDied):
                record = JobRecord(name=job.name, error=str(record))
                folder.write_record(job.key, record)
            yield job, record


def _select_dependencies(job: Job, by_key: Mapping[str, Any]) -> list[Any]:
    """Return the records or futures of a job's dependencies. Those that finished in an earlier run have none."""
    return [by_key[dependency.key] for dependency in job.dependencies if dependency.key in by_key]


def _is_complete(job: Job, folder: StudyFolder) -> bool:
    """Return whether the folder holds both the job's result and its file."""
    suffix = job.kind.file_suffix
    has_file = not suffix or folder.file_path(job.key, suffix).exists()
    return has_file and folder.read_record(job.key).result is not None


def _run_and_record(
    job: Job, folder: StudyFolder, device: Any, progress: Progress | None, *dependency_records: JobRecord
) -> JobRecord:
    # Dask runs a job again when the worker that holds its result dies.
    if _is_complete(job, folder):
        return folder.read_record(job.key)
    failed_names = [record.name for record in dependency_records if record.error is not None]
    if failed_names:
        record = JobRecord(name=job.name, error=f"It needs '{failed_names[0]}', which failed.")
    else:
        record = _call_function(job, folder, device, progress)
    folder.write_record(job.key, record)
    return record


def _call_function(job: Job, folder: StudyFolder, device: Any, progress: Progress | None) -> JobRecord:
    """Call a job's function, and return its result or its error. Only a full disk ends the study."""

    def path_of(producer: Job) -> Path:
        return folder.file_path(producer.key, producer.kind.file_suffix)

    setup = _replace_jobs(job.setup, path_of)
    settings = _replace_jobs(job.settings, path_of)
    record = JobRecord(name=job.name)
    start = time.perf_counter()
    try:
        record.result = to_json_dict(job.kind.function(JobContext(setup, settings, path_of(job), device, progress)))
    except Exception as error:
        if _is_disk_full(error):  # Every later job would fail too, and only after doing its work.
            raise NncovError(f"{error} The finished tasks are kept: make room, and run again.") from error
        if isinstance(error, NncovError):
            record.error = str(error)
        else:
            record.error = f"{type(error).__name__}: {describe_error(error)}."
    record.seconds = time.perf_counter() - start
    return record


def _replace_jobs(values: Mapping[str, Any], replacement: Callable[[Job], Any]) -> dict[str, Any]:
    return {key: replacement(value) if isinstance(value, Job) else value for key, value in values.items()}


def _is_disk_full(error: BaseException) -> bool:
    """Look for the system's own words, because safetensors and torch raise errors that have no `errno`."""
    return any(words in str(error).lower() for words in ("no space left", "quota exceeded", "file too large"))
