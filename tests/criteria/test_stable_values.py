"""No value depends on the order of the reference's rows, or on rows of NaN among them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from scipy.stats import gaussian_kde
from torch import nn

import nncov
from nncov.criteria import reference as reference_module
from nncov.criteria.numerics.densities import ClassDensities
from nncov.criteria.numerics.reservoir import ContentPriorities
from nncov.criteria.registry import create_criterion
from tests.support.batches import result_of, traces

CRITERIA = [
    *("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc", "mdsc", "nlc", "nlc:prior=true", "cc"),
    *("region", "region:anchors=30", "ss", "sv", "vs", "vv"),
]


@settings(max_examples=5)
@given(st.integers(0, 99), st.integers(0, 3), st.sampled_from([80, 1000]))
def test_order_and_nan_rows_of_the_reference_change_nothing(seed, nan_rows, sample_size):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3, bias=False)).double()
    train = 3 * torch.randn(100, 4).double()
    train = torch.cat([train, train[:20]])
    test = 3 * torch.randn(40, 4).double()
    shuffled = torch.cat([train, torch.full((nan_rows, 4), torch.nan)])[torch.randperm(len(train) + nan_rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference_module, "MAX_TRACES", sample_size)
        patch.setattr(reference_module, "MAX_SAMPLE_ROWS", sample_size)
        first = nncov.measure(model, test, train=train, criteria=CRITERIA, device="cpu")
        second = nncov.measure(model, test, train=shuffled, criteria=CRITERIA, device="cpu", batch_size=7)
    for label in CRITERIA:
        assert second[label].value == pytest.approx(first[label].value), label
        assert second[label].params == first[label].params


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 9))
def test_priorities_follow_the_content_and_copies_get_their_own(hashes, batch_size):
    hashes = np.array(hashes, np.uint64) * np.uint64(2**61 + 1)
    stream = ContentPriorities(0)
    parts = [stream.draw(hashes[start : start + batch_size]) for start in range(0, len(hashes), batch_size)]
    in_batches = set(zip(hashes.tolist(), torch.cat(parts).tolist(), strict=True))
    backwards = set(zip(hashes[::-1].tolist(), ContentPriorities(0).draw(hashes[::-1]).tolist(), strict=True))
    assert in_batches == backwards
    assert len({priority for _, priority in in_batches}) == len(hashes)


def test_leave_one_out_scores_equal_those_of_a_fit_without_the_trace():
    points = np.random.default_rng(0).normal(size=(15, 3))
    lsa = []
    mdsa = []
    for row, point in enumerate(points):
        others = np.delete(points, row, axis=0)
        lsa.append(-gaussian_kde(others.T).logpdf(point)[0])
        mdsa.append(mahalanobis(point, others.mean(0), np.linalg.inv(np.cov(others.T, bias=True))))
    scores = ClassDensities(torch.tensor(points), torch.zeros(15, dtype=torch.long)).score_left_out(100)
    assert sorted(scores["lsa"].tolist()) == pytest.approx(sorted(lsa))
    assert sorted(scores["mdsa"].tolist()) == pytest.approx(sorted(mdsa))


@pytest.mark.parametrize("name", ["lsc", "mdsc"])
@pytest.mark.parametrize("references", [100, 330, 380, 400])
def test_default_bounds_suit_few_references_in_a_wide_trace(name, references):
    rng = np.random.default_rng(0)
    result = result_of(name, traces(rng.normal(size=(200, 768))), traces(rng.normal(size=(references, 768))))
    assert result.covered > 80 and result.details["below"] + result.details["above"] < 20
    assert not result.warnings


def test_bounds_that_cannot_be_derived_well_are_warned_of():
    """With one reference more than there are features, the covariance is regular, and that without any one is not."""
    rng = np.random.default_rng(0)
    result = result_of("lsc", traces(rng.normal(size=(100, 60))), traces(rng.normal(size=(61, 60))))
    assert [warning.code for warning in result.warnings] == ["surprise-bounds-unusable"]


def test_counts_of_anchors_in_another_order_are_matched_by_index():
    reference = nncov.Reference.from_activations(traces([[0], [1], [3], [10]]))
    backwards = replace(reference, traces=reference.traces.flip(0), indices=reference.indices.flip(0))
    first = create_criterion("region:k=1")
    second = create_criterion("region:k=1")
    first.fit(reference)
    second.fit(backwards)
    second.update(traces([[16]]))
    first.load_state(second.state())
    first.update(traces([[16]]))
    first.merge(second)
    assert first.result().covered == 1
