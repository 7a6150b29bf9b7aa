import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics
from torch import nn
from torch.utils.data import StackDataset

import nncov
from nncov.tasks.multilabel import Multilabel

NAMES = ["beach", "night sky", "people"]
LOGITS = torch.tensor([[3.0, -3, 3], [-3, 3, -3], [-3, -3, 0.5]])
QUICK = {"criteria": "nc"}


def identity():
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.eye(3)
    return layer


@pytest.mark.parametrize("ends_in_sigmoid", [False, True])
def test_the_task_is_inferred_and_equals_scikit_learn(ends_in_sigmoid):
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 5))
    x, y = 3 * torch.randn(50, 4), (torch.rand(50, 5) < 0.4).float()
    run = nncov.measure(nn.Sequential(network, nn.Sigmoid()) if ends_in_sigmoid else network, (x, y), **QUICK)
    predicted = (network(x) > 0).numpy()
    expected = [metrics.f1_score(y, predicted, average=average, zero_division=0) for average in ("micro", "macro")]
    assert run.task == "multilabel" and not run.warnings and list(run.metrics.values()) == pytest.approx(expected)
    assert run.table.failed.tolist() == (predicted != y.numpy()).any(1).tolist()
    assert run.table.to_frame().error.mean() == pytest.approx(metrics.hamming_loss(y, predicted))


@settings(max_examples=15)
@given(arrays(bool, st.tuples(st.just(2), st.integers(1, 6), st.integers(2, 4))).filter(np.any))
def test_f1_equals_scikit_learn_for_any_decisions(decisions):
    expected, predicted = decisions.astype(int)
    task = Multilabel()
    task.facts["classes"] = expected.shape[1]
    found = task.summarise(task.judge_batch(predicted.astype(float), list(expected)))
    for name, average in [("f1", "micro"), ("f1_macro", "macro")]:
        assert found[name] == pytest.approx(metrics.f1_score(expected, predicted, average=average, zero_division=0))


@pytest.mark.parametrize(
    "labels",
    [
        [["beach", "People"], ["night sky"], []],
        [[0, 2], [1], []],
        ["beach;people", "night sky", "[]"],
        ["['beach', 'people']", "['night sky']", "[]"],
        ["1 0 1", "[0, 1, 0]", "False,False,False"],
    ],
)
def test_every_way_to_write_the_labels(labels, tmp_path):
    data = pd.DataFrame(LOGITS.numpy(), columns=list("abc")).assign(label=labels)
    data.to_csv(tmp_path / "test.csv", index=False)
    for test in (tmp_path / "test.csv", StackDataset(LOGITS, labels), (LOGITS, labels)):
        frame = nncov.measure(identity(), test, task="multilabel", classes=NAMES, **QUICK).table.to_frame()
        assert frame.label.tolist() == ["beach, people", "night sky", "no class"]
        assert frame.failed.tolist() == [False, False, True]


def test_a_column_for_each_class_and_a_threshold():
    data = pd.DataFrame(LOGITS.numpy(), columns=list("abc")).assign(people=[1, 0, 0], beach=[1, 0, 0], night=[0, 1, 0])
    job = {"task": "multilabel", "label": "people,night,beach", "classes": ["beach", "night", "people"], **QUICK}
    assert nncov.measure(identity(), data, **job).metrics["f1"] == pytest.approx(6 / 7)
    assert nncov.measure(identity(), data, threshold=0.7, **job).metrics["f1"] == 1


@pytest.mark.parametrize(
    ("label", "message"), [(["dog"], "class 'dog'"), ([7], "class '7'"), ([1, 0, 0, 1], "4 values")]
)
def test_bad_labels_are_named(label, message):
    with pytest.raises(nncov.NncovError, match=f"input 1 .*{message}"):
        nncov.measure(identity(), (LOGITS, [[], label, []]), task="multilabel", classes=NAMES, **QUICK)


def test_rank_starts_with_the_least_sure_decision_and_unused_options_are_named():
    ranking = nncov.rank(identity(), LOGITS, task="multilabel", classes=NAMES, tolerance=1)
    assert ranking.by == "confidence" and ranking.order[0] == 2 and ranking.rows()[0]["predicted"] == "people"
    assert ranking.scores[0] == pytest.approx(1 / (1 + np.exp(-0.5)))
    assert "unused-option" in [warning.code for warning in ranking.warnings]


def test_a_run_says_what_its_confidence_means():
    run = nncov.measure(identity(), LOGITS, task="multilabel", **QUICK)
    assert run.table.scores["confidence"] == pytest.approx(1 / (1 + np.exp([-3, -3, -0.5])))
    assert "least sure class" in run.notes[0]


def test_only_clear_and_right_decisions_can_be_broken():
    task = Multilabel()
    task.class_names = dict(enumerate("abcd"))
    seed = np.array([0.9, 0.1, 0.6, 0.9])
    target = task.fuzz_target(np.array([1, 0, 1, 0]), seed)
    assert target.tolist() == [1, 0, -1, -1] and not task.compare(target, seed).failures
    assert not task.compare(target, np.array([0.4, 0.6, 0.0, 0.0])).failures
    assert task.compare(target, np.array([0.2, 0.8, 0.0, 0.0])).failures == {0: "lost a", 1: "added b"}
    assert task.fuzz_target(np.array([0, 1, 1, 0]), seed) is None


def test_fuzzing_finds_a_class_that_depends_on_brightness(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[2].weight.data = torch.tensor([[100.0], [0.0]])
    model[2].bias.data = torch.tensor([-50.0, 5.0])
    images = torch.rand(4, 1, 16, 16) * 0.2 + 0.42
    job = {"classes": ["day", "outdoors"], "mutators": "brightness", "budget": 100, "out": tmp_path / "found"}
    campaign = nncov.fuzz(model, (images, torch.ones(4, 2)), **job)
    assert {finding.failure for finding in campaign.findings} == {"lost day"}
    assert len(campaign.findings) == nncov.replay(tmp_path / "found", model).still_failing
