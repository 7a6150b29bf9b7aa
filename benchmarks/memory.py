"""Peak memory of the real command, for a suite and for one ten times as large."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import material
from benchmarks.figures import Figure

# The child reports its own high-water mark. That of getrusage would start from this process's.
_REPORTING = (
    "import sys; from nncov.cli.app import main; code = main(sys.argv[1:]);"
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]); sys.exit(code)"
)


def resnet20_flags() -> list[str]:
    weights = material.data_path("weights/cifar10-resnet20.safetensors")
    mean, std = (",".join(map(str, values)) for values in (material.MEAN, material.STD))
    return ["--model", "zoo:cifar-resnet20", "--weights", str(weights), "--mean", mean, "--std", std]


def peak_megabytes(*arguments: object) -> float:
    command = [sys.executable, "-c", _REPORTING, *map(str, arguments), "--quiet"]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout) / 1024


def suite_growth() -> Iterator[Figure]:
    x, y = material.cifar("test")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # The profile is fitted apart, so that the peak of fitting hides no growth in the suite's pass.
        profile = ["--profile", folder / "train.profile"]
        peak_megabytes("fit", *resnet20_flags(), "--train", material.data_path("cifar10/train-0.npz"), *profile)
        peaks = []
        for copies in (1, 10):
            # Shifted copies, so that patterns and failures are new ones.
            shifted = [np.roll(x, (copy // 3, copy % 3), axis=(1, 2)) for copy in range(copies)]
            np.savez(folder / "suite.npz", x=np.concatenate(shifted), y=np.tile(y, copies))
            files = ["--test", folder / "suite.npz", "--out", folder / "run.nncov"]
            peaks.append(peak_megabytes("measure", *resnet20_flags(), *profile, *files))
    detail = f"{peaks[1]:.0f} MB for 100,000 inputs against {peaks[0]:.0f} MB for 10,000"
    yield Figure("ResNet-20, peak memory at ten times the suite", peaks[1] / peaks[0], detail, at_most=1.10)
