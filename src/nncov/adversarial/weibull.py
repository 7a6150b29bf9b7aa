"""Fits the end point of a reverse Weibull distribution by maximum likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

_SIGNIFICANCE = 0.05
# An end point is tried at 10^exponent times the samples' range beyond the largest sample.
# Farther out than these, the likelihood is so flat that a peak is noise.
_EXPONENTS = np.linspace(-3, 0.6, 37)
_REFINEMENTS = 3
_NEWTON_STEPS = 12
# A Weibull distribution's shape is about this, divided by the standard deviation of its logarithm.
_SHAPE_TIMES_LOG_DEVIATION = 1.28


@dataclass(frozen=True)
class WeibullFit:
    """This is an estimate of the largest value that the sampled quantity can take."""

    end_point: float
    """It is never below the largest sample."""
    shape: float | None = None
    p_value: float | None = None
    """The p-value of the Kolmogorov-Smirnov test."""
    fallback: str | None = None
    """Why the end point is just the largest sample, if it is: "equal", "no maximum" or "rejected"."""


def fit_end_point(maxima: np.ndarray) -> WeibullFit:
    """Fit a reverse Weibull distribution to the maxima, or fall back to the largest of them.

    The best shape and scale follow from the end point, so a grid of end points covers every starting shape. The
    likelihood may rise without limit at either side, so only a peak inside the grid counts.
    """
    largest = float(maxima.max())
    spread = float(np.ptp(maxima))
    if spread <= 1e-5 * largest:
        return WeibullFit(largest, fallback="equal")
    gaps = (largest - maxima.astype(np.float64)) / spread

    likelihood, _, _ = _profile_likelihood(gaps, _EXPONENTS)
    inner = likelihood[1:-1]
    peaks = 1 + np.flatnonzero((inner > likelihood[:-2]) & (inner >= likelihood[2:]))
    if not len(peaks):
        return WeibullFit(largest, fallback="no maximum")

    exponent = _EXPONENTS[peaks[likelihood[peaks].argmax()]]
    spacing = _EXPONENTS[1] - _EXPONENTS[0]
    for _ in range(_REFINEMENTS):  # Each grid is ten times finer than the one before.
        exponents = np.linspace(exponent - spacing, exponent + spacing, 21)
        spacing /= 10
        likelihood, shapes, hazards = _profile_likelihood(gaps, exponents)
        best = int(likelihood.argmax())
        exponent = exponents[best]

    shape = float(shapes[best])
    p_value = _kolmogorov_smirnov(-np.expm1(-hazards[best]))
    if p_value < _SIGNIFICANCE:
        return WeibullFit(largest, shape, p_value, fallback="rejected")
    return WeibullFit(largest + spread * 10**exponent, shape, p_value)


def _profile_likelihood(gaps: np.ndarray, exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the shape and the scale for each end point. `gaps` are the samples' distances below the largest one.

    Returns:
        For each end point: the mean log-likelihood, the shape, and each sample's (distance / scale)^shape.
    """
    logs = np.log(gaps + 10.0 ** exponents[:, None])
    shifted_logs = logs - logs.max(1, keepdims=True)  # This keeps the powers below from overflowing.
    mean_log = shifted_logs.mean(1)
    shapes = _SHAPE_TIMES_LOG_DEVIATION / shifted_logs.std(1)
    for _ in range(_NEWTON_STEPS):  # The shape's likelihood equation is monotone, so Newton's method solves it.
        weights = np.exp(shapes[:, None] * shifted_logs)
        weights /= weights.sum(1, keepdims=True)
        weighted_mean = (weights * shifted_logs).sum(1)
        slope = (weights * shifted_logs**2).sum(1) - weighted_mean**2 + 1 / shapes**2
        shapes = np.clip(shapes - (weighted_mean - mean_log - 1 / shapes) / slope, shapes / 2, shapes * 2)
    powers = np.exp(shapes[:, None] * shifted_logs)
    mean_power = powers.mean(1)
    likelihood = np.log(shapes / mean_power) + shapes * mean_log - logs.mean(1) - 1
    return likelihood, shapes, powers / mean_power[:, None]


def _kolmogorov_smirnov(cdf_values: np.ndarray) -> float:
    """Return the p-value of a fit, given its cumulative distribution function at each sample."""
    count = len(cdf_values)
    ordered = np.sort(cdf_values)
    ranks = np.arange(count)
    statistic = np.maximum((ranks + 1) / count - ordered, ordered - ranks / count).max()
    return float(stats.kstwo.sf(statistic, count))
