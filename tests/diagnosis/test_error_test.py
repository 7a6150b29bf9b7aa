"""The tests on errors agree with counting every permutation."""

import numpy as np
import pytest
from scipy import stats

from nncov.diagnosis.error_test import Errors, rank_sum_p
from nncov.runs.paired_test import mcnemar_p, sign_flip_p


def exact_tail(levels, members):
    """Count the subsets of this size by their sum."""
    ways = np.zeros((members + 1, members * levels.max() + 1))
    ways[0, 0] = 1
    for level in levels:
        ways[1:, level:] += ways[:-1, : ways.shape[1] - level].copy()
    return ways[members, ::-1].cumsum()[::-1] / ways[members].sum()


@pytest.mark.parametrize("zeros", [0, 0.7, 0.9, 0.97])
@pytest.mark.parametrize("members", [3, 12, 80])
def test_the_tail_is_near_the_exact_one_however_many_errors_are_zero(zeros, members):
    random = np.random.default_rng(0)
    values = np.sort(random.lognormal(size=200) * (random.random(200) > zeros))
    levels = Errors(values, np.ones(200)).levels()
    tail = exact_tail(levels, members)
    compared = 0
    for tilt in np.linspace(0, 8, 40):
        chances = np.exp(tilt * levels / levels.max())
        is_member = np.isin(np.arange(200), random.choice(200, members, replace=False, p=chances / chances.sum()))
        exact = tail[levels[is_member].sum()]
        if 1e-8 < exact < 0.05:
            compared += 1
            assert abs(np.log(rank_sum_p(levels, is_member) / exact)) < np.log(2 if members == 3 else 1.3)
    assert compared


def test_means_are_weighted_and_intervals_are_students():
    errors = Errors(np.array([1.0, 0.0, 0.5, 0.1, np.nan]), np.array([1.0, 9, 2, 10, 1]))
    found = errors.compare(np.array([True, True, False, False, True]))
    assert (found.mean, found.rest_mean, found.share) == pytest.approx((0.1, 2 / 12, 1 / 3))
    values = np.array([4.0, 5, 7, 8, 1])
    interval = Errors(values, np.ones(5)).compare(values > 1).interval
    assert interval == pytest.approx(tuple(stats.ttest_1samp(values[:4], 0).confidence_interval()))


def test_changes_of_sign_are_counted_as_scipy_and_mcnemar_do():
    changes = np.random.default_rng(0).normal(0.5, 1, 10)
    exact = stats.permutation_test([changes], np.sum, permutation_type="samples").pvalue
    assert sign_flip_p(changes) == pytest.approx(exact)
    assert sign_flip_p(np.repeat([1.0, -1.0, 0.0], [9, 2, 50])) == pytest.approx(mcnemar_p(9, 2))
    assert sign_flip_p(np.zeros(30)) == 1
