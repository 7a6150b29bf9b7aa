"""`demo`: trains a small network on scikit-learn's digits, measures it, reports and fuzzes it."""

from pathlib import Path

from nncov.config.options import Progress
from nncov.data.digits import write_digits
from nncov.data.findings_folder import atomic_files
from nncov.findings.folder import check_folder_unused
from nncov.fuzzing.fuzzer import fuzz
from nncov.io.files import PathLike, write_text
from nncov.models.loader import load_model
from nncov.models.weights import write_weights
from nncov.reports.report import report
from nncov.runs.measurement import measure
from nncov.runs.run import Run
from nncov.training.trainer import train

EPOCHS = 20
BUDGET = 3000
MARK = ".nncov-demo"


def demo(out: PathLike = "nncov-demo", *, seed: int = 0, progress: Progress | None = None) -> Run:
    """Needs no download. Leaves weights, data, a profile, the run, its report and findings in `out`.

    The suite, test.npz, has no sevens, so that there is a gap to find. full.npz has them.
    """
    folder = Path(out)
    if not (folder / MARK).exists():
        check_folder_unused(folder)
    write_text(folder / MARK, "nncov demo replaces its own files here.\n")
    write_digits(folder, seed)
    weights = folder / "weights.safetensors"
    trained = train("zoo:digits-cnn", folder / "train.npz", epochs=EPOCHS, seed=seed, progress=progress)
    write_weights(trained.model.module, weights)
    run = measure(
        "zoo:digits-cnn",
        folder / "test.npz",
        weights=weights,
        train=folder / "train.npz",
        profile=folder / "train.profile",
        seed=seed,
        progress=progress,
    )
    run.save(folder / "run.nncov")
    report(run, html=folder / "report.html")
    model = load_model("zoo:digits-cnn", weights=weights)
    # The demo's own folder is the one place where earlier findings are replaced.
    with atomic_files(folder / "findings") as scratch:
        fuzz(model, folder / "test.npz", budget=BUDGET, control=True, out=scratch, seed=seed, progress=progress)
    return run
