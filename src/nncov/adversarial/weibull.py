"""The end point of a reverse Weibull distribution, by maximum likelihood."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

SIGNIFICANCE = 0.05
# The end points that are tried, beyond the largest sample, in powers of ten of the samples' range.
# Farther out, the likelihood is so flat that a peak is noise.
NEAREST, FARTHEST, GRID = -3, 0.6, 37


@dataclass(frozen=True)
class Fit:
    end: float
    """Never below the largest sample."""
    shape: float | None = None
    p: float | None = None
    """Of the Kolmogorov-Smirnov test."""
    fallback: str | None = None
    """Why `end` is just the largest sample: "equal", "no maximum" or "rejected"."""


def fit_end(maxima: np.ndarray) -> Fit:
    """For a given end point the best shape and scale follow, so a grid of end points covers every starting shape.

    The likelihood may rise without end at either side, so only a peak inside the grid counts.
    """
    largest, spread = float(maxima.max()), float(np.ptp(maxima))
    if spread <= 1e-5 * largest:
        return Fit(largest, fallback="equal")
    below, powers = (largest - maxima.astype(np.float64)) / spread, np.linspace(NEAREST, FARTHEST, GRID)
    likelihood = _profile(below, powers)[0]
    peaks = 1 + np.flatnonzero((likelihood[1:-1] > likelihood[:-2]) & (likelihood[1:-1] >= likelihood[2:]))
    if not len(peaks):
        return Fit(largest, fallback="no maximum")
    power, width = powers[peaks[likelihood[peaks].argmax()]], powers[1] - powers[0]
    for _ in range(3):
        powers, width = np.linspace(power - width, power + width, 21), width / 10
        likelihood, shapes, hazards = _profile(below, powers)
        power = powers[best := int(likelihood.argmax())]
    cdf, ranks = np.sort(-np.expm1(-hazards[best])), np.arange(len(below))
    distance = np.maximum((ranks + 1) / len(ranks) - cdf, cdf - ranks / len(ranks)).max()
    shape, p = float(shapes[best]), float(stats.kstwo.sf(distance, len(ranks)))
    return Fit(largest, shape, p, "rejected") if p < SIGNIFICANCE else Fit(largest + spread * 10**power, shape, p)


def _profile(below: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each end point: the mean log-likelihood, the shape, and each sample's (distance / scale)^shape."""
    logs = np.log(below + 10.0 ** powers[:, None])
    relative = logs - logs.max(1, keepdims=True)
    centre, shapes = relative.mean(1), 1.28 / relative.std(1)
    for _ in range(12):  # Newton's method on the shape's likelihood equation, which is monotone.
        weights = np.exp(shapes[:, None] * relative)
        weights /= weights.sum(1, keepdims=True)
        mean = (weights * relative).sum(1)
        slope = (weights * relative**2).sum(1) - mean**2 + 1 / shapes**2
        shapes = np.clip(shapes - (mean - centre - 1 / shapes) / slope, shapes / 2, shapes * 2)
    powered = np.exp(shapes[:, None] * relative)
    size = powered.mean(1)
    return np.log(shapes / size) + shapes * centre - logs.mean(1) - 1, shapes, powered / size[:, None]
