"""Runs, profiles and checkpoints of `measure` and `train` that the released code wrote."""

import re
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import nncov
from tests.released import support
from tests.released.support import AWKWARD, FUSED, IMAGES, RANGES, TABLE, load_run, run_summary, run_values

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.trace")

RUNS = sorted(path.stem for path in (support.STORED / "released").glob("*.nncov"))
# In a new fit, the released bounds of these depended on the order of the training rows. Stored profiles keep them.
ORDER_DEPENDENT = ("lsc:buckets=20", "mdsc:buckets=20")
IMAGE_SUITE = {**IMAGES, "test": "test.npz", "profile": "released/images.profile", "classes": "classes.txt"}
FUSED_SUITE = {**FUSED, "test": "colours.npz", "profile": "released/fused.profile", "criteria": RANGES}
AWKWARD_SUITE = {**AWKWARD, "test": "awkward.npz", "criteria": ["nc", "tknc"]}


@pytest.mark.parametrize("name", RUNS)
def test_run_opens_and_can_be_saved_again(name, as_released):
    run = load_run(name)
    as_released(run_values(run), tolerance=1e-5)
    as_released([len(run.warnings), len(run.notes)], "numbers of warnings and notes")
    run.save("again.nncov")
    assert nncov.Run.load("again.nncov").to_dict() == run.to_dict()


@pytest.mark.parametrize("name", ["all", "photos", "private", "awkward", "table", "text"])
def test_report_of_a_run(name, as_released):
    nncov.report(f"released/{name}.nncov", html="report.html", markdown="report.md", junit="report.xml")
    page = Path("report.html").read_text(encoding="utf-8")
    shown = {"pictures": bool(re.search("data:image/(png|jpeg|webp)", page)), "class name": "across" in page}
    as_released({key: True for key, value in shown.items() if value})
    assert not (name == "private" and shown["pictures"])


def test_reasons_for_skipping_stay_apart(as_released):
    groups = {}
    for layer in load_run("awkward").skipped:
        groups.setdefault(layer.reason, []).append(layer.name)
    as_released(list(groups.values()))


def test_witnesses(as_released):
    pairs = [(condition, decision) for condition in range(4) for decision in range(6)]
    as_released(
        {name: [nncov.witness("released/all.nncov", name, "0", *pair) for pair in pairs] for name in ("ss", "vv")}
    )


@pytest.mark.parametrize("name", ["images", "fused", "table"])
def test_profile_opens_and_can_be_saved_again(name, as_released):
    profile = nncov.Profile.load(f"released/{name}.profile")
    as_released(profile.to_dict())
    profile.save("again.profile")
    assert nncov.Profile.load("again.profile").to_dict() == profile.to_dict()


@pytest.mark.parametrize(
    ("name", "job"),
    [
        pytest.param("all", {**IMAGE_SUITE, "criteria": support.ALL_CRITERIA}, id="images"),
        pytest.param("all", {**support.MEASURING, "classes": "classes.txt"}, id="fitted again"),
        pytest.param("photos", {**IMAGE_SUITE, "test": "photos", "criteria": RANGES}, id="photos"),
        pytest.param(
            "table", {**TABLE, "test": "rows.csv", "profile": "released/table.profile", "criteria": RANGES}, id="table"
        ),
        pytest.param("text", {**support.TEXT, "test": "reviews.csv", "criteria": "nc"}, id="text"),
        pytest.param("awkward", AWKWARD_SUITE, id="awkward"),
        pytest.param("fused", FUSED_SUITE, id="fused"),
    ],
)
def test_new_run_matches_the_released_one(name, job, as_released):
    run = nncov.measure(**job)
    corrected = ORDER_DEPENDENT if "train" in job else ()
    as_released({**run_summary(run), "fingerprints": run.to_dict()["fingerprints"]}, corrected=corrected)
    assert nncov.diff(f"released/{name}.nncov", run, max_drop="0.001").passed


@pytest.mark.parametrize("batch_size", [None, 5])
def test_reference_lies_within_a_fused_profile(batch_size, as_released):
    """Plain values of this network lie past the profile's bounds by more than the released tolerance of 1e-5."""
    run = nncov.measure(**FUSED_SUITE, batch_size=batch_size)
    assert (run["nbc"].value, run["snac"].value) == (0, 0)
    as_released(run["kmnc"].covered)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        pytest.param("shard-0", {**IMAGE_SUITE, "criteria": support.MERGEABLE}, id="images"),
        pytest.param("fused-shard-0", FUSED_SUITE, id="fused"),
        pytest.param("awkward-shard-0", AWKWARD_SUITE, id="awkward"),
    ],
)
def test_released_shard_combines_with_a_new_one(name, job, as_released):
    run = nncov.combine(f"released/{name}.nncov", nncov.measure(**job, shard="1/2"))
    as_released({**run_summary(run), "skipped": [layer.name for layer in run.skipped], "index": run.table.index})


def test_released_shards_combine(as_released):
    as_released(run_values(nncov.combine("released/shard-0.nncov", "released/shard-1.nncov")))


def test_layer_that_ran_in_another_shard_is_not_warned_of():
    first = load_run("awkward-shard-0")
    run = nncov.combine(first, nncov.measure(**AWKWARD_SUITE, shard="1/2"))
    assert any("rare" in warning for warning in first.warnings)
    assert sum("unused" in warning for warning in run.warnings) == 1
    assert not any("rare" in warning and "unused" in warning for warning in run.warnings)


def test_diff_against_a_retrained_model(as_released):
    run = nncov.measure(**{**support.MEASURING, **support.RETRAINED}, classes="classes.txt")
    as_released(nncov.diff("released/all.nncov", run, max_new_failures=0).to_dict(), corrected=ORDER_DEPENDENT)


@pytest.mark.parametrize("change", [{"weights": "retrained.safetensors"}, {"reduce": "max"}, {"mean": 0.4}], ids=str)
def test_profile_is_refused_for_something_else(change):
    with pytest.raises(nncov.NncovError):
        nncov.measure(**{**IMAGE_SUITE, **change})


@pytest.mark.parametrize("stage", ["reference", "suite"])
def test_measure_resumes(stage, as_released):
    model = nncov.load_model("own.py:images", weights="images.safetensors", mean=0.5, std=0.25)
    job = {key: value for key, value in support.MEASURING.items() if key not in IMAGES}
    seen = []
    model.module.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    whole = nncov.measure(model, **job)
    needed = sum(seen)
    seen.clear()
    run = nncov.measure(model, **job, out=f"released/{stage}.nncov", resume=True)
    assert sum(seen) < needed
    assert not Path(f"released/{stage}.nncov.checkpoint").exists()
    assert run.to_dict()["fingerprints"] == whole.to_dict()["fingerprints"]
    as_released(run_summary(run), corrected=ORDER_DEPENDENT if stage == "reference" else ())


def test_checkpoint_of_measure_is_refused_for_other_settings():
    with pytest.raises(nncov.NncovError):
        nncov.measure(**support.MEASURING, seed=1, out="released/suite.nncov", resume=True)


def test_train_resumes(as_released):
    steps = []
    job = {**support.TRAINING, "out": "released/trained.safetensors", "resume": True}
    trained = nncov.train(**job, progress=lambda *step: steps.append(step))
    assert min(done for stage, done, _ in steps if stage == "Training") >= 4
    sizes = {name: float(abs(value).sum()) for name, value in load_file(job["out"]).items()}
    as_released({"losses": trained.losses, "accuracy": trained.accuracy, "weights": sizes})
    assert nncov.train(**support.TRAINING).losses == pytest.approx(trained.losses, rel=1e-3)


def test_train_replaces_weights_that_the_release_wrote():
    nncov.train(**{**support.TRAINING, "epochs": 1}, out="retrained.safetensors")
