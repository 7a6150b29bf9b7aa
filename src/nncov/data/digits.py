"""Write the handwritten digits that come with scikit-learn as files, for the demo and the smoke presets."""

import io
from pathlib import Path

import numpy as np

from nncov.io.files import write_bytes

TRAINING_INPUTS = 1200
FORGOTTEN_DIGIT = 7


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
        archive = io.BytesIO()
        np.savez_compressed(archive, x=x[rows], y=y[rows])
        write_bytes(folder / f"{name}.npz", archive.getvalue())
    return folder
