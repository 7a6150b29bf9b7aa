"""Rank the test inputs whose label may be wrong.

The ranking is by self-confidence (Northcutt et al. 2021): the probability that the model gives to the label. Most
networks are too sure of themselves, so the list ends where a calibrated model would stop being sure.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

MIN_ODDS = 15
"""A label is suspect if, after calibration, the predicted class is this many times as likely."""

_TEMPERATURES = np.geomspace(0.25, 16, 49)
_NOISE_RATES = np.array([0, 0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3])
_MIN_CALIBRATION_INPUTS = 50
_TINY = 1e-12


@dataclass(frozen=True)
class LabelDoubt:
    """The input in this row may have a wrong label. Its score is minus the logarithm of the label's probability."""

    row: int
    label: int
    proposed: int
    score: float


def find_suspect_labels(
    labels: np.ndarray, predicted: np.ndarray, confidence: np.ndarray, label_probability: np.ndarray
) -> list[LabelDoubt]:
    """List the inputs on which the model is sure of another class than the label, the most suspect first.

    Args:
        labels: The class of each input, or -1.
        predicted: The predicted class of each input, or -1.
        confidence: The probability of the predicted class.
        label_probability: The probability of the label, or NaN.

    Example:
        >>> doubts = find_suspect_labels(np.array([0]), np.array([1]), np.array([0.999]), np.array([0.001]))
        >>> doubts[0].proposed
        1
    """
    rows = np.flatnonzero((labels >= 0) & (predicted >= 0) & np.isfinite(confidence) & np.isfinite(label_probability))
    top_probability = confidence[rows].astype(np.float64).clip(_TINY, 1 - _TINY)
    disagrees = labels[rows] != predicted[rows]
    temperature = _fit_temperature(logit(top_probability), disagrees)
    scores = -np.log(np.maximum(label_probability[rows].astype(np.float64), np.finfo(np.float32).tiny))
    log_odds = (np.log(top_probability) + scores) / temperature
    # Among many classes a label can be unlikely although the model has no better one to propose.
    suspects = np.flatnonzero(disagrees & (log_odds >= np.log(MIN_ODDS)) & (top_probability > 0.5))
    suspects = suspects[np.argsort(-scores[suspects], kind="stable")]
    return [
        LabelDoubt(row, int(labels[row]), int(predicted[row]), score)
        for row, score in zip(rows[suspects].tolist(), scores[suspects].tolist(), strict=True)
    ]


def _fit_temperature(log_odds: np.ndarray, disagrees: np.ndarray) -> float:
    """Find the divisor of the model's log-odds that best predicts where it agrees with the label (Guo et al. 2017).

    A rate of wrong labels is fitted alongside, or those labels would make the model look too sure of itself.
    """
    if len(log_odds) < _MIN_CALIBRATION_INPUTS or not disagrees.any():
        return 1.0
    # Rounding lets inputs share their terms, so the time does not grow with their number.
    levels, positions = np.unique(log_odds.round(1), return_inverse=True)
    disagreements = np.bincount(positions, weights=disagrees)
    agreements = np.bincount(positions, weights=~disagrees)
    chances = expit(levels / _TEMPERATURES[:, None, None]) * (1 - _NOISE_RATES[:, None])
    chances = chances.clip(_TINY, 1 - _TINY)
    log_likelihoods = np.log(chances) @ agreements + np.log1p(-chances) @ disagreements
    # A weak prior towards 1 settles the cases where every temperature fits, as when the model is sure of everything.
    log_prior = -(np.log(_TEMPERATURES) ** 2)
    return float(_TEMPERATURES[(log_likelihoods.max(axis=1) + log_prior).argmax()])
