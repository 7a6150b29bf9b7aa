"""Defines a study's unit of work, the job, identifies it by its inputs, and runs jobs in this process or on Dask.

Users, and the files in a study folder, call a job a "task". A job that fails is recorded, and the rest go on.

Inputs are identified by their content, so that a moved file is the same input and an edited one is not. Stored results
are found by these hashes. Changing how anything is hashed makes finished studies run again.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from nncov.config.options import Progress
from nncov.errors import NncovError, UsageError, describe_error
from nncov.io.cluster import ClusterConfig, WorkerDied, connect_cluster
from nncov.io.files import file_hash
from nncov.io.storage import checksum
from nncov.models.model import Model
from nncov.models.weights import split_weights_name
from nncov.models.wrappers import fingerprint
from nncov.results import to_json_dict, warnings_to_json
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


def replace_with_hashes(value: Any) -> Any:
    """Convert a value to plain JSON, with a hash of the content in place of each file, array and model."""
    if isinstance(value, Mapping):
        return {str(key): replace_with_hashes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_with_hashes(item) for item in value]
    if isinstance(value, str) and ".py:" in value:
        file, _, name = value.rpartition(":")
        return [_hash_path(Path(file)), name]
    if isinstance(value, Path):
        file_path, key = split_weights_name(value)
        return _hash_path(value) if key is None else [_hash_path(file_path), key]
    if isinstance(value, Model):
        return replace_with_hashes([value.module, [value.mean, value.std, value.image_size]])
    if isinstance(value, nn.Module):
        return fingerprint(value)
    if isinstance(value, Tensor):
        return checksum({"": value.detach().cpu().numpy()})
    if isinstance(value, np.ndarray):
        return checksum({"": value})
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"A study cannot tell whether a {type(value).__name__} has changed. Give a path or arrays.")


def hash_json(value: Any) -> str:
    """Hash plain JSON values, whatever the order of their keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def forget_folder_hashes() -> None:
    """Make the next hash of each folder look at its files again."""
    _hash_folder.cache_clear()


def _hash_path(path: Path) -> str:
    if path.is_dir():
        return _hash_folder(path.resolve())
    if not path.exists():
        raise NncovError(f"{path} does not exist. Check the path.")
    status = path.stat()
    return _hash_file(path.resolve(), status.st_mtime_ns, status.st_size)


# Hundreds of jobs may name one folder of images.
@lru_cache(maxsize=64)
def _hash_folder(folder: Path) -> str:
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return hash_json({path.relative_to(folder).as_posix(): _hash_path(path) for path in files})


@lru_cache(maxsize=2**16)
def _hash_file(path: Path, modified_ns: int, size: int) -> str:
    """Hash a file. The time and the size serve only to miss the cache once the file has changed."""
    return file_hash(path)
