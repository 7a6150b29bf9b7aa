"""`demo`: trains a small network on scikit-learn's digits, measures it, reports and fuzzes it."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from sklearn.datasets import load_digits

from nncov.files import PathLike, write_bytes
from nncov.findings.folder import CHECKPOINT, FINDINGS, MANIFEST, ORIGINALS, REPORT
from nncov.fuzzing.driver import fuzz
from nncov.models.loading import load_model
from nncov.models.zoo.digits import DigitsNet
from nncov.reports.report import report
from nncov.runs.measuring import measure
from nncov.runs.options import Progress
from nncov.runs.run import Run

TRAINING_INPUTS = 1200
EPOCHS = 15
FORGOTTEN_DIGIT = 7
BUDGET = 3000


def demo(out: PathLike = "nncov-demo", *, seed: int = 0, progress: Progress | None = None) -> Run:
    """Needs no download. Leaves weights, data, a profile, the run, its report and findings in `out`.

    The suite, test.npz, has no sevens, so that there is a gap to find. full.npz has them.
    """
    folder = Path(out)
    digits = load_digits()
    order = np.random.default_rng(seed).permutation(len(digits.target))
    x, y = (digits.images[order] * (255 / 16)).round().astype(np.uint8), digits.target[order]
    held_out = np.arange(len(y)) >= TRAINING_INPUTS
    for name, rows in {"train": ~held_out, "test": held_out & (y != FORGOTTEN_DIGIT), "full": held_out}.items():
        archive = io.BytesIO()
        np.savez_compressed(archive, x=x[rows], y=y[rows])
        write_bytes(folder / f"{name}.npz", archive.getvalue())
    network = _trained(x[:TRAINING_INPUTS], y[:TRAINING_INPUTS], seed, progress)
    write_bytes(folder / "weights.safetensors", save(network.state_dict()))
    run = measure(
        "zoo:digits-cnn",
        folder / "test.npz",
        weights=folder / "weights.safetensors",
        train=folder / "train.npz",
        profile=folder / "train.profile",
        seed=seed,
        progress=progress,
    )
    run.save(folder / "run.nncov")
    report(run, html=folder / "report.html")
    # The demo's own folder is the one place where earlier findings are replaced.
    for name in (CHECKPOINT, MANIFEST, FINDINGS, ORIGINALS, REPORT):
        (folder / "findings" / name).unlink(missing_ok=True)
    model = load_model("zoo:digits-cnn", weights=folder / "weights.safetensors")
    fuzz(model, folder / "test.npz", budget=BUDGET, control=True, out=folder / "findings", seed=seed, progress=progress)
    return run


def _trained(images: np.ndarray, labels: np.ndarray, seed: int, progress: Progress | None) -> DigitsNet:
    x, y = torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels).long()
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network = DigitsNet()
        optimiser = torch.optim.Adam(network.parameters(), lr=4e-3)
        for epoch in range(EPOCHS):
            for rows in torch.randperm(len(x)).split(50):
                optimiser.zero_grad()
                F.cross_entropy(network(x[rows]), y[rows]).backward()
                optimiser.step()
            if progress:
                progress("Training", epoch + 1, EPOCHS)
    return network
