"""Two writers never share an output."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nncov

DATA = (torch.rand(4, 1, 4, 4), torch.zeros(4, dtype=torch.long))
HOLDER = """
import sys
from nncov.io.locks import lock_outputs, lock_scope
with lock_scope():
    lock_outputs([sys.argv[1]])
    print(flush=True)
    sys.stdin.read()
"""


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        *((name, "out") for name in ("measure", "fuzz", "attack", "train", "minimize", "rank")),
        ("fit", "profile"),
        ("layers", "json"),
        ("check", "csv"),
        ("check", "tests_out"),
    ],
)
def test_a_second_thread_is_refused(name, keyword, tmp_path):
    refusals = []

    def start_second_writer(stage, done, total):
        with ThreadPoolExecutor() as pool:
            second = pool.submit(
                getattr(nncov, name), model(), DATA, **{keyword: tmp_path / "new" / ".." / "new" / "out"}
            )
            refusals.append(str(second.exception()))

    nncov.measure(model(), DATA, out=tmp_path / "new" / "out", progress=start_second_writer)
    assert refusals and all("Another nncov process or thread is writing" in message for message in refusals)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


def test_a_killed_writer_blocks_nobody(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(nncov.NncovError, match="is writing"):
            nncov.measure(model(), DATA, out=tmp_path / "run")
        holder.kill()
    nncov.measure(model(), DATA, out=tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_failure_leaves_nothing(tmp_path):
    with pytest.raises(nncov.NncovError):
        nncov.measure(nn.Linear(7, 2), DATA, out=tmp_path / "new" / "run")
    assert not list(tmp_path.iterdir())
