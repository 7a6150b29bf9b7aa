"""Correlations, their intervals, and corrections for many tests."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from nncov.errors import UsageError, suggest_choice

METHODS = {"kendall": stats.kendalltau, "spearman": stats.spearmanr, "pearson": stats.pearsonr}
CORRECTIONS = ("holm", "bh", "none")
RESAMPLES = 1000
LEVEL = 0.05
MIN_ROWS = 3
# Fewer clusters have so few distinct resamples that an interval would only look precise.
MIN_CLUSTERS = 5
# Up to so many rows, Kendall's tau of all resamples is a matrix product.
_MATRIX_ROWS = 1000
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Correlation:
    statistic: float | None
    p: float | None
    n: int
    low: float | None = None
    high: float | None = None
    reason: str | None = None
    """Why it is undefined."""


def check_choices(method: str, correction: str) -> None:
    for what, given, known in (("method", method, METHODS), ("correction", correction, CORRECTIONS)):
        if given not in known:
            raise UsageError(f"Unknown {what} '{given}'. {suggest_choice(given, known)}")


def correlation(
    x: Any, y: Any, method: str = "kendall", clusters: Any = None, resamples: int = RESAMPLES, seed: int = 0
) -> Correlation:
    """Over the rows that have both values. The 95% interval resamples whole `clusters`, or else rows."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    # An infinity has a rank, but no distance from the mean.
    known = np.isfinite(x) & np.isfinite(y) if method == "pearson" else ~(np.isnan(x) | np.isnan(y))
    x, y, n = x[known], y[known], int(known.sum())
    if n < MIN_ROWS:
        return Correlation(None, None, n, reason=f"it needs {MIN_ROWS} rows with both values, and has {n}")
    if x.min() == x.max() or y.min() == y.max():
        return Correlation(None, None, n, reason="a column is constant")
    x, y = _tamed(x, method), _tamed(y, method)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        statistic, p = METHODS[method](x, y)
    groups = np.arange(n) if clusters is None else np.unique(np.asarray(clusters)[known], return_inverse=True)[1]
    ends = interval(resampled(x, y, method, groups, resamples, seed)) if groups.max() + 1 >= MIN_CLUSTERS else ()
    return Correlation(float(statistic), float(p), n, *ends)


def resampled(x: np.ndarray, y: np.ndarray, method: str, groups: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """The statistic of each resample of the `groups`, numbered from 0. NaN where a column came out constant.

    A resample is a weight for each row: how often its group was drawn. One seed gives the same resamples for any
    columns, so that two statistics can be compared resample by resample.
    """
    rng, count, found = np.random.default_rng(seed), int(groups.max()) + 1, [np.zeros(0)]
    step = max(1, _BLOCK_VALUES // len(x))
    for start in range(0, resamples, step):
        weights = rng.multinomial(count, np.full(count, 1 / count), min(step, resamples - start))[:, groups]
        with np.errstate(invalid="ignore", divide="ignore"):
            if method == "kendall":
                found.append(_kendall(x, y, weights))
            elif method == "spearman":
                found.append(_pearson(_ranks(x, weights), _ranks(y, weights), weights))
            else:
                found.append(_pearson(x, y, weights))
    return np.concatenate(found)


def interval(values: np.ndarray) -> tuple[float | None, float | None]:
    """The middle 95% of resampled values. Undefined if a tenth of them are."""
    known = values[~np.isnan(values)]
    if len(known) <= 0.9 * len(values) or not len(known):
        return None, None
    low, high = np.quantile(known, [LEVEL / 2, 1 - LEVEL / 2]).tolist()
    return low, high


def mean_interval(values: Sequence[float | None]) -> tuple[float | None, float | None, float | None]:
    """The mean of repeats, with Student's 95% interval."""
    known = np.array([value for value in values if value is not None], float)
    if len(known) < 2:
        return (float(known[0]) if len(known) else None), None, None
    mean = float(known.mean())
    half = float(stats.t.ppf(1 - LEVEL / 2, len(known) - 1) * known.std(ddof=1) / len(known) ** 0.5)
    return mean, mean - half, mean + half


def adjusted(ps: Sequence[float | None], correction: str) -> list[float | None]:
    """By Holm's method, or Benjamini and Hochberg's. An undefined test does not count."""
    order = sorted((at for at, p in enumerate(ps) if p is not None), key=lambda at: ps[at] or 0)
    rising, ranks = np.array([ps[at] for at in order], float), np.arange(1, len(order) + 1)
    if correction == "holm":
        rising = np.maximum.accumulate(rising * ranks[::-1])
    elif correction == "bh":
        rising = np.minimum.accumulate((rising * len(order) / ranks)[::-1])[::-1]
    found = dict(zip(order, rising.clip(max=1).tolist(), strict=True))
    return [found.get(at) for at in range(len(ps))]


def _tamed(values: np.ndarray, method: str) -> np.ndarray:
    """The same statistic, from values that neither overflow nor cancel."""
    if method != "pearson":
        return np.unique(values, return_inverse=True)[1].astype(float)
    scaled = values / np.abs(values).max()
    return np.asarray(scaled - np.median(scaled))


def _kendall(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if len(x) > _MATRIX_ROWS:
        return np.array([stats.kendalltau(x.repeat(own), y.repeat(own))[0] for own in weights])
    across, up, w = np.sign(x[:, None] - x), np.sign(y[:, None] - y), weights.astype(float)
    agreeing, untied_x, untied_y = (((w @ pairs) * w).sum(1) for pairs in (across * up, across**2, up**2))
    return np.asarray(agreeing / np.sqrt(untied_x * untied_y))


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's mid-rank in each resample, up to a constant."""
    order = values.argsort()
    _, starts, level = np.unique(values[order], return_index=True, return_inverse=True)
    tied = np.add.reduceat(weights[:, order], starts, axis=1)
    return np.asarray((tied.cumsum(1) - tied / 2)[:, level[order.argsort()]])


def _pearson(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    def centred(values: np.ndarray) -> np.ndarray:
        # From a drawn value, so that a resample of equal values gives exact zeros.
        moved = values - np.take_along_axis(np.broadcast_to(values, weights.shape), weights.argmax(1)[:, None], 1)
        return np.asarray(moved - (moved * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True))

    a, b = centred(x), centred(y)
    return np.asarray((weights * a * b).sum(1) / np.sqrt((weights * a * a).sum(1) * (weights * b * b).sum(1)))
