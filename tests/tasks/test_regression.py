"""Regression equals scikit-learn, and carries the tests of what every task with an error shares."""

import copy
import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn

import nncov
from nncov.capture import blocks
from nncov.runs import resume

QUICK = {"criteria": "nc"}


def regressor(outputs=1):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, outputs))


def noisy_data(model, count=60):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    outputs = model(x).detach()
    return x, (outputs + 0.1 * torch.randn_like(outputs)).squeeze(1)


def shifted(model, amount):
    other = copy.deepcopy(model)
    other[-1].bias.data += amount
    return other


@pytest.mark.parametrize("outputs", [1, 3])
def test_metrics_equal_scikit_learn(outputs):
    model = regressor(outputs)
    x, y = noisy_data(model)
    y[5] = torch.nan
    run = nncov.measure(model, (x, y), batch_size=7, **QUICK)
    pair = np.delete(y.numpy(), 5, 0), np.delete(model(x).detach().numpy(), 5, 0)
    expected = [metrics.mean_absolute_error(*pair), metrics.root_mean_squared_error(*pair), metrics.r2_score(*pair)]
    assert run.task == "regression" and run.to_dict()["labelled"] == 59 and not run.table.failed.any()
    assert list(run.metrics.values()) == pytest.approx(expected, rel=1e-4)
    assert [len(table.rows) for table in run.metric_tables] == ([3] if outputs == 3 else [])


def test_a_tolerance_makes_failures_and_nan_fails_the_gate():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    x = torch.tensor([[1.0], [2.0], [3.0]])
    run = nncov.measure(model, (x, [1, 4, 7]), tolerance=2, **QUICK)
    frame = run.table.to_frame()
    assert frame.failed.tolist() == [False, False, True] and frame.error.tolist() == [0, 2, 4]
    assert frame.label.tolist() == ["1", "4", "7"] and frame.predicted.tolist() == ["1", "2", "3"]
    x[0] = torch.nan
    run = nncov.measure(model, (x, [1.5, 4, 7]), fail_under="mae=100", **QUICK)
    assert run.metrics["mae"] is None and not run.passed and run.table.failed.tolist() == [True, False, False]


def test_tables_as_people_save_them(tmp_path):
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [2.0]])
    table = tmp_path / "sizes.csv"
    table.write_text("\ufeffHeight;x;Width\n2,5;1;1\n4;2;3,5\n;3;\n")
    run = nncov.measure(model, table, task="regression", label="width,height", **QUICK)
    assert [row[:2] for row in run.metric_tables[0].rows] == [["Width", 0.75], ["Height", 0.25]]
    assert "unlabelled-rows" in [warning.code for warning in run.warnings]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["1", "tall"], "input 1 .* not a number"), ([1.0, np.inf], "infinite"), ([[1, 2], [3, 4]], "a label has 2")],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.measure(regressor(), (torch.randn(2, 4), labels), task="regression", **QUICK)


def test_wide_outputs_keep_one_row_for_each_input():
    model = regressor(100)
    x, y = noisy_data(model, 8)
    run = nncov.measure(model, (x, y), task="regression", **QUICK)
    assert run.table.outcomes.rows.shape == (8, 1) and run.metrics["r2"] is None
    assert run.metrics["rmse"] == pytest.approx(float((model(x).detach() - y).square().mean().sqrt()), rel=1e-4)


def test_gates_follow_each_metrics_direction(cli, tmp_path):
    model = regressor()
    data = noisy_data(model)
    good = nncov.measure(model, data, out="good.nncov", **QUICK)
    bad = nncov.measure(shifted(model, 0.3), data, out="bad.nncov", **QUICK)
    assert good.metrics["mae"] < 0.1 < 0.25 < bad.metrics["mae"] < 0.35
    assert cli("report", "good.nncov", "--fail-under", "mae=0.2")[0] == 0
    code, _, error = cli(
        "report", "bad.nncov", "--fail-under", "mae=0.2", "--fail-under", "r2=-1e9", "--junit", "x.xml"
    )
    assert code == 3 and "above the allowed 0.2" in error and "r2 is" not in error
    cases = {case.get("name"): case.find("failure") for case in ElementTree.parse(tmp_path / "x.xml").iter("testcase")}
    assert [name for name, failure in cases.items() if failure is not None] == ["mae"] and "rmse" in cases
    assert cli("report", "good.nncov", "--fail-under", "miou=0.5")[0] == 2
    for limit, passes in [("mae=0.1", False), ("mae=0.4", True), ("mae=50%", False), ("50%", False), ("r2=0.1", False)]:
        assert nncov.diff(good, bad, max_drop=limit).passed == passes, limit
        assert nncov.diff(bad, good, max_drop=limit).passed
    overall = nncov.diff(good, bad).overall
    assert overall.verdict == "worse" and (overall.a, overall.b) == pytest.approx(
        (good.metrics["mae"], bad.metrics["mae"])
    )
    with pytest.raises(nncov.UsageError, match="tolerance"):
        nncov.diff(good, bad, max_new_failures=0)


def test_a_baseline_and_a_profile_of_the_task_other_still_serve():
    model = regressor()
    x, y = noisy_data(model)
    profile = nncov.fit(model, x, task="other")
    old = nncov.measure(model, (x, y), task="other", profile=profile, **QUICK)
    new = nncov.measure(model, (x, y), profile=profile, **QUICK)
    assert new.task == "regression"
    assert "metrics-not-compared" in [warning.code for warning in nncov.diff(old, new, max_drop="1%").warnings]


def test_shards_and_resuming_give_the_same_run(tmp_path, monkeypatch):
    model = regressor()
    data = noisy_data(model, 90)
    job = {"tolerance": 0.1, "batch_size": 1, **QUICK}
    whole = nncov.measure(model, data, **job)
    shards = [nncov.measure(model, data, shard=(number, 3), **job) for number in range(3)]
    monkeypatch.setattr(resume, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(resume, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(blocks, "BLOCK_INPUTS", 16)

    def stop(stage, done, total):
        if done >= 40:
            raise KeyboardInterrupt

    out = tmp_path / "run.nncov"
    with pytest.raises(KeyboardInterrupt):
        nncov.measure(model, data, out=out, progress=stop, **job)
    with pytest.raises(nncov.NncovError, match="tolerance"):
        nncov.measure(model, data, out=out, resume=True, **job | {"tolerance": 1})
    with pytest.raises(nncov.NncovError, match="labels"):
        nncov.measure(model, (data[0], data[1] + 1), out=out, resume=True, **job)
    nncov.measure(model, data, out=out, resume=True, **job)
    for run in (nncov.combine(shards[::-1]), nncov.Run.load(out)):
        assert run.metrics == pytest.approx(whole.metrics) and run._task_record == whole._task_record
        pd.testing.assert_frame_equal(run.table.to_frame(), whole.table.to_frame())
    assert 16 <= len(whole._task_record.drawings) <= 40
    with pytest.raises(nncov.NncovError, match="tolerance"):
        nncov.combine(shards[0], nncov.measure(model, data, shard=(1, 3), **QUICK))


def test_check_finds_a_group_with_larger_errors_and_needs_no_model(cli, tmp_path):
    model = regressor()
    x = torch.randn(600, 4)
    x[:100, 0] += 6
    noise = 0.1 * torch.randn(600)
    y = model(x).detach()[:, 0] + noise
    sites = pd.DataFrame({"site": ["far"] * 100 + ["a", "b"] * 250})
    control = nncov.check(model, (x, y), metadata=sites, **QUICK)
    assert not control.slices and not any(group.is_worse for group in control.groups)
    y[:100] += 2 * noise[:100]
    found = nncov.check(model, (x, y), metadata=sites, out="check.nncov", **QUICK)
    assert np.isin(found.slices[0].inputs, range(100)).mean() > 0.8
    assert [group.value for group in found.groups if group.is_worse] == ["far"]
    assert found.groups[0].error_rate == pytest.approx(float(3 * noise[:100].abs().mean()), rel=1e-3)
    code, output, _ = cli("check", "check.nncov", "--fail-on", "slices", "--html", "page.html", "--json", "result.json")
    assert (
        code == 3
        and "mean absolute error is" in output
        and "The largest errors" in (tmp_path / "page.html").read_text()
    )
    assert json.loads((tmp_path / "result.json").read_text())["slices"][0]["inputs"] == found.slices[0].inputs.tolist()


def test_no_samples_keeps_labels_and_predictions_out_of_words(tmp_path):
    model = regressor()
    data = torch.randn(3, 4), [71234.0, 0.5, 0.25]
    nncov.measure(model, data, out=tmp_path / "open", html=tmp_path / "open.html", **QUICK)
    nncov.measure(model, data, out=tmp_path / "private", samples=False, **QUICK)
    nncov.report(tmp_path / "open", html=tmp_path / "private.html", samples=False)
    for name in ("open", "open.html", "private", "private.html"):
        assert (b"71234" in (tmp_path / name).read_bytes()) == name.startswith("open")


def test_a_recording_is_judged_for_a_named_task():
    model = regressor().eval()
    x, y = noisy_data(model)
    with nncov.record(model, task="regression", **QUICK) as recorder:
        for inputs, targets in zip(x.split(16), y.split(16), strict=True):
            model(inputs)
            recorder.label(targets)
        model(x[:3])
    assert recorder.run.inputs == 63
    assert recorder.run.metrics["mae"] == pytest.approx(float((model(x).detach()[:, 0] - y).abs().mean()), rel=1e-4)
