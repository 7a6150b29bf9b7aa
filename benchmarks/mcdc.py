"""All four MC/DC criteria over all pairs of a suite."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import nncov
from benchmarks import material
from benchmarks.figures import Figure, median_seconds
from benchmarks.memory import peak_megabytes, resnet20_flags
from benchmarks.overhead import DEVICE, normalised, plain_loop

CRITERIA = ("ss", "sv", "vs", "vv")
FLAGS = [word for name in CRITERIA for word in ("-c", name)]


def resnet20() -> Iterator[Figure]:
    model, (x, _) = material.resnet20(), material.cifar("test")
    module, ready = model.module.eval().to(DEVICE), normalised(model, x)
    ours, plain = median_seconds(
        lambda: nncov.measure(model, x, criteria=CRITERIA, device=DEVICE), lambda: plain_loop(module, [ready], 100)
    )
    yield Figure(
        "ResNet-20, MC/DC against a plain loop", ours / plain, f"{ours:.1f} s against {plain:.1f} s", at_most=3
    )
    with tempfile.TemporaryDirectory() as scratch:
        files = ["--test", material.data_path("cifar10/test.npz"), "--out", Path(scratch, "run.nncov")]
        peak = peak_megabytes("measure", *resnet20_flags(), *files, *FLAGS)
    yield Figure("ResNet-20, MC/DC's peak memory against 2 GB", peak / 2000, f"{peak:.0f} MB", at_most=1)


def growth() -> Iterator[str]:
    model, (x, _) = material.lenet5(), material.mnist("train")
    flags = ["--model", "zoo:lenet5", "--weights", material.CACHE / "lenet5.safetensors", *FLAGS]
    for size in (1000, 10_000, 60_000):
        (seconds,) = median_seconds(lambda size=size: nncov.measure(model, x[:size], criteria=CRITERIA), rounds=1)
        data = ["--test", material.data_path("mnist/train-images-idx3-ubyte.gz"), "--limit", size]
        yield f"LeNet-5, MC/DC on {size:,} inputs: {seconds:.1f} s, {peak_megabytes('measure', *flags, *data):.0f} MB"
