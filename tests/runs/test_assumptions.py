"""Guesses reach every result, file and report, and a profile knows its encoder."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nncov
from nncov.results import Assumption

X = torch.rand(12, 4, generator=torch.Generator().manual_seed(0))
GUESS = Assumption("weights", "The averaged weights are used.", "weights")
TEXTS = ["a", "bb", "ccc"]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return replace(nncov.load_model(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 3))), assumptions=(GUESS,))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("measure", {}),
        ("fit", {}),
        ("layers", {}),
        ("extract", {}),
        ("rank", {}),
        ("minimize", {}),
        ("attack", {"attacks": "fgsm:eps=0.1"}),
        ("robustness", {"limit": 1, "batches": 3}),
        ("train", {"epochs": 1}),
    ],
)
def test_every_result_lists_them(model, name, options):
    result = getattr(nncov, name)(model, (X, torch.arange(12) % 3), **options)
    assert GUESS in result.assumptions
    assert {"about": "weights", "message": GUESS.message, "option": "weights"} in result.to_dict()["assumptions"]


def test_they_last_through_files_shards_and_diffs(model, tmp_path):
    plain = replace(model, assumptions=())
    nncov.fit(model, X, profile=tmp_path / "profile")
    for shard in range(2):
        options = {"profile": tmp_path / "profile", "shard": (shard, 2), "out": tmp_path / str(shard)}
        nncov.measure(plain, X, criteria="nc", **options)
    combined = nncov.combine(tmp_path / "0", tmp_path / "1")
    assert [assumption.about for assumption in combined.assumptions] == ["task", "weights"]
    comparison = nncov.diff(nncov.measure(plain, X), nncov.measure(model, X))
    assert comparison.assumptions[1:] == (replace(GUESS, message=f"B: {GUESS.message}"),)


def test_reports_name_the_option_in_the_callers_terms(model, cli, tmp_path):
    nncov.measure(model, X, out=tmp_path / "run", markdown=tmp_path / "run.md", html=tmp_path / "run.html")
    for name in ("run.md", "run.html"):
        assert "The averaged weights are used. Override with weights=." in (tmp_path / name).read_text()
    assert "The averaged weights are used. Override with --weights." in cli("report", tmp_path / "run")[1]


def scaled_lengths(scale):
    return lambda texts: np.array([[scale * len(text)] * 4 for text in texts], np.float32)


def test_a_profile_refuses_another_encoder(model, tmp_path):
    nncov.fit(model, TEXTS, encode=scaled_lengths(1), profile=tmp_path / "profile")
    options = {"profile": tmp_path / "profile", "criteria": "nbc"}
    assert nncov.measure(model, TEXTS, encode=scaled_lengths(1), **options)["nbc"].value == 0
    assert nncov.measure(model, scaled_lengths(1)(TEXTS), **options)["nbc"].value == 0
    for other in (scaled_lengths(2), lambda texts: torch.ones(len(texts), 4)):
        with pytest.raises(nncov.NncovError, match="encode="):
            nncov.measure(model, TEXTS, encode=other, **options)


def test_a_profile_refuses_a_table_without_its_encoder(model):
    frame = pd.DataFrame(X.numpy(), columns=list("abcd"))
    profile = nncov.fit(model, frame, encode=lambda rows: 2 * rows.to_numpy())
    with pytest.raises(nncov.NncovError, match="encode="):
        nncov.measure(model, frame, profile=profile)
