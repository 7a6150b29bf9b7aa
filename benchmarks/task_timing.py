"""Times the plain loop and `measure` of a task, each in a process of its own, so that neither warms up the other."""

import json
import subprocess
import sys
import time

from benchmarks.figures import Figure

MAX_OVERHEAD = 1.25


class Stopwatch:
    """Starts when it is made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._cpu_start = time.process_time()

    def read(self) -> dict[str, float]:
        return {"seconds": time.perf_counter() - self._start, "cpu_seconds": time.process_time() - self._cpu_start}


def run_in_process(module: str, *arguments: object) -> dict:
    """Run a benchmark's module as a program, and return the JSON that it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def overhead_figure(name: str, work: str, plain: dict, ours: dict) -> Figure:
    """Compare two readings of a stopwatch. The target is for wall-clock time, which a busy machine distorts."""
    cpu_ratio = ours["cpu_seconds"] / plain["cpu_seconds"]
    detail = f"{ours['seconds']:.2f} s against {plain['seconds']:.2f} s for {work}; {cpu_ratio:.2f}x in CPU time"
    return Figure(f"{name}, measure against a plain loop", ours["seconds"] / plain["seconds"], detail, MAX_OVERHEAD)
