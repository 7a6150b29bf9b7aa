import json
import re

import pytest
import torch
from torch import nn

import nncov

EYE = torch.eye(4)


def line(weights=EYE):
    model = nn.Linear(4, 4, bias=False)
    model.weight.data = weights.clone()
    return model


def run(rows, model=None, **options):
    return nncov.measure(model or line(), (EYE[rows], rows), **{"criteria": ["tknc:k=1", "tknp", "nlc"], **options})


def test_what_only_one_suite_covers():
    found = nncov.diff(run([0, 1, 2]), run([2, 3]))
    share, patterns, score = found.criteria
    assert found.compares == "suites" and (share.a, share.b, share.change) == (0.75, 0.5, -0.25)
    assert (share.only_a, share.only_b, share.layers) == (2, 1, {"linear": (2, 1)})
    assert (patterns.only_a, patterns.only_b, score.only_a) == (2, 1, None)


@pytest.mark.parametrize(
    ("gates", "passed"),
    [
        ({"max_drop": 0.25}, True),
        ({"max_drop": "24%"}, False),
        ({"max_drop": ["0", "tknc=0.3"]}, True),
        ({"max_drop": {"tknp": 0}}, False),
        ({"max_drop": {"tknp": 1, "accuracy": 0}}, True),
        ({"fail_under": {"tknc": 0.6}}, False),
    ],
)
def test_gates_on_a_drop(gates, passed):
    assert nncov.diff(run([0, 1, 2]), run([2, 3]), **gates).passed == passed
    assert nncov.diff(run([2, 3]), run([0, 1, 2]), **gates).passed


def test_two_versions_of_a_model():
    old, new = run([0, 1, 2, 3, 1], line(EYE[[0, 1, 3, 2]])), run([0, 1, 2, 3, 1], line(EYE[[1, 0, 2, 3]]))
    found = nncov.diff(old, new, max_new_failures=2)
    assert (found.compares, found.newly_failing, found.newly_passing) == ("models", (0, 1, 4), (2, 3))
    assert [(row["a"], row["b"]) for row in found.classes] == [(1, 0), (1, 0), (0, 1), (0, 1)]
    assert found.accuracy.change == pytest.approx(-0.2) and found.criteria[0].only_a is None
    assert not found.passed and nncov.diff(old, new, max_new_failures=3).passed


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: run([0, 2], line(2 * EYE)), "the weights.*the suite"),
        (lambda: run([0, 1], reduce="max"), "reduce="),
        (lambda: run([0, 1], train=EYE), "the reference data"),
        (lambda: run([0, 1], criteria="nc"), "share none"),
    ],
)
def test_runs_that_cannot_be_compared(other, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.diff(run([0, 1]), other())


def test_new_failures_need_one_suite():
    with pytest.raises(nncov.UsageError, match="same labelled suite"):
        nncov.diff(run([0]), run([1]), max_new_failures=0)


def test_the_lost_training_inputs_are_the_sevens(cli, demo, digits, full_run):
    code, out, err = cli("diff", full_run, demo / "run.nncov", "--max-drop", "region=2%", "--json", "-")
    found = json.loads(out)
    assert code == 3 and "region fell by" in err and found["gained_anchors"] == []
    assert (digits[1][1][found["lost_anchors"]] == 7).mean() > 0.95
    assert "class 7" in cli("diff", full_run, demo / "run.nncov")[1]


def test_agreement():
    old, new = run([0, 1, 2, 3, 3]), run([0, 1, 2, 3, 3], line(EYE[[1, 0, 2, 3]]))
    found = nncov.diff(old, new, min_agreement=0.6)
    assert (found.changed, found.agreement, found.passed) == ((0, 1), 0.6, True)
    assert not nncov.diff(old, new, min_agreement=0.7).passed and nncov.diff(old, old, min_agreement=1).passed
    with pytest.raises(nncov.UsageError, match="same suite"):
        nncov.diff(old, run([0]), min_agreement=1)


def test_two_runs_of_one_name_are_told_apart(tmp_path, cli):
    torch.manual_seed(0)
    old, new = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    x, other_x = torch.randn(2, 8, 2)
    first = nncov.measure(old, x, criteria="nc", out=tmp_path / "old.nncov")
    for model, inputs, difference in [(new, x, "weights"), (old, other_x, "inputs")]:
        second = nncov.measure(model, inputs, criteria="nc", out=tmp_path / "new.nncov")
        nncov.diff(first, second, markdown=tmp_path / "diff.md")
        names = re.findall(rf"[AB]: (.*{difference} \w{{8}})", (tmp_path / "diff.md").read_text())
        assert len(set(names)) == 2
    _, printed, _ = cli("diff", tmp_path / "old.nncov", tmp_path / "new.nncov")
    assert "old.nncov" in printed and "new.nncov" in printed
