import csv
import io
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nncov
from nncov.capture import blocks
from nncov.selection.priority import apfd
from tests.support import naive
from tests.support.awkward import identity, mlp
from tests.support.hostile import HOSTILE, hostile_folder, hostile_model

# Gini 0.5, 0.54, 0.515, 0.5; margins 0, 0.3, 0.45, 0; entropies 0.69, 0.90, 0.89, 0.69.
P = torch.tensor([[0.5, 0.5, 1e-12], [0.6, 0.3, 0.1], [0.65, 0.2, 0.15], [0.5, 0.5, 1e-12]], dtype=torch.float64)


@pytest.mark.parametrize(("by", "order"), [("gini", (1, 2, 0, 3)), ("margin", (0, 3, 1, 2)), ("entropy", (1, 2, 0, 3))])
def test_uncertainties_by_hand(by, order):
    ranking = nncov.rank(identity(3), P.log(), by=by, keep_copies=True)
    assert ranking.order == order and ranking.apfd is None
    first = {"gini": 0.54, "margin": 0, "entropy": -sum(p * math.log(p) for p in (0.6, 0.3, 0.1))}[by]
    assert ranking.scores[0] == pytest.approx(first)


def test_apfd_by_hand_over_the_labelled_inputs():
    assert apfd(np.array([True, False, True, False, False])) == pytest.approx(1 - 4 / 10 + 1 / 10)
    assert nncov.rank(identity(3), (P.log(), [0, -1, 2, 0])).apfd == pytest.approx(1 - 1 / 3 + 1 / 6)
    assert nncov.rank(identity(3), (P.log(), [0, 0, 0, 0])).apfd is None


def test_random_orders_are_seeded_and_fall_in_the_stated_range():
    model, data = mlp(), (torch.randn(200, 4), torch.arange(200) % 3)
    first, again, other = (nncov.rank(model, data, by="random", seed=seed) for seed in (0, 0, 1))
    assert first.order == again.order != other.order and sorted(first.order) == list(range(200))
    rng, failed = np.random.default_rng(0), np.arange(200) < first.failures
    values = [apfd(rng.permutation(failed)) for _ in range(4000)]
    assert first.apfd_random == pytest.approx(np.quantile(values, [0.025, 0.975]), abs=0.003)


@given(st.integers(0, 99))
def test_coverage_order_against_plain_greedy(seed):
    rows = np.random.default_rng(seed).normal(size=(12, 14))
    left, covered, expected = list(range(12)), set(), []
    while left:
        best = max(left, key=lambda row: (len(naive.top(rows[row], 3) - covered), -row))
        covered |= naive.top(rows[best], 3)
        expected.append(left.pop(left.index(best)))
    assert list(nncov.rank(identity(14), rows, by="coverage", criteria="tknc:k=3").order) == expected


def test_inputs_without_a_score_come_first():
    x = P.log()
    x[3, 0] = torch.nan
    ranking = nncov.rank(identity(3), x)
    assert ranking.order == (3, 1, 2, 0) and ranking.to_dict()["scores"][0] is None


@pytest.mark.parametrize(("inputs", "width"), [(2, 5), (4, 9), (300, 6)])
def test_geometric_diversity(inputs, width, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_INPUTS", 7)
    rows = np.random.default_rng(0).normal(size=(inputs, width)) + 1000
    v = (rows - rows.min(0)) / np.ptp(rows, axis=0)
    padded = np.hstack([rows, np.ones((inputs, 1))])
    expected = np.linalg.slogdet(v @ v.T if inputs <= width else v.T @ v)[1]
    assert nncov.diversity(identity(width + 1), padded, batch_size=7) == pytest.approx(expected)
    assert nncov.diversity(identity(width + 1), padded[[0, 1, 1]]) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "ginni"}, "Did you mean 'gini'"),
        ({"by": "dsa"}, "train="),
        ({"by": "coverage", "criteria": "nlc"}, "shares"),
        ({"criteria": "nc"}, "by='coverage'"),
        ({"task": "other"}, "needs a classifier"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.rank(mlp(), torch.randn(5, 4), **options)


def test_csv_and_json(cli, demo, model_flags):
    flags = [*model_flags, "--test", demo / "full.npz", "--by", "surprise", "--profile", demo / "train.profile"]
    code, out, _ = cli("rank", *flags, "--out", "-", "--top", 5)
    rows, found = list(csv.DictReader(io.StringIO(out))), json.loads(cli("rank", *flags, "--json", "-")[1])
    assert code == 0 and [int(row["index"]) for row in rows] == found["order"][:5]
    assert (
        found["apfd"] > found["apfd_random_range"][1]
        and found["apfd_random"] == 0.5
        and "APFD" in cli("rank", *flags)[1]
    )


def test_names_are_no_formulas(tmp_path):
    from nncov.io.spreadsheet import format_csv

    folder = hostile_folder(tmp_path)
    ranking = nncov.rank(hostile_model(1), folder, classes=[HOSTILE, "@cmd"])
    for row in csv.DictReader(io.StringIO(format_csv(ranking.rows()))):
        assert row["file"].startswith("./=") and (folder / row["file"]).is_file()
        assert (row["predicted"], row["label"]) == ("'@cmd", f"'{HOSTILE}")
    assert "<u>" not in ranking._repr_html_() and "&lt;u&gt;" in ranking._repr_html_()
