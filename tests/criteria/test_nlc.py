import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nncov import Activations
from tests.support import naive
from tests.support.batches import fitted, layer, result_of


def test_by_hand():
    # Variances 1 and 4, covariance -2: (1 + 4 + 2 + 2) / 4.
    both = Activations({"a": torch.tensor([[0.0, 4], [2, 0]]), "b": torch.tensor([[0.0], [1]])})
    result = result_of("nlc", both)
    assert result.value == pytest.approx(2.25 + 0.25)
    assert [layer.fraction for layer in result.layers.values()] == pytest.approx([0.9, 0.1])


def test_a_large_mean_cancels_nothing():
    criterion = fitted("nlc")
    for value in [1e9 - 1, 1e9 + 1] * 50:
        criterion.update(layer([[value]], torch.float64))
    assert criterion.result().value == pytest.approx(1, rel=1e-6)


@given(st.integers(0, 99), st.integers(2, 40), st.sampled_from([1, 3, 255, 256, 257, 600]), st.integers(2, 9))
def test_against_naive(seed, inputs, width, step):
    rng = np.random.default_rng(seed)
    rows, known = (rng.normal(size=(n, width)) * rng.uniform(0.5, 2, (n, 1)) for n in (inputs, 11))
    suite, reference = layer(rows, torch.float64), layer(known, torch.float64)
    assert result_of("nlc", suite).value == pytest.approx(naive.nlc_term(rows))
    greedy = result_of(f"nlc:greedy=true,step={step}", suite)
    assert greedy.value == pytest.approx(naive.nlc_term(naive.greedy_rows(rows, step)))
    prior = result_of("nlc:prior=true", suite, reference)
    assert prior.details["increase"] == pytest.approx(naive.nlc_term([*known, *rows]) - naive.nlc_term(known))
    paper = result_of(f"nlc:greedy=true,prior=true,step={step}", suite, reference)
    assert paper.value == pytest.approx(naive.nlc_term(naive.greedy_rows(rows, step, naive.greedy_rows(known, step))))


def test_gain_and_merge_across_panels():
    rows = np.random.default_rng(0).normal(size=(9, 600)) * np.arange(1, 10)[:, None]
    first, second = fitted("nlc"), fitted("nlc")
    first.update(layer(rows[:3], torch.float64))
    second.update(layer(rows[3:6], torch.float64))
    first.merge(second)
    expected = [naive.nlc_term([*rows[:6], row]) - naive.nlc_term(rows[:6]) for row in rows[6:]]
    assert first.gain(layer(rows[6:], torch.float64)).tolist() == pytest.approx(expected)


def test_a_layer_too_wide_is_left_out_by_name():
    suite = Activations({"small": torch.tensor([[0.0], [2]]), "vocabulary": torch.randn(2, 50_257)})
    result = result_of("nlc", suite)
    assert (result.value, list(result.layers)) == (1, ["small"])
    assert "vocabulary (50,257 neurons)" in result.warnings[0]
    wide = layer(np.random.default_rng(0).normal(size=(3, 700)))
    assert result_of("nlc:memory=1", wide).value is None
    assert "nlc:memory=3" in result_of("nlc:memory=1", wide).reason
    assert result_of("nlc:memory=3", wide).value > 0


@pytest.mark.parametrize(("width", "start"), [(3, 1), (300, 20)])
def test_admitting_follows_the_sign_bound_one_candidate_at_a_time(width, start):
    rng = np.random.default_rng(width)
    rows = rng.normal(size=(start + 30, width)) * rng.uniform(0.1, 2, (start + 30, 1))
    criterion = fitted("nlc")
    criterion.update(layer(rows[:start], torch.float64))
    signs = np.sign(np.cov(rows[:start].T, bias=True))
    np.fill_diagonal(signs, 1)
    held, expected = rows[:start], []
    for row in rows[start:]:
        grown = np.vstack([held, row])
        rise = (signs * (np.cov(grown.T, bias=True) - np.cov(held.T, bias=True))).mean()
        expected.append(max(0, rise))
        held = grown if rise > 0 else held
    assert criterion.admit(layer(rows[start:], torch.float64)).tolist() == pytest.approx(expected)
    assert criterion.value() == pytest.approx(np.abs(np.cov(held.T, bias=True)).mean()) and 0 in expected
