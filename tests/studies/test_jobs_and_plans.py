import json

import pytest
import torch
import xxhash

import nncov
from nncov.studies.common.folder import JobRecord, StudyFolder
from nncov.studies.common.jobs import Job, JobKind
from nncov.studies.registry import find_study
from tests.support.awkward import mlp


def tiny_plan(**parameters):
    generator = torch.Generator().manual_seed(0)
    data = {"train": torch.rand(50, 4, generator=generator), "test": torch.rand(20, 4, generator=generator)}
    return {"data": {"d": data}, "models": [{"model": mlp()}], **parameters}


def test_a_key_is_the_hash_of_the_stored_name_and_the_inputs():
    def key_of(text):
        return xxhash.xxh3_128_hexdigest(text.encode())

    first = Job("any name", JobKind("one", print), {"seed": 1}, row_labels={"model": "m"})
    second = Job("another", JobKind("two", repr), {"weights": first}, {"size": 2})
    assert first.key == key_of('["one", {"seed": 1}]')
    assert second.key == key_of(f'["two", {{"size": 2, "weights": "{first.key}"}}]')
    assert second.dependencies == [first]


def test_a_plan_keeps_numbers_as_they_were_written():
    plan = find_study("depth").load_plan("smoke", None, tiny_plan(thresholds=(0, 1.0), **{"top-k": [2]}))
    assert json.dumps([plan.parameters.thresholds, plan.parameters.top_k]) == "[[0, 1.0], [2]]"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"repeats": True}, "repeats: True is not allowed"),
        ({"thresholds": ["high"]}, "thresholds.0: 'high' is not allowed"),
        ({"modles": []}, "Did you mean 'models'"),
        ({"models": []}, "at least 1 item"),
        ({"models": ["zoo:lenet1"]}, "models.0: a table is needed"),
        ({"models": [{"model": "zoo:lenet1", "epoch": 1}]}, "Did you mean 'epochs'"),
        ({"models": [{"model": "zoo:lenet1", "sweeps": ["wide"]}]}, "'depth' or 'width'"),
        ({"models": [{"model": "zoo:lenet1"}] * 2}, "two models of one name"),
        ({"data": {"d": {"train": "a.npz"}}}, "data.d: 'test' is missing"),
        ({"data": {"d": {"train": "a.npz", "test": "b.npz", "limt": 5}}}, "Did you mean 'limit'"),
        ({"data": {"d": {"train": "a.npz", "test": "b.npz", "limit": "few"}}}, "data.d: limit= must be a whole number"),
    ],
)
def test_a_wrong_plan_is_named(change, message):
    with pytest.raises(nncov.UsageError, match=message):
        find_study("depth").load_plan("smoke", None, {**tiny_plan(), **change})


@pytest.mark.parametrize("text", ["", "[]", '{"result": 5}', '{"name": "meas'])
def test_a_damaged_record_counts_as_none(text, tmp_path):
    folder = StudyFolder(tmp_path)
    folder.write_record("abc", JobRecord(name="a job", result={"rows": []}))
    assert json.loads((tmp_path / "tasks" / "abc.json").read_text()).keys() == {"format", "version", "name", "result"}
    (tmp_path / "tasks" / "abc.json").write_text(text)
    assert folder.read_record("abc").result is None


def test_warning_codes_survive_resuming(tmp_path):
    plan = tiny_plan(size=40, criteria=["nc", "dsc"], repeats=1)
    plan["data"]["d"]["test"] = torch.rand(40, 4)
    plan["models"][0]["model"] = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1))
    first, resumed = (nncov.study("diversity", tmp_path, preset="smoke", plan=plan) for _ in range(2))
    assert "criterion-undefined" in [warning.code for warning in resumed.warnings]
    assert resumed.to_dict()["warning_codes"] == first.to_dict()["warning_codes"]
    assert len(resumed.to_frame()) == len(resumed.rows) > 0


def test_a_plan_chooses_among_the_weights_of_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings_for(weights):
        plan = tiny_plan(models=[{"model": model, "weights": weights}])
        return find_study("depth").load_plan("smoke", None, plan).fixed_settings()

    model = mlp()
    averaged = {key: value + 1 for key, value in model.state_dict().items()}
    torch.save({"model": model.state_dict(), "ema": averaged}, "last.pt")
    settings = settings_for("last.pt:ema")
    assert settings == settings_for(f"{tmp_path}/last.pt:ema")
    assert settings != settings_for("last.pt:model")
    torch.save({"ema": model.state_dict()}, "last.pt")
    assert settings != settings_for("last.pt:ema")
    assert not nncov.study(
        "depth", "out", preset="smoke", plan=tiny_plan(models=[{"model": model, "weights": "last.pt:ema"}])
    ).failures
