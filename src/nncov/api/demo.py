"""The demo, which trains a small network on scikit-learn's digits, and checks, measures and fuzzes it."""

from pathlib import Path
from typing import Any

from nncov.api.calls import start_call, write_reports
from nncov.api.coverage import load_model, measure
from nncov.api.diagnosis import check
from nncov.api.search import fuzz
from nncov.api.signatures import takes_options
from nncov.api.studies import train
from nncov.config.coverage_options import DemoOptions
from nncov.config.options import GateOptions, SeedOptions
from nncov.data.digits import write_digits, write_scans
from nncov.data.formats.findings_folder import atomic_files
from nncov.diagnosis.results import Diagnosis
from nncov.findings.folder import check_folder_unused
from nncov.io.files import PathLike, check_writable, write_text
from nncov.models.weights import write_weights

MODEL = "zoo:digits-cnn"
EPOCHS = 20
BUDGET = 3000
CHECK_PAGE = "check.html"
# A folder that holds this file was made by the demo, and may be filled again.
MARKER_FILE = ".nncov-demo"


@takes_options(DemoOptions)
def demo(out: PathLike = "nncov-demo", **keywords: Any) -> Diagnosis:
    """Train a small network, and fill a folder with what `check`, `measure` and `fuzz` say of it. It needs no download.

    The test set, test.npz, has no sevens; full.npz has them. scans.npz is test.npz with a fifth of its images
    washed out. `check` is given scans.npz and is told of neither change. It writes check.html, check.nncov and
    train.profile. `measure` is given test.npz, and writes report.html and run.nncov.

    Returns:
        The diagnosis of scans.npz, which is a run with findings.

    Example:
        [headline.sentence for headline in nncov.demo("nncov-demo").headlines]
    """
    options = DemoOptions(out=out, **keywords)
    start_call(options)
    folder = Path(options.out)
    check_writable(folder / "run.nncov")
    if not (folder / MARKER_FILE).exists():
        check_folder_unused(folder)
    write_text(folder / MARKER_FILE, "nncov demo replaces its own files here.\n")
    write_digits(folder, options.seed)
    write_scans(folder / "test.npz", folder / "scans.npz")

    seed_and_progress = options.keywords(SeedOptions)
    weights = folder / "weights.safetensors"
    trained = train(MODEL, folder / "train.npz", epochs=EPOCHS, **seed_and_progress)
    write_weights(trained.model.module, weights)

    model = load_model(MODEL, weights=weights)
    profile = folder / "train.profile"
    diagnosis = check(
        model,
        folder / "scans.npz",
        train=folder / "train.npz",
        profile=profile,
        out=folder / "check.nncov",
        html=folder / CHECK_PAGE,
        **seed_and_progress,
    )

    run = measure(MODEL, folder / "test.npz", weights=weights, profile=profile, **seed_and_progress)
    run.save(folder / "run.nncov")
    write_reports(run, GateOptions.parse({"html": folder / "report.html"}))

    # The demo's own folder is the one place where earlier findings are replaced.
    with atomic_files(folder / "findings") as scratch:
        fuzz(model, folder / "test.npz", budget=BUDGET, control=True, out=scratch, **seed_and_progress)
    write_reports(diagnosis, GateOptions.parse({"json": options.json_file}))
    return diagnosis
