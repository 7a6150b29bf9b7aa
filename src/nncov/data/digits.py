"""Write the handwritten digits that come with scikit-learn as files, for the demo and the smoke presets."""

import io
from pathlib import Path

import numpy as np

from nncov.io.files import write_bytes

TRAINING_INPUTS = 1200
FORGOTTEN_DIGIT = 7
# One in this many of the demo's scans is washed out, and keeps this share of its contrast. A person reads it easily.
WASHED_OUT_PERIOD = 5
WASHED_OUT_CONTRAST = 0.3


def write_digits(folder: Path, seed: int = 0, enlarge: int = 1) -> Path:
    """Write train.npz, full.npz with the other digits, and test.npz, which is full.npz without its sevens."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(seed).permutation(len(digits.target))
    x = (digits.images[order] * (255 / 16)).round().astype(np.uint8)
    x = x.repeat(enlarge, 1).repeat(enlarge, 2)
    y = digits.target[order]
    held_out = np.arange(len(y)) >= TRAINING_INPUTS
    splits = {"train": ~held_out, "test": held_out & (y != FORGOTTEN_DIGIT), "full": held_out}
    for name, rows in splits.items():
        _write_arrays(folder / f"{name}.npz", x[rows], y[rows])
    return folder


def write_scans(source: Path, destination: Path) -> None:
    """Copy a file of digits with every fifth image washed out, as by too much light. Nothing marks those images."""
    with np.load(source) as arrays:
        images = arrays["x"]
        labels = arrays["y"]
    distance_from_white = 255 - images[::WASHED_OUT_PERIOD]
    images[::WASHED_OUT_PERIOD] = (255 - WASHED_OUT_CONTRAST * distance_from_white).round()
    _write_arrays(destination, images, labels)


def _write_arrays(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    archive = io.BytesIO()
    np.savez_compressed(archive, x=images, y=labels)
    write_bytes(path, archive.getvalue())
