"""Time and peak memory at one and at ten times the size, along each axis.

Each size runs in a process of its own. The models are small, so that what grows is nncov's work and not theirs.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import nncov
from benchmarks import material
from benchmarks.figures import Figure

FEATURES = 64
# Ten times the time, and room for noise.
LINEAR = 12


def network(width=128, trace=64, classes=10) -> nn.Module:
    """Without biases and with odd activations, it predicts all classes about equally often."""
    torch.manual_seed(0)
    sizes = [(FEATURES, width), (width, trace), (trace, classes)]
    first, second, last = (nn.Linear(*size, bias=False) for size in sizes)
    for layer in (first, second, last):
        layer.weight.data = nn.functional.normalize(torch.randn_like(layer.weight), dim=1)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)


def stream(count: int, seed: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count // 250):
        yield torch.randn(250, FEATURES, generator=generator)


def measuring(suite=10_000, reference=10_000, **shape) -> Callable[[], object]:
    model = network(**shape)

    def job():
        run = nncov.measure(model, stream(suite, 1), train=stream(reference, 2), device="cpu")
        assert len(run.table) == suite and all(result.value is not None for result in run.criteria)

    return job


def fuzzing(budget: int) -> Callable[[], object]:
    model, (x, y) = material.lenet5(), material.mnist("t10k")
    return lambda: nncov.fuzz(model, (x[:1000], y[:1000]), budget=budget, shrink=False, device="cpu")


class Case(NamedTuple):
    what: str
    size: int
    job: Callable[[int], Callable[[], object]]
    most: float = LINEAR


CASES = {
    "suite": Case("inputs of the suite", 100_000, lambda size: measuring(suite=size, reference=5000)),
    "reference": Case("reference inputs", 10_000, lambda size: measuring(reference=size)),
    # NLC's matrix has the square of the width.
    "width": Case("neurons in a layer", 1000, lambda size: measuring(5000, 5000, width=size), 10 * LINEAR),
    "classes": Case("classes", 100, lambda size: measuring(reference=20_000, trace=512, classes=size)),
    "campaign": Case("evaluations of a campaign", 20_000, fuzzing),
}


def growth(name: str) -> Iterator[Figure]:
    case, found = CASES[name], []
    if name == "campaign":
        material.lenet5()  # Training it is no part of either run.
    for size in (case.size, 10 * case.size):
        command = [sys.executable, "-m", "benchmarks.scale", name, str(size)]
        found.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    (short, small, before), (long, large, _) = found
    sizes = f"{10 * case.size:,} {case.what} against {case.size:,}"
    yield Figure(f"Time for {sizes}", long / short, f"{long:.1f} s against {short:.1f} s", at_most=case.most)
    detail = f"{large:.0f} MB against {small:.0f} MB, of which {before:.0f} MB before the work"
    yield Figure(f"Peak memory for {sizes}", large / small, detail)


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _run(name: str, size: int) -> None:
    measuring(250, 250)()  # The imports.
    job = CASES[name].job(size)
    before, start = _peak_megabytes(), time.perf_counter()
    job()
    print(json.dumps([time.perf_counter() - start, _peak_megabytes(), before]))


if __name__ == "__main__":
    _run(sys.argv[1], int(sys.argv[2]))
