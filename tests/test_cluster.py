"""A real scheduler and real worker processes, all on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
from distributed import Client, LocalCluster, get_worker

import nncov
from nncov.io import cluster
from nncov.io.cluster import ClusterConfig, connect_cluster
from tests.support.outside import ROOT
from tests.support.studying import tasks_run, timeless

JOB = {"preset": "smoke", "only": "LeNet-1", "device": "cpu"}
ALONE = {**os.environ, "OMP_NUM_THREADS": "1"}


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    """On one thread, like the workers: sums depend on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return nncov.study("correlation", tmp_path_factory.mktemp("alone"), **JOB)
    finally:
        torch.set_num_threads(threads)


@pytest.fixture
def start():
    started = []

    def process(*arguments, **variables):
        command = [sys.executable, "-m", *map(str, arguments)]
        started.append(subprocess.Popen(command, env=ALONE | variables, stderr=subprocess.DEVNULL))
        return started[-1]

    yield process
    for each in started:
        each.kill()
        each.wait()


@pytest.fixture
def scheduler(start, tmp_path):
    """Its address, its process, and a function that starts workers."""
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    file = tmp_path / "scheduler.json"
    process = start("distributed.cli.dask_scheduler", *local, "--port", 0, "--scheduler-file", file)
    address = json.loads(until(lambda: file.exists() and file.read_text().endswith("}") and file.read_text()))[
        "address"
    ]

    def workers(count, **variables):
        options = [*local, "--nthreads", 1, "--no-nanny", "--memory-limit", 0]
        made = [start("distributed.cli.dask_worker", address, *options, **variables) for _ in range(count)]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=120)
        return made

    return address, process, workers


def test_a_worker_dies_and_the_results_are_the_same(scheduler, in_process, tmp_path):
    address, _, workers = scheduler
    victim = workers(2)[0]

    def progress(stage, done, total):
        if (stage, done) == ("Tasks", 6):
            victim.send_signal(signal.SIGKILL)

    result = nncov.study("correlation", tmp_path / "out", scheduler=address, progress=progress, **JOB)
    assert victim.wait() == -signal.SIGKILL and not result.failures
    assert timeless(result.rows) == timeless(in_process.rows)


def test_a_killed_study_keeps_its_finished_tasks(start, in_process, tmp_path):
    flags = [word for key, value in JOB.items() for word in (f"--{key}", value)]
    process = start("nncov", "study", "correlation", *flags, "--out", tmp_path)
    until(lambda: len(list(tmp_path.glob("tasks/*.json"))) >= 18)
    process.kill()
    process.wait()
    finished = len(list(tmp_path.glob("tasks/*.json")))
    count, result = tasks_run("correlation", tmp_path, **JOB)
    assert 0 < count == 25 - finished
    values = ([row["value"] for row in timeless(each.rows)] for each in (result, in_process))
    assert next(values) == pytest.approx(next(values), rel=0.05, abs=0.02)


def test_measuring_by_shards_on_a_local_cluster(cli, demo, model_flags, monkeypatch):
    listening, submit, before = set(), cluster.Cluster.submit, dict(os.environ)

    def watched(self, *arguments):
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening.update(c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN)
        return submit(self, *arguments)

    monkeypatch.setattr(cluster.Cluster, "submit", watched)
    job = ["measure", *model_flags, "--train", demo / "train.npz", "--test", demo / "full.npz", "--json", "-"]
    job += ["--plugin", ROOT / "examples" / "own_criterion.py", "-c", "signs", "-c", "kmnc", "-c", "nlc", "-c", "dsc"]
    alone = json.loads(cli(*job)[1])
    sharded = json.loads(cli(*job, "--workers", 2, "--profile", "made.profile", "--out", "run.nncov")[1])
    assert [c["value"] for c in sharded["criteria"]] == pytest.approx([c["value"] for c in alone["criteria"]], rel=1e-3)
    assert all(sharded[key] == alone[key] for key in ("inputs", "accuracy", "fingerprints", "warnings"))
    assert nncov.Profile.load("made.profile").inputs == 1200 and nncov.Run.load("run.nncov").shards == ()
    assert listening == {"127.0.0.1"} and dict(os.environ) == before


def test_an_unreachable_scheduler(cli, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        code, _, err = cli("study", "depth", "--preset", "smoke", "--out", "out", "--scheduler", address)
    assert code == 1 and f"Cannot reach a Dask scheduler at {address}" in err


def test_a_worker_with_another_version(scheduler, tmp_path):
    address, _, workers = scheduler
    (tmp_path / "old" / "nncov").mkdir(parents=True)
    (tmp_path / "old" / "nncov" / "__init__.py").write_text("__version__ = '0.0.1'")
    workers(1, PYTHONPATH=os.pathsep.join([str(tmp_path / "old"), os.environ.get("PYTHONPATH", "")]))
    with pytest.raises(nncov.NncovError, match=rf"has nncov 0\.0\.1, and this is nncov {nncov.__version__}"):
        nncov.study("depth", tmp_path / "out", preset="smoke", scheduler=address)


def test_unshared_storage_no_workers_and_a_lost_scheduler(scheduler, tmp_path, monkeypatch):
    address, process, workers = scheduler
    monkeypatch.setattr(cluster, "IDLE_SECONDS", 0.5)
    with (
        connect_cluster(ClusterConfig(scheduler=address)) as own,
        pytest.raises(nncov.NncovError, match="has had no worker"),
    ):
        list(own.finished([own.submit(os.getpid)], lambda: None))
    workers(1)
    with (
        pytest.raises(nncov.NncovError, match="cannot see"),
        connect_cluster(ClusterConfig(scheduler=address), [tmp_path / "no"]),
    ):
        pass
    with (
        connect_cluster(ClusterConfig(scheduler=address)) as own,
        pytest.raises(nncov.NncovError, match="scheduler was lost"),
    ):
        futures = [own.submit(lambda: time.sleep(60))]
        process.kill()
        list(own.finished(futures, lambda: None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "from 1"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "Give one"),
        ({"workers": 2, "criteria": "cc:radius=1"}, "cannot be merged"),
        ({"workers": 2, "test": iter([])}, "run out"),
        ({"workers": 2, "resume": True, "out": "run.nncov"}, "one process"),
    ],
)
def test_refusals(digits, options, message):
    with pytest.raises(nncov.UsageError, match=message):
        nncov.measure(**{"model": digits[0], "test": digits[2], **options})


def test_the_default_needs_no_dask():
    code = "import sys, nncov; nncov.study, nncov.measure; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_earliest_job_goes_first_even_among_many_that_need_nothing():
    """As when a study is resumed. Dask holds such jobs back for as long as it has others."""

    def job(*_):
        time.sleep(0.05)
        return time.monotonic()

    with connect_cluster(ClusterConfig(workers=1)) as pool:
        futures = [pool.submit(partial(time.sleep, 1)), *(pool.submit(job) for _ in range(8))]
        for _ in range(8):
            futures.append(pool.submit(job, [futures[0]]))
        ends = dict(pool.finished(futures, lambda: None))
    assert sorted(range(1, 17), key=ends.get) == list(range(1, 17))


def test_a_worker_that_joins_late_takes_a_share():
    def job():
        time.sleep(0.5)
        return get_worker().name

    settings = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **settings) as local,
        connect_cluster(ClusterConfig(scheduler=local.scheduler_address)) as pool,
    ):
        futures = [pool.submit(job) for _ in range(12)]
        until(futures[0].done)
        local.scale(2)
        assert len({name for _, name in pool.finished(futures, lambda: None)}) == 2


def test_local_workers_need_no_guard_in_the_script(tmp_path):
    (tmp_path / "script.py").write_text(
        "from nncov.io.cluster import ClusterConfig, connect_cluster\n"
        "class Job:\n"
        "    def __call__(self):\n"
        "        return self\n"
        "with connect_cluster(ClusterConfig(workers=1)) as cluster:\n"
        "    print(type(cluster.submit(Job()).result()) is Job)\n"
    )
    finished = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert finished.stdout == "True\n", finished.stderr


@pytest.mark.parametrize("name", ["nncov code", "torch"])
def test_a_worker_with_the_same_version_and_other_code(name, tmp_path):
    required = {**cluster.describe_installation(), name: "other"}
    with pytest.raises(nncov.NncovError, match=f"this is {name} other"):
        cluster._run_on_worker(required, tmp_path, [], str, print)
