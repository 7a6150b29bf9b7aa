import numpy as np
import pytest

from nncov.diagnosis.discriminants import WhitenedSample
from nncov.diagnosis.whitening import Whitener


def whiten(features):
    return Whitener(features).whiten(slice(None), features.shape[1])


def test_a_score_is_the_prediction_of_a_regression_without_that_input():
    rng = np.random.default_rng(0)
    points = whiten(rng.normal(size=(60, 8)))
    weights = rng.normal(size=60).astype(np.float32)
    centred = weights - weights.mean()
    expected = [
        points[row] @ np.linalg.lstsq(np.delete(points, row, axis=0), np.delete(centred, row))[0] for row in range(60)
    ]
    length = np.linalg.norm(np.linalg.lstsq(points, centred)[0])
    _, scores = WhitenedSample(points, core_share=0.1).fit_discriminants(weights[None])
    assert scores[0] == pytest.approx(np.array(expected) / length, abs=1e-3)


@pytest.mark.parametrize("size", [60, 240, 480])
def test_a_separate_group_keeps_its_members_among_many_components(size):
    features = np.random.default_rng(1).normal(size=(1200, 200))
    features[:size, :50] += 1
    is_member = np.arange(1200) < size
    fit = WhitenedSample(whiten(features), core_share=0.1).fit_mixtures(is_member[None], steps=20)
    assert (fit.members[0] != is_member).sum() <= 0.05 * size
