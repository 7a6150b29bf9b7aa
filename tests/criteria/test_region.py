import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from nncov import CannotFit
from nncov.criteria.numerics.neighbours import NearestNeighbours
from nncov.criteria.numerics.reservoir import Reservoir, sampling_priorities
from tests.support import naive
from tests.support.batches import fitted, result_of, traces


def test_by_hand_with_the_boundary_included():
    # With k=1 the radii are 1, 1, 2 and 7. The test at 5 is on the third ball's edge and inside the fourth.
    result = result_of("region:k=1", traces([[5], [5]]), traces([[0], [1], [3], [10]]))
    assert (result.covered, result.total) == (2, 4)
    assert result.details["expected"] == pytest.approx(1 - 4 / 6)


def test_k_or_fewer_anchors_cannot_be_fitted():
    with pytest.raises(CannotFit, match="more than k=5"):
        fitted("region", traces(np.arange(5)[:, None]))


@given(st.integers(0, 99), st.integers(1, 5), st.sampled_from([6, 70, 900]), st.sampled_from([3, 40]))
def test_against_naive(seed, k, anchors, grid):
    rng = np.random.default_rng(seed)
    known, rows = rng.integers(0, grid, (anchors, 3)), rng.integers(0, grid, (25, 3))
    assert result_of(f"region:k={k}", traces(rows), traces(known)).covered == naive.region(rows, known, k)


def test_expected_value_is_what_the_same_distribution_reaches():
    rng = np.random.default_rng(0)
    result = result_of("region", traces(rng.normal(size=(500, 4))), traces(rng.normal(size=(3000, 4))))
    assert result.value == pytest.approx(result.details["expected"], abs=0.03)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_neighbours_are_exact_where_float32_products_are_not(scale):
    # Tight clusters far apart: within one, the distances are below the products' rounding error.
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(4, 16)) * 1000
    points, queries = (scale * (centres[rng.integers(0, 4, n)] + rng.normal(size=(n, 16)) / 10) for n in (1500, 60))
    points, queries = points.astype(np.float32), queries.astype(np.float32)
    exact = cdist(queries.astype(float), points.astype(float))
    if scale == 1:
        rough = (points**2).sum(1) - 2 * queries @ points.T
        assert (rough.argmin(1) != exact.argmin(1)).any()
    distances, indices = NearestNeighbours(torch.from_numpy(points)).nearest(torch.from_numpy(queries), k=3)
    assert indices.tolist() == exact.argsort(1, kind="stable")[:, :3].tolist()
    np.testing.assert_allclose(distances, np.sort(exact, 1)[:, :3], rtol=1e-12)


def test_a_query_beyond_float32_products_is_still_measured():
    distances, _ = NearestNeighbours(torch.randn(300, 2)).nearest(torch.tensor([[3e30, 4e30]]))
    assert distances.item() == pytest.approx(5e30)


@given(st.integers(1, 50), st.integers(1, 40))
def test_a_sample_does_not_depend_on_batching(capacity, size):
    indices, reservoir = torch.arange(120), Reservoir(capacity)
    for part in indices.split(size):
        reservoir.add(sampling_priorities(part, 3), part)
    assert reservoir.columns()[0].tolist() == sampling_priorities(indices, 3).argsort()[:capacity].tolist()


def test_seeds_draw_different_and_even_samples():
    first, second = (sampling_priorities(torch.arange(10_000), seed).argsort()[:1000] for seed in (0, 1))
    assert 60 < len(set(first.tolist()) & set(second.tolist())) < 140
    assert (first // 1000).bincount().min() > 65
