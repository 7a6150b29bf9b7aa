"""Runs jobs on Dask, which does all the scheduling. Nothing else in nncov imports Dask."""

import contextlib
import importlib.metadata
import logging
import os
import pkgutil
import queue
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash

from nncov.errors import (
    NncovError,
    OptionFormatter,
    UsageError,
    current_option_formatter,
    describe_error,
    format_list,
    option,
    use_option_formatter,
)
from nncov.io.user_code import import_extra
from nncov.version import __version__

MAX_WORKERS = 1024
CONNECT_SECONDS = 5
# A batch system may take a while to start workers, or to replace them.
IDLE_SECONDS = 3600.0
_POLL_SECONDS = 1.0
# Jobs share torch's random state and the working folder, so a process runs one at a time.
_JOB_LOCK = threading.Lock()
_LOCAL_SETTINGS = {
    # A daemon may not have children, and a user's DataLoader may want some.
    "distributed.worker.daemon": False,
    # These feed a dashboard that is not there, from the cores that the jobs need.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


class WorkerDied(NncovError):
    """A job took down every worker that tried it."""


@dataclass(frozen=True)
class ClusterConfig:
    """This says where jobs run: on new local `workers`, or on a `scheduler`. It is false if neither was given."""

    workers: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise UsageError(
                f"{option('workers')} starts a cluster here, and {option('scheduler')} uses one that exists. Give one."
            )
        if self.workers is not None and not 1 <= self.workers <= MAX_WORKERS:
            raise UsageError(f"{option('workers')} must be from 1 to {MAX_WORKERS:,}, not {self.workers}.")

    def __bool__(self) -> bool:
        return self.workers is not None or self.scheduler is not None


class Cluster:
    """Submits jobs to a Dask client and collects their results. `connect_cluster` makes one."""

    def __init__(self, client: Any, shared: Sequence[Path]) -> None:
        self._client = client
        self._name = secrets.token_hex(4)
        self._shared = [path.absolute() for path in shared]
        self._submitted = 0

    @property
    def size(self) -> int:
        """The number of workers at this moment."""
        return len(self._client.nthreads())

    def check(self) -> None:
        """Check that the present workers have this very nncov and this version of torch, and can see the shared paths.

        Workers that join later check themselves before each job.
        """
        # The call is built from the standard library, so that a worker with any nncov, or none, can answer.
        versions = self._client.run(partial(pkgutil.resolve_name, "nncov:__version__"), on_error="return")
        for address, version in versions.items():
            _check_version(address, version if isinstance(version, str) else None, __version__)
        for address, installation in self._client.run(describe_installation, on_error="return").items():
            _check_installation(
                address, installation if isinstance(installation, dict) else {}, describe_installation()
            )
        for path in self._shared:
            answers = self._client.run(partial(os.path.exists, path), on_error="return")
            without_access = [address for address, exists in answers.items() if exists is not True]
            if without_access:
                raise _unshared_path_error(format_list(without_access, 2), path)

    def submit(self, job: Callable[..., Any], needs: Sequence[Any] = ()) -> Any:
        """Return a future of `job`, which is called with the results of the futures in `needs`.

        Of the jobs that can run, the one that was submitted first goes first.
        """
        self._submitted += 1
        call = partial(
            _run_on_worker, describe_installation(), Path.cwd(), self._shared, current_option_formatter(), job
        )
        # A tuple puts each job in a group of its own. Dask would queue a large group, behind jobs of any priority.
        key = f"nncov-{self._name}-{self._submitted}", 0
        return self._client.submit(call, *needs, key=key, priority=-self._submitted)

    def finished(self, futures: Sequence[Any], waiting: Callable[[], None]) -> Iterator[tuple[int, Any]]:
        """Yield each future's position and result as it ends. A `WorkerDied` is yielded as a result, not raised.

        `waiting` is called about once a second while the scheduler has no workers.
        """
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()

        def note_end(position: int, _future: Any) -> None:
            ended.put(position)

        for position, future in enumerate(futures):
            future.add_done_callback(partial(note_end, position))
        for _ in futures:
            position = self._wait_for_next(ended, waiting)
            yield position, self._result(futures[position])

    def _wait_for_next(self, ended: "queue.SimpleQueue[int]", waiting: Callable[[], None]) -> int:
        deadline = time.monotonic() + IDLE_SECONDS
        while True:
            with contextlib.suppress(queue.Empty):
                return ended.get(timeout=_POLL_SECONDS)
            try:
                workers = self.size
            except Exception as error:
                raise _lost_scheduler_error(error) from error
            if workers:
                deadline = time.monotonic() + IDLE_SECONDS
            elif time.monotonic() > deadline:
                raise NncovError(f"The scheduler has had no worker for {IDLE_SECONDS:g} s. Start some, and run again.")
            else:
                waiting()

    def _result(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker:
            return WorkerDied("Every worker that took it died, perhaps because memory ran out. See their logs.")
        except (CancelledError, OSError) as error:
            raise _lost_scheduler_error(error) from error


@contextlib.contextmanager
def connect_cluster(config: ClusterConfig, shared: Sequence[Path] = ()) -> Iterator[Cluster]:
    """Start or connect to a cluster for the length of the block. The workers must be able to see the `shared` paths."""
    distributed = import_extra("distributed", "cluster")
    dask = import_extra("dask", "cluster")
    with contextlib.ExitStack() as stack:
        address = config.scheduler
        if config.workers is not None:
            stack.enter_context(dask.config.set(_LOCAL_SETTINGS))
            stack.enter_context(_hide_main_module())  # This lasts, because Dask replaces a worker that dies.
            address = stack.enter_context(_start_local_cluster(distributed, dask, config.workers)).scheduler_address
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise NncovError(
                f"Cannot reach a Dask scheduler at {address} ({describe_error(error)}). "
                "Check the address, and that it runs."
            ) from error
        stack.callback(client.close, CONNECT_SECONDS)
        cluster = Cluster(client, shared)
        cluster.check()
        yield cluster


def _start_local_cluster(distributed: Any, dask: Any, workers: int) -> Any:
    """Start workers on this machine that share its cores and listen only on the loopback address."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // workers))
    environment = dict(os.environ)
    settings = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
    try:
        # Dask's own settings would give each worker one thread, and an allocator that returns memory at once.
        with dask.config.set({"distributed.nanny.pre-spawn-environ": {**settings, "PYTHONHASHSEED": "0"}}):
            return distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
    finally:
        for key in os.environ.keys() - environment.keys():  # Dask sets them in this process too.
            del os.environ[key]
        os.environ.update(environment)


def _run_on_worker(
    installation: dict[str, str],
    folder: Path,
    shared: Sequence[Path],
    formatter: OptionFormatter,
    job: Callable[..., Any],
    *needs: Any,
) -> Any:
    """Run a job in the caller's working folder, with messages that name options as the caller would."""
    _check_installation("that took a task", describe_installation(), installation)
    for path in shared:
        if not path.exists():
            raise _unshared_path_error("that took a task", path)
    with _JOB_LOCK, use_option_formatter(formatter):
        if folder.is_dir():
            os.chdir(folder)  # Relative paths start from where the command was given.
        return job(*needs)


def _check_version(worker: str, installed: str | None, required: str) -> None:
    if installed != required:
        package = f"nncov {installed}" if installed else "no nncov"
        raise NncovError(f"The worker {worker} has {package}, and this is nncov {required}. Install the same on all.")


@cache
def describe_installation() -> dict[str, str]:
    """Return what must be the same on every worker. Two checkouts of nncov may differ and have one version."""
    package = Path(__file__).parents[1]
    digest = xxhash.xxh3_64()
    for name in sorted(file.relative_to(package).as_posix() for file in package.rglob("*.py")):
        digest.update(name.encode() + (package / name).read_bytes().replace(b"\r\n", b"\n"))
    # The builds of one torch for the CPU and for CUDA may work together.
    torch_version = importlib.metadata.version("torch").partition("+")[0]
    return {"nncov": __version__, "nncov code": digest.hexdigest()[:8], "torch": torch_version}


def _check_installation(worker: str, installed: dict[str, str], required: dict[str, str]) -> None:
    if not installed:
        raise NncovError(f"The worker {worker} has another build of nncov {__version__}. Install the same on all.")
    for name, version in required.items():
        if installed.get(name) != version:
            raise NncovError(
                f"The worker {worker} has {name} {installed.get(name)}, and this is {name} {version}. "
                "Install the same on all."
            )


@contextlib.contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep new processes from running the caller's script, which would start workers again if it has no guard.

    What a job uses from that script is pickled by value, so workers do not need it.
    """
    attributes = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: attributes[name] for name in ("__file__", "__spec__") if name in attributes}
    attributes.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        attributes.update(hidden)


def _unshared_path_error(worker: str, path: Path) -> NncovError:
    return NncovError(f"The worker {worker} cannot see {path}. Put it on storage that all share, under one path.")


def _lost_scheduler_error(error: BaseException) -> NncovError:
    return NncovError(
        f"The scheduler was lost ({describe_error(error)}). Start it again; a study keeps its finished tasks."
    )
