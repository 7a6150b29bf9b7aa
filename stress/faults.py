"""python -m stress.faults kills every writing command at random moments, and fills its disk. For Linux.

As root the disk is a small tmpfs. Otherwise a limit on the size of files stands in for it.
"""

import argparse
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import nncov
from nncov.api import demo as demonstration
from nncov.cli.app import main as run_nncov
from nncov.fuzzing import fuzzer
from nncov.training import loop
from tests.support.writers import BY_FILE, WRITERS, Writer, harmed, leftovers, make_inputs, outputs

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")
DISK_BYTES, PAGE = 2**25, 4096


class Child:
    """A command in a fork, which spares each try the seconds that importing torch takes."""

    def __init__(self, words: list[str], folder: Path, prepare: Callable[[], None] = lambda: None) -> None:
        (errors, error_end), (self._steps, step_end) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.chdir(folder)
                os.dup2(error_end, sys.stderr.fileno())
                prepare()
                sys.addaudithook(lambda event, _: event in CHANGES and os.write(step_end, b"."))
                os._exit(run_nncov(words))
            finally:
                os._exit(70)
        os.close(error_end)
        os.close(step_end)
        self._errors = errors

    def kill(self, steps: int, seconds: float) -> None:
        """After so many changes to the file system, and then so long."""
        for _ in range(steps):
            os.read(self._steps, 1)
        time.sleep(seconds)
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> tuple[int, str, int]:
        """The exit code, standard error, and the number of changes to the file system."""
        with os.fdopen(self._steps, "rb") as steps, os.fdopen(self._errors) as errors:
            said, count = errors.read(), len(steps.read())
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), said, count


class Trial:
    def __init__(self, writer: Writer, data: Path, root: Path, place: Path) -> None:
        self.words, self.place, self.start = writer.words(data), place, root / "start"
        self.must_be_new, self.inside = writer.earlier is None, "d" if writer.command.startswith("demo") else ""
        shutil.rmtree(self.start, ignore_errors=True)
        self.start.mkdir()
        if writer.earlier is not None:
            assert Child(writer.words(data, earlier=True), self.start, _shorter_demo).wait()[0] == 0
        self.earlier = outputs(self.start / self.inside)
        self.reset()
        began = time.monotonic()
        code, said, self.steps = Child(self.words, place).wait()
        assert code == 0, said
        self.seconds, self.later = time.monotonic() - began, self.found()
        self.bytes = sum(file.stat().st_size for file in place.rglob("*") if file.is_file())

    def reset(self) -> None:
        shutil.rmtree(self.place, ignore_errors=True)
        shutil.copytree(self.start, self.place)

    def found(self) -> dict:
        """From a copy, since reading may finish an interrupted move, and the rerun has to manage without."""
        with tempfile.TemporaryDirectory() as scratch:
            return outputs(shutil.copytree(self.place, Path(scratch, "copy")) / self.inside)

    def check(self) -> None:
        found = self.found()
        assert not (names := harmed(found, self.earlier, self.later)), f"{names} harmed"
        scratch = Counter((path.parent, path.name[:-16]) for path in self.place.rglob(".*.partial"))
        assert max(scratch.values(), default=0) <= 1, f"scratch piles up: {scratch}"

    def check_rerun(self) -> None:
        finished = self.must_be_new and self.found() == self.later
        code, said, _ = Child(self.words, self.place).wait()
        assert code == finished, f"the rerun gave {code}: {said}"
        assert self.found() == self.later, "the rerun's output differs"
        # A finished task of a study is never written again, so its emptied scratch folder may stay.
        left = [path for path in leftovers(self.place) if "tasks" not in path.parts or (path / "new").exists()]
        assert finished or not left, f"the rerun left {left}"

    def kills(self, draw: random.Random) -> int:
        """Up to three in a row. Most of a command's time is not spent writing, so most kills aim at that part."""
        landed = 0
        for _ in range(draw.randint(1, 3)):
            child = Child(self.words, self.place)
            if draw.random() < 0.3:
                child.kill(0, draw.uniform(0, self.seconds))
            else:
                child.kill(draw.randint(1, self.steps), draw.choice((0, draw.expovariate(2000))))
            landed += child.wait()[0] == -signal.SIGKILL
            self.check()
        return landed

    def full_disk(self, draw: random.Random, mounted: bool) -> int:
        room, filler = int(self.bytes * draw.random() ** 2), self.place.parent / "filler"
        if mounted:
            filler.write_bytes(bytes(shutil.disk_usage(self.place).free - room // PAGE * PAGE))
        limit = resource.getrlimit(resource.RLIMIT_FSIZE) if mounted else (room, room)
        code, said, _ = Child(self.words, self.place, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)).wait()
        filler.unlink(missing_ok=True)
        assert code == 0 or (code == 1 and said.startswith("Error: Cannot write") and ".partial" not in said), said
        assert not leftovers(self.place), f"the error left {leftovers(self.place)}"
        self.check()
        return code


def _shorter_demo() -> None:
    demonstration.EPOCHS -= 1


@contextmanager
def small_disk(path: Path) -> Iterator[bool]:
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", path]
    mounted = os.geteuid() == 0 and subprocess.run(mount).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", path], check=True)


def main() -> int:
    writers = {**WRITERS, **BY_FILE, "demo": Writer("demo --out d", "")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="COMMAND", help=", ".join(writers))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    # A short demo, and a checkpoint at every step, so that more of the time goes to writing.
    demonstration.EPOCHS, demonstration.BUDGET = 3, 300
    loop.CHECKPOINT_SECONDS = fuzzer.CHECKPOINT_SECONDS = fuzzer.WORK_PER_SAVE = 0
    draw, failed = random.Random(given.seed), 0
    with tempfile.TemporaryDirectory() as scratch, small_disk(Path(scratch, "disk")) as mounted:
        root = Path(scratch)
        nncov.demo(root / "demo")
        data = make_inputs(root / "demo", root / "data")
        for name in given.names or writers:
            trial, counts = Trial(writers[name], data, root, root / "disk" / "work"), Counter[str]()
            faults = {"kills": lambda t: t.kills(draw), "full disks": lambda t: t.full_disk(draw, mounted)}
            for kind, fault in [*faults.items()] * given.rounds:
                trial.reset()
                try:
                    counts[kind] += fault(trial)
                    trial.check_rerun()
                except (AssertionError, nncov.NncovError) as error:
                    print(f"FAILED {name}, {kind}: {error}", flush=True)
                    failed += 1
            print(f"{name}: {counts['kills']} kills, {counts['full disks']} full disks", flush=True)
    print(f"{failed} failures; the disk was {'a tmpfs' if mounted else 'a limit on file sizes'}.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
