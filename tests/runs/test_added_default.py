"""Runs and checkpoints whose default criteria lack `lrc` go together with those that have it."""

from xml.etree import ElementTree

import pytest

import nncov
from nncov.capture import blocks
from nncov.criteria.registry import create_criterion
from nncov.runs import resume as resuming
from tests.fixtures import stored
from tests.released.support import STORED
from tests.runs.test_resuming import interrupt

RELEASED = ["nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "mdsc", "nlc", "region"]


@pytest.fixture(scope="module")
def job():
    return {"model": stored.model(), "test": stored.reference()[::-1] // 2, "train": stored.reference()}


def values(run):
    return {result.label: result.value for result in run}


@pytest.mark.parametrize("order", [1, -1])
def test_shards_combine_and_pass_the_gates(job, order):
    complete = nncov.measure(**job)
    shards = [nncov.measure(**job, criteria=RELEASED, shard="0/2"), nncov.measure(**job, shard="1/2")]
    combined = nncov.combine(*shards[::order])
    assert values(combined) == pytest.approx(values(complete) | {"lrc": None})
    assert "measure that part again" in combined["lrc"].reason
    assert complete["lrc"].value is not None and nncov.diff(complete, combined, max_drop=0).passed


def test_other_criteria_must_still_be_shared(job):
    shards = [nncov.measure(**job, criteria=names, shard=(n, 2)) for n, names in enumerate([["nc"], ["nc", "lrc"]])]
    with pytest.raises(nncov.NncovError, match="only one has lrc"):
        nncov.combine(*shards)


def test_a_baseline_without_it_fails_no_gate(job, tmp_path):
    baseline = nncov.measure(**job, criteria=RELEASED)
    diff = nncov.diff(baseline, nncov.measure(**job), max_drop=["0", "lrc=0"], junit=tmp_path / "junit.xml")
    assert diff.passed and "criteria-not-compared" in diff.to_dict()["warning_codes"]
    assert ElementTree.parse(tmp_path / "junit.xml").find("testsuite").get("failures") == "0"


@pytest.mark.parametrize(("stage", "is_defined"), [("Reference", True), ("Suite", False)])
def test_a_checkpoint_without_it_resumes(job, tmp_path, monkeypatch, stage, is_defined):
    monkeypatch.setattr(resuming, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(resuming, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(blocks, "BLOCK_INPUTS", 16)
    expected = values(nncov.measure(**job, batch_size=8))
    interrupt(stage, 24, **job, criteria=RELEASED, out=tmp_path / "run", batch_size=8)
    run = nncov.measure(**job, out=tmp_path / "run", resume=True, batch_size=8)
    assert values(run) == expected | {"lrc": expected["lrc"] if is_defined else None}


def test_a_profile_of_format_1_gives_it():
    criterion = create_criterion("lrc")
    profile = nncov.Profile.load(STORED / "released" / "images.profile")
    criterion.fit(profile._reference)
    criterion.update(nncov.Activations(profile._reference.sample))
    assert criterion.value() == 1


def test_it_guides_the_fuzzer(job):
    campaign = nncov.fuzz(job["model"], job["train"][:4], train=job["train"], guide="lrc", budget=60)
    assert campaign.evaluations == 60 and campaign.coverage
