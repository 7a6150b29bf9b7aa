import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nncov.runs.paired_test import adjust_p_values
from nncov.studies.common import statistics
from nncov.studies.common.statistics import bootstrap_correlation, compute_correlation, mean_interval

PAIRS = st.lists(st.tuples(st.integers(0, 4), st.integers(-3, 3)), min_size=3, max_size=14)


def naive_tau(x, y):
    signs = [(np.sign(x[i] - x[j]), np.sign(y[i] - y[j])) for i, j in itertools.combinations(range(len(x)), 2)]
    untied = sum(a != 0 for a, _ in signs) * sum(b != 0 for _, b in signs)
    return sum(a * b for a, b in signs) / math.sqrt(untied) if untied else None


def test_a_hand_worked_tau_and_its_exact_p():
    # One discordant pair of six. Of the 24 orders, 4 have at most one, and 4 more at least five.
    found = compute_correlation([1, 2, 3, 4], [1, 3, 2, 4])
    assert (found.statistic, found.p, found.n, found.low) == (pytest.approx(4 / 6), pytest.approx(8 / 24), 4, None)


@given(PAIRS)
def test_tau_counts_pairs(pairs):
    x, y = np.array(pairs).T
    assert compute_correlation(x, y, resamples=0).statistic == pytest.approx(naive_tau(x, y))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["kendall", "spearman", "pearson"])
@given(PAIRS, st.integers(1, 3))
def test_a_resample_is_the_statistic_of_the_repeated_rows(method, pairs, together):
    x, y = np.array(pairs, float).T
    groups = np.arange(len(x)) // together
    count = groups.max() + 1
    draws = np.random.default_rng(7).multinomial(count, np.full(count, 1 / count), 5)[:, groups]
    plain = {"kendall": stats.kendalltau, "spearman": stats.spearmanr, "pearson": stats.pearsonr}[method]
    expected = [plain(x.repeat(times), y.repeat(times))[0] for times in draws]
    assert bootstrap_correlation(x, y, method, groups, 5, 7) == pytest.approx(expected, nan_ok=True)


def test_many_rows_take_another_way_to_the_same_values(monkeypatch):
    x, y = np.random.default_rng(0).integers(9, size=(2, 40)).astype(float)
    by_matrix = bootstrap_correlation(x, y, "kendall", np.arange(40), 20, 0)
    monkeypatch.setattr(statistics, "_MAX_MATRIX_ROWS", 10)
    assert bootstrap_correlation(x, y, "kendall", np.arange(40), 20, 0) == pytest.approx(by_matrix)


def test_copies_of_rows_narrow_the_interval_unless_they_are_clustered():
    x, y = np.random.default_rng(1).normal(size=(2, 12))
    alone, loose = compute_correlation(x, y), compute_correlation(x.repeat(8), y.repeat(8))
    clustered = compute_correlation(x.repeat(8), y.repeat(8), clusters=np.arange(12).repeat(8))
    assert (clustered.low, clustered.high) == pytest.approx((alone.low, alone.high))
    assert loose.high - loose.low < (alone.high - alone.low) / 2


def test_what_is_undefined():
    assert compute_correlation([1, 1, 1, np.nan], [1, 2, 3, 4]).reason == "a column is constant"
    assert "needs 3 rows" in compute_correlation([1, 2, None], [1, 2, 3]).reason
    assert compute_correlation([1, 2, np.inf], [1, 2, 3]).statistic == 1
    assert compute_correlation([1e300, 2e300, 3e300], [3, 2, 1], "pearson").statistic == pytest.approx(-1)


def test_hand_worked_corrections():
    ps = [0.04, None, 0.01, 0.03, 0.5]
    assert adjust_p_values(ps, "holm") == pytest.approx([0.09, None, 0.04, 0.09, 0.5])
    assert adjust_p_values(ps, "bh") == pytest.approx([0.16 / 3, None, 0.04, 0.16 / 3, 0.5])
    assert adjust_p_values(ps, "none") == ps and adjust_p_values([0.9, 0.8], "holm") == [1, 1]


def test_students_interval():
    half = 4.302653 / math.sqrt(3)
    assert mean_interval([1, None, 2, 3]) == pytest.approx((2, 2 - half, 2 + half))
    assert mean_interval([5]) == (5, None, None)
