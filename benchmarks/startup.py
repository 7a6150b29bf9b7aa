"""The time from starting a process to its end, for what must not wait for torch."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, median_seconds

TARGET = 0.3
RUN = Path(__file__).parents[1] / "tests" / "fixtures" / "format-1.nncov"


def _python(*words: str | Path) -> None:
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)


def commands() -> Iterator[Figure | str]:
    jobs = [("-c", "pass"), ("-c", "import nncov"), ("-m", "nncov", "--help"), ("-m", "nncov", "report", RUN)]
    bare, importing, helping, reporting = median_seconds(*(partial(_python, *job) for job in jobs), rounds=15)
    for name, seconds in (("import nncov", importing), ("nncov --help", helping)):
        detail = f"{seconds:.2f} s, of which Python itself takes {bare:.2f} s"
        yield Figure(f"{name} against {TARGET} s", seconds / TARGET, detail, at_most=1)
    yield f"nncov report on a small stored run: {reporting:.2f} s"
