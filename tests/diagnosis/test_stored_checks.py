"""The findings are the same from a file, from shards, from workers, after resuming, and in any order of the inputs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import nncov
from nncov.capture import blocks
from nncov.capture.collector import spread_over_positions
from nncov.io.storage import read_tree, write_tree
from nncov.runs import resume
from tests.fixtures import stored
from tests.support.planted import sides, sides_classifier

MODEL = sides_classifier()
TEST = sides(300, 2, dark=60)
TRAIN = tuple(np.concatenate([train, test[-5:]]) for train, test in zip(sides(150, 3), TEST, strict=True))
NEW = np.concatenate([sides(160, 4)[0], sides(60, 5)[0] // 32 * 4 + 220])
JOB = {"train": TRAIN, "new": NEW, "criteria": "nc", "batch_size": 10}
FINDINGS = ["headlines", "limits", "slices", "gaps", "groups", "leaks", "duplicates", "suspect_labels", "new"]
FIXTURES = Path(stored.__file__).parent


def findings(diagnosis):
    values = diagnosis.to_dict()
    return {key: values[key] for key in FINDINGS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("check")


@pytest.fixture(scope="module")
def whole(folder):
    diagnosis = nncov.check(MODEL, TEST, out=folder / "run", **JOB)
    assert diagnosis.slices and diagnosis.gaps and len(diagnosis.leaks) == 5
    return diagnosis


def test_a_stored_run_gives_the_same_findings_and_images_without_torch(whole, folder):
    assert nncov.check(folder / "run").headlines == whole.headlines
    script = "import json, sys, nncov; print(json.dumps(nncov.check(sys.argv[1]).to_dict()))"
    script += "; assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", script, folder / "run"], capture_output=True, check=True).stdout
    assert json.loads(printed) == whole.to_dict()


def test_combined_shards_give_the_same_findings(whole, tmp_path):
    shards = [tmp_path / str(shard) for shard in (2, 0, 1)]
    for path in shards:
        nncov.check(MODEL, TEST, shard=f"{path.name}/3", out=path, **JOB)
    combined = nncov.combine(shards)
    alone = nncov.check(combined)
    for group, expected in zip((*alone.slices, *alone.gaps), (*whole.slices, *whole.gaps), strict=True):
        assert (group.inputs.tolist(), group.p) == (expected.inputs.tolist(), expected.p)
        assert group.examples[0].thumbnail and group.cause is None
    assert (alone.leaks, alone.new) == (whole.leaks, whole.new)
    completed = nncov.check(MODEL, TEST, run=combined, new=NEW)
    assert completed.slices[0].cause == whole.slices[0].cause
    assert all(example.thumbnail for example in completed.gaps[0].examples)
    with pytest.raises(nncov.UsageError, match="measured without new="):
        nncov.check(MODEL, TEST, run=FIXTURES / "format-1.nncov", new=NEW)


def test_workers_give_the_same_findings(whole):
    assert findings(nncov.check("tests.support.planted:sides_classifier", TEST, workers=2, **JOB)) == findings(whole)


@pytest.mark.parametrize("stage", ["Reference", "Suite", "New data"])
def test_a_resumed_check_gives_the_same_findings(whole, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(resume, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(blocks, "BLOCK_INPUTS", 100)

    def stop(now, done, total):
        if now == stage and done >= 120:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nncov.check(MODEL, TEST, out=tmp_path / "run", progress=stop, **JOB)
    with pytest.raises(nncov.NncovError, match="one is measure and the other check"):
        nncov.measure(MODEL, TEST, out=tmp_path / "run", resume=True, train=TRAIN, criteria="nc", batch_size=10)
    assert findings(nncov.check(MODEL, TEST, out=tmp_path / "run", resume=True, **JOB)) == findings(whole)


def test_the_order_of_the_inputs_does_not_matter(whole):
    backwards = {"train": [array[::-1].copy() for array in TRAIN], "new": NEW[::-1].copy()}
    backwards["train"] = tuple(backwards["train"])
    other = nncov.check(MODEL, tuple(array[::-1].copy() for array in TEST), **JOB | backwards)
    assert [headline.sentence for headline in other.headlines] == [headline.sentence for headline in whole.headlines]
    assert (299 - other.slices[0].inputs[::-1]).tolist() == whole.slices[0].inputs.tolist()
    assert (219 - other.gaps[0].inputs[::-1]).tolist() == whole.gaps[0].inputs.tolist()


def test_a_loader_that_shuffles_gives_causes_and_a_generator_still_gives_images(whole):
    images, labels = torch.from_numpy(TEST[0])[:, None] / 255, torch.from_numpy(TEST[1])
    loader = DataLoader(TensorDataset(images, labels), batch_size=50, shuffle=True)
    assert nncov.check(MODEL, loader, criteria="nc").slices[0].cause.accuracy_before > 0.95
    once = nncov.check(MODEL, (batch for batch in loader), criteria="nc").slices[0]
    assert once.cause is None and all(example.thumbnail for example in once.examples + once.counterexamples)


def test_a_profile_stands_in_for_the_training_data(whole, tmp_path):
    job = JOB | {"train": None, "profile": tmp_path / "profile"}
    nncov.fit(MODEL, TRAIN, profile=tmp_path / "profile", batch_size=10)
    assert findings(nncov.check(MODEL, TEST, **job)) == findings(whole)
    nncov.measure(MODEL, TEST, train=TRAIN, profile=tmp_path / "profile", criteria="nc")
    lacking = nncov.check(MODEL, TEST, fail_on="leaks", **job)
    assert "profile-without-features" in [warning.code for warning in lacking.warnings]
    assert lacking.slices and lacking.gaps and not lacking.passed


def test_a_run_without_features_gives_what_its_table_tells():
    images, labels = sides(100, 0)
    images[9], labels[9] = images[2], 1 - labels[2]
    diagnosis = nncov.check(nncov.measure(MODEL, (images, labels), criteria="nc"))
    assert diagnosis.duplicates[0].inputs == (2, 9) and diagnosis.suspect_labels[0].index == 9
    for result in (diagnosis, nncov.check(FIXTURES / "format-1.nncov")):
        assert "run-without-features" in [warning.code for warning in result.warnings]
        assert result.accuracy_interval[0] < result.accuracy < result.accuracy_interval[1]


def test_the_fixtures_of_check_open(tmp_path):
    old = nncov.check(FIXTURES / "check-2.nncov")
    again = stored.checking(None, profile=FIXTURES / "check-2.profile")
    assert [(leak.test, leak.train) for leak in old.leaks] == [(12, 0), (13, 1), (14, 2)] and old.leaks == again.leaks
    assert sorted((group.value, group.size) for group in old.groups) == [("a", 5), ("b", 10)]
    (tmp_path / "run.checkpoint").write_bytes((FIXTURES / "checking-2.checkpoint").read_bytes())
    resumed = stored.checking(tmp_path / "run", train=stored.reference())
    for result in (old, resumed):
        assert result.leaks == again.leaks
        for name, input_set in again.data.input_sets.items():
            np.testing.assert_allclose(result.data.input_sets[name].features, input_set.features, atol=0.01)


def test_features_that_do_not_fit_the_table_are_damage(whole, folder, tmp_path):
    tree = read_tree(folder / "run", "run")
    tree["diagnosis"]["test"]["features"] = tree["diagnosis"]["test"]["features"][:, 1:]
    write_tree(tmp_path / "run", "run", tree)
    with pytest.raises(nncov.NncovError, match="damaged"):
        nncov.check(tmp_path / "run")


def test_a_run_holds_at_most_2_kb_an_input_for_diagnosis(tmp_path):
    wide = torch.nn.Sequential(torch.nn.Conv2d(1, 500, 8, 8), torch.nn.Flatten(), torch.nn.Linear(2000, 2))
    test = sides(500, 0)
    nncov.measure(wide, test, criteria="nc", out=tmp_path / "measured")
    nncov.check(wide, test, new=sides(500, 1)[0], criteria="nc", out=tmp_path / "checked")
    assert (tmp_path / "checked").stat().st_size - (tmp_path / "measured").stat().st_size <= 2000 * 1000


def test_a_recording_can_be_checked(whole):
    with nncov.record(MODEL, criteria="nc", diagnose=True) as recorder:
        for images, labels in zip(*(torch.from_numpy(array).split(10) for array in TEST), strict=True):
            MODEL(images[:, None] / 255)
            recorder.label(labels)
    diagnosis = nncov.check(recorder.run, fail_on="slices")
    assert not diagnosis.passed and (diagnosis.slices[0].inputs < 60).mean() > 0.9


def test_the_pytest_plugin_fails_on_a_slice(pytester):
    pytester.makepyfile("""
        import torch
        from tests.support.planted import sides, sides_classifier

        def test_model(nncov_record):
            model = sides_classifier()
            recorder = nncov_record(model)
            images, labels = sides(300, 2, dark=60)
            model(torch.from_numpy(images)[:, None] / 255)
            recorder.label(labels)
    """)
    result = pytester.runpytest_inprocess("--nncov-fail-on", "slices", "--nncov-out", "run")
    assert result.ret == pytest.ExitCode.TESTS_FAILED and "gate failed" in result.stdout.str()
    assert nncov.check(pytester.path / "run").slices


def test_the_spread_leaves_out_padding():
    values = torch.tensor([[[1.0], [5.0], [torch.nan]], [[2.0], [2.0], [8.0]]])
    is_real = torch.tensor([[True, True, False], [True, True, True]])
    assert spread_over_positions(values, is_real)[:, 0].tolist() == pytest.approx([2, 8**0.5])
