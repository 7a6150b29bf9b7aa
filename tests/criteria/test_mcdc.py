import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov import Activations
from nncov.criteria.mcdc import criteria
from nncov.criteria.registry import create_criterion
from tests.support import outside
from tests.support.awkward import branching, mlp
from tests.support.spy import values_of

NAMES = ("ss", "sv", "vs", "vv")


def naive(name, first, second, pairs, flips=1, ratio=2):
    """The definition, word for word: the obligations that `pairs` of rows meet."""

    def changed(kind, a, b):
        if kind == "s":
            return (a > 0) != (b > 0)
        return (a > 0) == (b > 0) and max(abs(a), abs(b)) >= ratio * min(abs(a), abs(b)) and max(abs(a), abs(b)) > 0

    first, second, met = np.asarray(first).tolist(), np.asarray(second).tolist(), set()
    most = flips if flips >= 1 else max(1, int(flips * len(first[0])))
    for p, q in pairs:
        if sum(changed("s", a, b) for a, b in zip(first[p], first[q], strict=True)) <= (most if name[0] == "s" else 0):
            causes = [i for i in range(len(first[p])) if changed(name[0], first[p][i], first[q][i])]
            effects = [j for j in range(len(second[p])) if changed(name[1], second[p][j], second[q][j])]
            met |= set(itertools.product(causes, effects))
    return met


def held(spec, first, second):
    criterion = create_criterion(spec)
    criterion.update(Activations({"a": torch.tensor(first).float(), "b": torch.tensor(second).float()}))
    return criterion


def test_by_hand():
    first, second = [[1, 1], [-1, 1], [3, 1]], [[1, 1, 0], [-1, 2, 0], [1, -1, -1]]
    # Rows 0 and 1, and 1 and 2, flip the first condition alone. Rows 0 and 2 triple it.
    expected = {"ss": [1, 1, 0], "sv": [0, 1, 1], "vs": [0, 1, 0], "vv": [0, 0, 1]}
    for name, met in expected.items():
        assert held(name, first, second).state()["counts"]["a to b"].tolist() == [*met, 0, 0, 0]
        assert held(name, first[:1], second[:1]).result().value == 0


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from(NAMES), st.sampled_from([1, 1, 2, 0.5]), st.sampled_from([1.5, 2, 4]))
def test_against_all_pairs(seed, name, flips, ratio):
    """Mostly one value a neuron, so that groups are large and each obligation hangs on a few inputs."""
    rng = np.random.default_rng(seed)
    inputs, rare = rng.integers(2, 45), rng.choice([0.03, 0.1, 0.6])
    first, second = (
        np.where(
            rng.random((inputs, m)) < rare,
            rng.choice([-4, -2, -1, 0, 1, 2, 3, 4, 6, 8], (inputs, m)),
            rng.choice([-2, 0, 2, 3], m),
        )
        for m in rng.integers(1, 10, 2)
    )
    expected = naive(name, first, second, itertools.combinations(range(inputs), 2), flips, ratio)
    criterion = held(f"{name}:flips={flips},ratio={ratio}", first, second)
    met = criterion.state()["counts"]["a to b"].view(first.shape[1], -1)
    assert set(map(tuple, met.nonzero().tolist())) == expected
    for i, j in itertools.islice(np.ndindex(*met.shape), 0, None, 7):
        pair = criterion.witness("a", i, j)
        assert (i, j) in naive(name, first, second, [pair], flips, ratio) if pair else (i, j) not in expected


@pytest.mark.parametrize("name", NAMES)
def test_pairs_across_shards_and_suites_count_and_have_witnesses(name, tmp_path, cli):
    model, x = mlp(), torch.randn(24, 4)
    values, whole = values_of(model, x), nncov.measure(model, x, criteria=name)
    expected = naive(name, values["0"], values["2"], itertools.combinations(range(24), 2))
    assert (whole[name].covered, whole[name].total) == (len(expected), 18)
    shards = [nncov.measure(model, x, criteria=name, shard=(at, 3)) for at in range(3)]
    for parts in (shards, [nncov.measure(model, part, criteria=name) for part in x.split(5)]):
        nncov.combine(parts).save(tmp_path / "run")
        assert nncov.Run.load(tmp_path / "run")[name] == whole[name]
        for i, j in expected:
            assert (i, j) in naive(name, values["0"], values["2"], [nncov.witness(tmp_path / "run", name, "0", i, j)])
    assert nncov.diff(shards[0], whole).criteria[0].only_b == len(expected) - shards[0][name].covered
    assert len(json.loads(cli("witness", "run", name, "0", i, j, "--json", "-")[1])["witness"]) == 2
    assert cli("witness", "run", name, "2", 0, 0)[0] == cli("witness", "run", name, "0", 0, 3)[0] == 2


@pytest.mark.parametrize("name", NAMES)
def test_given_pairs_from_findings_or_arrays(name, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), torch.rand(60, 4)
    model[2].bias.data -= model(x).mean(0).detach()
    found = nncov.attack(model, x, attacks="fgsm", eps=[0.1, 0.3], out=tmp_path / "out").examples
    count, spec = len(found.x), f"{name}:pairs=given"
    values = values_of(model, np.concatenate([x[found.source], found.x]))
    expected = naive(name, values["0"], values["2"], [(row, count + row) for row in range(count)])
    run = nncov.measure(model, tmp_path / "out", criteria=spec)
    halves = [nncov.measure(model, found.x, originals=x[found.source], criteria=spec, shard=(i, 2)) for i in (0, 1)]
    assert run[name].covered == nncov.combine(halves)[name].covered == len(expected) > 0
    row, same = nncov.witness(run, name, "0", *min(expected))
    assert row == same and min(expected) in naive(name, values["0"], values["2"], [(row, count + row)])


def test_branches_pair_the_layers_that_ran_in_turn():
    run = nncov.measure(branching(), [torch.rand(9, 4), -torch.rand(9, 4)], criteria="vv")
    assert [(p["condition"], p["decision"]) for p in run["vv"].details["pairs"]] == [("high", "out"), ("low", "out")]


def test_bad_input(monkeypatch):
    x = torch.randn(5, 4)
    for arguments, message in [
        ({"model": nn.Linear(4, 2)}, "needs two. Measured: linear"),
        (
            {"model": nn.Sequential(nn.Linear(4, 20_000), nn.AdaptiveAvgPool1d(1), nn.Linear(1, 20_000))},
            "400,000,000 obligations.*layers=",
        ),
        ({"criteria": "ss:flips=1.5"}, "whole number"),
        ({"criteria": "ss:ratio=1"}, "above 1"),
        ({"criteria": "ss:pairs=given"}, "needs the original.*originals="),
        ({"criteria": "ss:pairs=given", "originals": x[:3]}, "2 fewer originals"),
        ({"originals": x}, "pairs=given"),
    ]:
        with pytest.raises(nncov.NncovError, match=message):
            nncov.measure(**{"model": mlp(), "test": x, "criteria": "ss", **arguments})
    monkeypatch.setattr(criteria, "MAX_STORED_VALUES", 40)
    with pytest.raises(nncov.NncovError, match="limit="):
        nncov.measure(mlp(), x, criteria="vv")


def test_the_report_lists_the_layer_pairs_and_values_are_stored_once(digits, visit, tmp_path):
    for name, specs in {"one": NAMES[:1], "four": NAMES}.items():
        nncov.measure(digits[0], digits[2], criteria=specs).save(tmp_path / name)
    assert (tmp_path / "four").stat().st_size < 1.2 * (tmp_path / "one").stat().st_size
    nncov.report(tmp_path / "four", html=tmp_path / "page.html")
    assert visit(tmp_path / "page.html").locator("#pairs tbody tr").count() == 3


def test_the_reference_values(resnet20):
    reference = outside.reference_values()["mcdc"]
    for case in reference["met"]:
        job = {"limit": case["inputs"], "criteria": [f"{name}:flips={case['flips']}" for name in NAMES]}
        run = nncov.measure(resnet20, outside.shared("data/cifar10/test.npz"), **job)
        assert [r.covered for r in run.criteria] == pytest.approx([case[n] for n in NAMES], abs=reference["tolerance"])
        assert run["ss"].total == reference["obligations"]
