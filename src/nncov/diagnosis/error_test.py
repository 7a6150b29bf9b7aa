"""Tests whether a group of inputs has larger errors than the rest, for tasks whose errors are more than right or wrong.

The test is Wilcoxon's rank-sum test on a few levels of the error, so that one huge error cannot make a group stand
out. Errors are often mostly 0, and the normal approximation then gives false alarms. So the tail of the permutation
distribution comes from the double saddlepoint approximation with a continuity correction (Skovgaard 1987).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtr, stdtrit
from scipy.stats import hypergeom

LEVELS = 20
# The search for slices follows the inputs that have this share of the largest errors.
LARGE_ERROR_SHARE = 0.2


@dataclass(frozen=True)
class ErrorComparison:
    """This sets the mean error of a group beside that of the other inputs. A mean is None where no input defines it."""

    mean: float | None
    interval: tuple[float, float] | None
    """The 95% interval of the group's mean, by Student's t."""
    rest_mean: float | None
    share: float | None
    """The group's part of the total error."""
    p: float
    """The chance of so large errors in a group drawn at random, before any correction."""


@dataclass(frozen=True, eq=False)
class Errors:
    """These are the errors of some labelled inputs, and their weights in a mean. One that is NaN ranks highest."""

    values: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> "Errors":
        """Return the errors at these positions."""
        return Errors(self.values[rows], self.weights[rows])

    def are_large(self) -> np.ndarray:
        """Return whether each error is among the largest. Equal errors are treated alike."""
        values = np.nan_to_num(self.values, nan=np.inf, posinf=np.inf)
        if not len(values):
            return np.zeros(0, bool)
        threshold = np.sort(values)[-math.ceil(LARGE_ERROR_SHARE * len(values))]
        return np.asarray(values >= threshold if threshold > values.min() else values > threshold)

    def levels(self) -> np.ndarray:
        """Return for each error one of at most `LEVELS` consecutive integers, which rise with it."""
        values = np.nan_to_num(self.values, nan=np.inf, posinf=np.inf)
        smaller = np.searchsorted(np.sort(values), values)
        return np.unique(smaller * LEVELS // max(1, len(values)), return_inverse=True)[1]

    def compare(self, is_member: np.ndarray, levels: np.ndarray | None = None) -> ErrorComparison:
        """Compare the members with the rest. `levels` saves computing them again for each of many groups."""
        is_finite = np.isfinite(self.values)
        inside = self.take(is_member & is_finite)
        outside = self.take(~is_member & is_finite)
        total = inside._total + outside._total
        return ErrorComparison(
            mean=inside._mean,
            interval=inside._interval,
            rest_mean=outside._mean,
            share=inside._total / total if total else None,
            p=rank_sum_p(self.levels() if levels is None else levels, is_member),
        )

    @property
    def _total(self) -> float:
        return float(self.values @ self.weights)

    @property
    def _mean(self) -> float | None:
        return self._total / float(self.weights.sum()) if self.weights.sum() else None

    @property
    def _interval(self) -> tuple[float, float] | None:
        mean = self._mean
        count = len(self.values)
        if mean is None or count < 2:
            return None
        residuals = self.weights * (self.values - mean) / self.weights.sum()
        half_width = float(stdtrit(count - 1, 0.975)) * math.sqrt(residuals @ residuals * count / (count - 1))
        return max(0.0, mean - half_width), mean + half_width


def rank_sum_p(levels: np.ndarray, is_member: np.ndarray) -> float:
    """Return the chance that as many inputs drawn at random have levels that sum to at least those of the members.

    It is 1 wherever the members' sum is not clearly above the expected one.
    """
    inputs = len(levels)
    members = int(is_member.sum())
    if not 0 < members < inputs:
        return 1.0
    counts = np.bincount(levels)
    if len(counts) == 2:
        return float(hypergeom.sf(levels[is_member].sum() - 1, inputs, counts[1], members))
    scores = np.arange(len(counts))
    share = members / inputs
    observed = float(levels[is_member].sum()) - 0.5
    if observed - members * levels.mean() <= 0.1 * math.sqrt(members * (1 - share) * levels.var()):
        return 1.0

    def find_offset(slope: float) -> float:
        """Return the offset at which inputs drawn with the chance expit(offset + slope * level) are as many."""
        bounds = (-40 - slope * len(counts), 40)
        return float(brentq(lambda offset: counts @ expit(offset + slope * scores) - members, *bounds))

    slope = brentq(lambda slope: (counts * scores) @ expit(find_offset(slope) + slope * scores) - observed, 0, 40)
    offset = find_offset(slope)
    likelihood = offset * members + slope * observed - counts @ np.logaddexp(0, offset + slope * scores)
    null_likelihood = inputs * (share * math.log(share) + (1 - share) * math.log(1 - share))
    root = math.sqrt(2 * (likelihood - null_likelihood))
    chances = expit(offset + slope * scores)
    variances = counts * chances * (1 - chances)
    determinant = variances.sum() * (variances @ scores**2) - (variances @ scores) ** 2
    standardised = 2 * math.sinh(slope / 2) * math.sqrt(determinant / (inputs * share * (1 - share)))
    return float(ndtr(-(root + math.log(standardised / root) / root)))
