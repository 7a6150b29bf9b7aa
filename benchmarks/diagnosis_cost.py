"""The time and the memory of `check` on ResNet-20. Each command runs in a process of its own."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from benchmarks.memory import peak_megabytes, resnet20_flags

SIZE = 10_000
# Near-copies count as one input, so the images are moved further than the search for copies reaches.
ROLLS = ((0, 0), (0, 4), (4, 0), (0, -4), (-4, 0))
MAX_MEGABYTES = 2000

# The clock starts after the imports, which would otherwise flatter the ratio.
_DIAGNOSE_STORED_RUN = """
import sys, time
from nncov import check
start = time.perf_counter()
check(sys.argv[1])
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def write_data(folder: Path, size: int, versions: int) -> list[object]:
    """Write up to ten versions of `size` test images and of as many training images. Return the flags for both."""
    flags: list[object] = []
    for flag, name in (("--test", "test"), ("--train", "train-0")):
        images, labels = (array[:size] for array in material.cifar(name))
        moved = [np.roll(view, roll, axis=(1, 2)) for roll in ROLLS for view in (images, images[:, :, ::-1])]
        np.savez(folder / f"{name}.npz", x=np.concatenate(moved[:versions]), y=np.tile(labels, versions))
        flags += [flag, folder / f"{name}.npz"]
    return flags


def against_measure(size: int = SIZE, rounds: int = 3) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        flags = [*resnet20_flags(), *write_data(folder, size, versions=1)]
        commands = [
            partial(peak_megabytes, name, *flags, "--out", folder / f"{name}.nncov") for name in ("check", "measure")
        ]
        check_seconds, measure_seconds = median_seconds(*commands, rounds=rounds)
    detail = f"{check_seconds:.1f} s against {measure_seconds:.1f} s"
    yield Figure(f"check over measure, {size:,} + {size:,} inputs", check_seconds / measure_seconds, detail, 1.33)


def measure_costs(size: int, versions: int) -> dict[str, tuple[float, float]]:
    """Return the seconds and the peak megabytes of the command, and of the diagnosis of the run that it wrote."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "check.nncov")
        flags = [*resnet20_flags(), *write_data(run.parent, size, versions), "--out", run]
        start = time.perf_counter()
        command_megabytes = peak_megabytes("check", *flags)
        command_seconds = time.perf_counter() - start
        output = subprocess.check_output([sys.executable, "-c", _DIAGNOSE_STORED_RUN, run], text=True)
    seconds, kilobytes = map(float, output.split())
    return {"The command": (command_seconds, command_megabytes), "Diagnosis alone": (seconds, kilobytes / 1024)}


def growth(size: int = SIZE) -> Iterator[Figure]:
    """Make both the test set and the training data ten times as large."""
    small = measure_costs(size, versions=1)
    large = measure_costs(size, versions=10)
    for name, (seconds, megabytes) in large.items():
        small_seconds, small_megabytes = small[name]
        title = f"{name}, {10 * size:,} + {10 * size:,} inputs"
        detail = f"{seconds:.1f} s against {small_seconds:.1f} s"
        yield Figure(f"{title}, time over that of a tenth", seconds / small_seconds, detail, at_most=12)
        detail = f"{megabytes:.0f} MB, and {small_megabytes:.0f} MB for a tenth"
        yield Figure(f"{title}, peak memory over 2 GB", megabytes / MAX_MEGABYTES, detail, at_most=1)
