"""The public data and weights that the benchmarks run on."""

import os
import sys
from pathlib import Path

import numpy as np

import nncov

DATA = Path(os.environ.get("NNCOV_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def data_path(name: str) -> Path:
    if not (DATA / name).exists():
        sys.exit(f"{DATA / name} is missing. Set NNCOV_DATA to the data folder that docs/performance.md describes.")
    return DATA / name


def cifar(name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data_path(f"cifar10/{name}.npz")) as arrays:
        return arrays["x"], arrays["y"]


def resnet20():
    weights = data_path("weights/cifar10-resnet20.safetensors")
    return nncov.load_model("zoo:cifar-resnet20", weights=weights, mean=MEAN, std=STD)
