"""`diff` tests two models against each other, overall and by class, slice and group."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import nncov
from nncov.runs.paired_test import mcnemar_p
from tests.support.planted import sides, sides_classifier


def reading_columns(start):
    """A model whose three logits are three columns of the input."""
    model = torch.nn.Linear(7, 3, bias=False)
    model.weight.data = torch.eye(7)[start : start + 3]
    return model


def runs(outcomes, labelled=True):
    """Each outcome is (label, A's prediction, B's prediction, count)."""
    label, a, b = np.repeat([outcome[:3] for outcome in outcomes], [outcome[3] for outcome in outcomes], axis=0).T
    x = np.hstack([np.eye(3)[a], np.eye(3)[b], np.arange(len(a))[:, None]]).astype(np.float32)
    return [nncov.measure(reading_columns(start), (x, label) if labelled else x, criteria="nc") for start in (0, 3)]


# B loses 10 inputs of class 0, and wins 7 and loses 1 of class 1. Class 2 stays.
OUTCOMES = [(0, 0, 0, 10), (0, 0, 1, 10), (1, 0, 1, 7), (1, 1, 2, 1), (1, 1, 1, 12), (2, 2, 2, 10)]


@given(st.integers(0, 300), st.integers(1, 300))
def test_mcnemar_is_the_two_sided_binomial_test(failing, passing):
    assert mcnemar_p(failing, passing) == pytest.approx(binomtest(failing, failing + passing).pvalue)


def test_by_hand(tmp_path):
    diff = nncov.diff(*runs(OUTCOMES), markdown=tmp_path / "diff.md")
    values = diff.to_dict()
    overall = values["overall"]
    assert (overall["newly_failing"], overall["newly_passing"], overall["verdict"]) == (11, 7, None)
    assert overall["p"] == pytest.approx(binomtest(7, 18).pvalue) and overall["agreement"] == values["agreement"]
    # Holm's method doubles the smaller of the two p-values. Class 2 has no changed outcome, so it does not count.
    assert [row["p"] for row in values["classes"]] == pytest.approx([2 * 2 / 2**10, 2 * 9 / 2**8, 1])
    assert [row["verdict"] for row in values["classes"]] == ["worse", None, None]
    assert [(row["a"], row["b"]) for row in values["classes"]] == [(1, 0.5), (0.65, 0.95), (1, 1)]
    assert values["slices"] == values["groups"] == []
    text = (tmp_path / "diff.md").read_text()
    assert "Overall, chance can explain" in text and "B is worse on: class 0." in text


def test_without_labels_classes_are_those_that_a_predicts(tmp_path):
    diff = nncov.diff(*runs(OUTCOMES, labelled=False), min_agreement=0.7, markdown=tmp_path / "diff.md")
    assert [change.agreement for change in diff.parts] == pytest.approx([10 / 27, 12 / 13, 1])
    assert diff.overall.p is None and diff.agreement == 32 / 50 and not diff.passed
    assert "Agreement by class" in (tmp_path / "diff.md").read_text()


def test_two_suites_have_no_paired_test():
    first, second = runs(OUTCOMES)[0], runs(OUTCOMES[:3])[0]
    values = nncov.diff(first, second).to_dict()
    assert values["overall"] is None and "p" not in values["classes"][0]


def test_a_regression_is_found_in_its_slice_and_its_group(cli):
    weak = sides_classifier()
    sound = copy.deepcopy(weak)
    sound[-1].bias.data.zero_()
    test = sides(400, 2, dark=80)
    metadata = pd.DataFrame({"time": ["night"] * 80 + ["day"] * 320})
    nncov.measure(sound, test, criteria="nc", out="a.nncov")
    diagnosis = nncov.check(weak, test, criteria="nc", metadata=metadata, out="b.nncov")
    code, out, _ = cli("diff", "a.nncov", "b.nncov", "--json", "diff.json", "--html", "diff.html")
    values = json.loads(Path("diff.json").read_text())
    first = values["slices"][0]
    assert (first["run"], first["verdict"], first["inputs"]) == ("b", "worse", diagnosis.slices[0].inputs.tolist())
    assert first["a"] == 1 and 0.3 < first["tested"] / first["size"] < 0.7
    groups = {group["value"]: group for group in values["groups"]}
    assert (groups["night"]["newly_failing"], groups["night"]["verdict"]) == (test[1][:80].sum(), "worse")
    assert (groups["day"]["verdict"], groups["day"]["size"]) == (None, 320)
    assert code == 0 and "B's slice: " in out and "time = night" in out
    reverse = nncov.diff("b.nncov", "a.nncov").to_dict()["slices"][0]
    assert (reverse["run"], reverse["verdict"], reverse["p"]) == ("a", "better", first["p"])
