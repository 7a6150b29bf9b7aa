"""Shards, and profiles."""

import copy

import numpy as np
import pytest
import torch

import nncov
from tests.support.awkward import mlp


def assert_same_run(found, expected):
    assert [r.label for r in found.criteria] == [r.label for r in expected.criteria]
    assert [r.value for r in found.criteria] == pytest.approx([r.value for r in expected.criteria], rel=1e-6)
    assert (found.accuracy, found.warnings) == (expected.accuracy, expected.warnings)
    assert found.table.index.tolist() == expected.table.index.tolist()
    assert found.table.fingerprint == expected.table.fingerprint
    for name, values in expected.table.scores.items():
        np.testing.assert_allclose(found.table.scores[name], values, rtol=1e-3, atol=1e-5)
    assert [(x.inputs, x.missed) for x in found.layers] == [(x.inputs, x.missed) for x in expected.layers]
    assert found._samples == expected._samples


@pytest.fixture(scope="module")
def profile(digits):
    return nncov.fit(digits[0], digits[1])


def test_shards_combine_to_one_run_in_any_order_and_in_stages(digits, profile, tmp_path):
    model, _, test = digits
    for index in range(3):
        nncov.measure(model, test, profile=profile, shard=f"{index}/3").save(tmp_path / str(index))
    two = nncov.combine(tmp_path / "2", tmp_path / "0")
    assert "This is 2 of 3 shards. Missing: 1." in two.warnings
    assert_same_run(nncov.combine([two, tmp_path / "1"]), nncov.measure(model, test, profile=profile))


def test_different_suites_follow_one_another(digits, profile):
    model, _, (x, y) = digits
    parts = [nncov.measure(model, (x[rows], y[rows]), profile=profile) for rows in (slice(200), slice(200, None))]
    before = parts[0].to_dict()
    whole = nncov.measure(model, (x, y), profile=profile)
    assert_same_run(nncov.combine(*parts), whole)
    assert_same_run(nncov.combine(*parts), whole)
    assert parts[0].to_dict() == before


def test_an_empty_shard_adds_nothing():
    model, x = mlp(), torch.randn(2, 4)
    shards = [nncov.measure(model, x, shard=(index, 3)) for index in (2, 1, 0)]
    assert_same_run(nncov.combine(*shards), nncov.measure(model, x))


def test_combining_can_leave_the_samples_out(cli, tmp_path):
    for name in ("first", "second"):
        nncov.measure("zoo:lstm", ([f"the {name} secret"], [0]), criteria="nc").save(tmp_path / name)
    nncov.combine("first", "second", out="whole")
    assert cli("combine", "first", "second", "--out", "private", "--no-samples")[0] == 0
    assert (tmp_path / "whole").read_bytes().count(b"secret") >= 2
    assert b"secret" not in (tmp_path / "private").read_bytes() and nncov.Run.load("private").inputs == 2


def test_what_differs_is_named():
    model, x, reference = mlp(), torch.randn(20, 4), torch.randn(30, 4)
    usual = {"model": model, "test": x, "train": reference, "criteria": ["nc", "kmnc"], "shard": "1/2"}
    first = nncov.measure(**{**usual, "shard": "0/2"})
    nudged = copy.deepcopy(model)
    nudged[0].bias.data[0] += 1e-6
    for change, message in [
        ({"model": nudged}, "the weights"),
        ({"train": reference[:29]}, r"the reference data \(30 inputs, \w+ and 29 inputs"),
        ({"reduce": "max"}, r"reduce= \(mean and max\)"),
        ({"mean": 0.5}, r"mean= \(none and 0.5\)"),
        ({"layers": "0"}, r"layers= \(none and 0\)"),
        ({"seed": 1}, "seed="),
        ({"criteria": ["nc", "kmnc:k=5"]}, "only one has kmnc, kmnc:k=5"),
        ({"shard": "0/2"}, "same inputs"),
        ({"shard": "1/3"}, "splits into 2, 3"),
        ({"shard": None}, "same inputs"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.combine(first, nncov.measure(**{**usual, **change}))


@pytest.mark.parametrize("spec", ["cc:radius=1", "nlc:greedy=true"])
def test_order_dependent_criteria_are_refused(spec):
    model = mlp()
    with pytest.raises(nncov.NncovError, match="depends on the order"):
        nncov.combine(*(nncov.measure(model, torch.randn(9, 4), criteria=spec) for _ in range(2)))


def test_a_profile_serves_criteria_that_it_was_not_made_for(digits, tmp_path):
    model, train, test = digits
    nncov.measure(model, test, train=train, profile=tmp_path / "p", criteria="nc")
    criteria = ["kmnc:k=7", "nbc:sigma=1", "cc", "lsc", "dsc", "region:k=2,anchors=300", "nlc:prior=true"]
    reused = nncov.measure(model, test, profile=tmp_path / "p", criteria=criteria)
    assert_same_run(reused, nncov.measure(model, test, train=train, criteria=criteria))
    assert len(reused._reference_samples) == 1200


def test_a_greedy_prior_has_to_be_asked_for_when_fitting(digits, profile):
    model, train, test = digits
    spec = "nlc:greedy=true,prior=true,step=50"
    with pytest.raises(nncov.CannotFit, match="fit it again"):
        nncov.measure(model, test, profile=profile, criteria=spec)
    reused = nncov.measure(model, test, profile=nncov.fit(model, train, criteria=spec), criteria=spec)
    assert_same_run(reused, nncov.measure(model, test, train=train, criteria=spec))


def test_a_profile_of_other_weights_or_settings_is_refused(digits, profile):
    model, _, test = digits
    with pytest.raises(nncov.NncovError, match="the weights"):
        nncov.measure("zoo:digits-cnn", test, profile=profile)
    with pytest.raises(nncov.NncovError, match=r"activations= \(false and true\)"):
        nncov.measure(model, test, profile=profile, activations=True)
