"""Computes correlations with bootstrap intervals, intervals for means, and corrections for many tests."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from nncov.errors import UsageError, suggest_choice

METHODS = {"kendall": stats.kendalltau, "spearman": stats.spearmanr, "pearson": stats.pearsonr}
CORRECTIONS = ("holm", "bh", "none")
RESAMPLES = 1000
SIGNIFICANCE_LEVEL = 0.05
MIN_ROWS = 3
# Fewer clusters have so few distinct resamples that an interval would only look precise.
MIN_CLUSTERS = 5
# Up to this many rows, Kendall's tau of all resamples is computed as one matrix product.
_MAX_MATRIX_ROWS = 1000
_WEIGHTS_PER_BLOCK = 2**22


@dataclass(frozen=True)
class Correlation:
    """This is the correlation of two columns over `n` rows, with the ends of its 95% interval."""

    statistic: float | None
    p: float | None
    n: int
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    """Why the correlation is undefined, if it is."""


def parse_choice(noun: str, name: str, choices: Collection[str]) -> str:
    """Return the name of a method or a correction in lower case, or raise an error if it is unknown."""
    if name.lower() not in choices:
        raise UsageError(f"Unknown {noun} '{name}'. {suggest_choice(name, choices)}")
    return name.lower()


def compute_correlation(
    x: Any, y: Any, method: str = "kendall", clusters: Any = None, resamples: int = RESAMPLES, seed: int = 0
) -> Correlation:
    """Correlate the rows that have both values. The interval resamples whole `clusters`, or else single rows."""
    x = np.asarray(x, float)
    y = np.asarray(y, float)
    # An infinity has a rank, but no distance from the mean.
    usable = np.isfinite(x) & np.isfinite(y) if method == "pearson" else ~np.isnan(x) & ~np.isnan(y)
    x = x[usable]
    y = y[usable]
    n = len(x)
    if n < MIN_ROWS:
        return Correlation(None, None, n, reason=f"it needs {MIN_ROWS} rows with both values, and has {n}")
    if x.min() == x.max() or y.min() == y.max():
        return Correlation(None, None, n, reason="a column is constant")
    x = _rescale(x, method)
    y = _rescale(y, method)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        statistic, p = METHODS[method](x, y)
    cluster_ids = np.arange(n)
    if clusters is not None:
        _, cluster_ids = np.unique(np.asarray(clusters)[usable], return_inverse=True)
    if cluster_ids.max() + 1 < MIN_CLUSTERS:
        return Correlation(float(statistic), float(p), n)
    low, high = percentile_interval(bootstrap_correlation(x, y, method, cluster_ids, resamples, seed))
    return Correlation(float(statistic), float(p), n, low, high)


def bootstrap_correlation(
    x: np.ndarray, y: np.ndarray, method: str, cluster_ids: np.ndarray, resamples: int, seed: int
) -> np.ndarray:
    """Return the correlation in each resample of the clusters, or NaN where a column came out constant.

    Clusters are numbered from 0. A resample is a weight for each row: how often its cluster was drawn. One seed gives
    the same resamples for any columns, so that two correlations can be compared resample by resample.
    """
    rng = np.random.default_rng(seed)
    cluster_count = int(cluster_ids.max()) + 1
    probabilities = np.full(cluster_count, 1 / cluster_count)
    block_size = max(1, _WEIGHTS_PER_BLOCK // len(x))
    blocks = [np.zeros(0)]
    for start in range(0, resamples, block_size):
        weights = rng.multinomial(cluster_count, probabilities, min(block_size, resamples - start))[:, cluster_ids]
        with np.errstate(invalid="ignore", divide="ignore"):
            if method == "kendall":
                blocks.append(_weighted_kendall(x, y, weights))
            elif method == "spearman":
                blocks.append(_weighted_pearson(_weighted_ranks(x, weights), _weighted_ranks(y, weights), weights))
            else:
                blocks.append(_weighted_pearson(x, y, weights))
    return np.concatenate(blocks)


def percentile_interval(values: np.ndarray) -> tuple[float | None, float | None]:
    """Return the ends of the middle 95% of resampled values. They are None if a tenth of the values are NaN."""
    defined = values[~np.isnan(values)]
    if len(defined) <= 0.9 * len(values):
        return None, None
    low, high = np.quantile(defined, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]).tolist()
    return low, high


def mean_interval(values: Sequence[float | None]) -> tuple[float | None, float | None, float | None]:
    """Return the mean of the values that are not None, and the ends of Student's 95% interval for it."""
    defined = np.array([value for value in values if value is not None], float)
    if len(defined) == 0:
        return None, None, None
    mean = float(defined.mean())
    if len(defined) == 1:
        return mean, None, None
    quantile = stats.t.ppf(1 - SIGNIFICANCE_LEVEL / 2, len(defined) - 1)
    half_width = float(quantile * defined.std(ddof=1) / len(defined) ** 0.5)
    return mean, mean - half_width, mean + half_width


def _rescale(values: np.ndarray, method: str) -> np.ndarray:
    """Return values that give the same correlation, and that neither overflow nor cancel."""
    if method != "pearson":
        _, dense_ranks = np.unique(values, return_inverse=True)
        return dense_ranks.astype(float)
    scaled = values / np.abs(values).max()
    return np.asarray(scaled - np.median(scaled))


def _weighted_kendall(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Kendall's tau-b for each row of `weights`."""
    if len(x) > _MAX_MATRIX_ROWS:
        return np.array([stats.kendalltau(x.repeat(counts), y.repeat(counts))[0] for counts in weights])
    float_weights = weights.astype(float)

    def sum_over_pairs(pair_values: np.ndarray) -> np.ndarray:
        return np.asarray(((float_weights @ pair_values) * float_weights).sum(1))

    x_signs = np.sign(x[:, None] - x)
    y_signs = np.sign(y[:, None] - y)
    agreement = sum_over_pairs(x_signs * y_signs)
    return np.asarray(agreement / np.sqrt(sum_over_pairs(x_signs**2) * sum_over_pairs(y_signs**2)))


def _weighted_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each value's mid-rank in each resample, up to a constant."""
    order = values.argsort()
    _, tie_starts, tie_ids = np.unique(values[order], return_index=True, return_inverse=True)
    tie_sizes = np.add.reduceat(weights[:, order], tie_starts, axis=1)
    mid_ranks = tie_sizes.cumsum(1) - tie_sizes / 2
    return np.asarray(mid_ranks[:, tie_ids[order.argsort()]])


def _weighted_pearson(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Pearson's correlation for each row of `weights`."""

    def centre(values: np.ndarray) -> np.ndarray:
        # Subtracting a drawn value first makes a resample of equal values give exact zeros.
        drawn = np.take_along_axis(np.broadcast_to(values, weights.shape), weights.argmax(1)[:, None], 1)
        shifted = values - drawn
        return np.asarray(shifted - (shifted * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True))

    x = centre(x)
    y = centre(y)
    return np.asarray((weights * x * y).sum(1) / np.sqrt((weights * x * x).sum(1) * (weights * y * y).sum(1)))
