"""Use the model's confidence to rank labels that may be wrong, and to estimate the accuracy on unlabelled data.

The ranking is by self-confidence (Northcutt et al. 2021): the probability that the model gives to the label. Most
networks are too sure of themselves, so the list ends where a calibrated model would stop being sure.

The estimate is by average thresholded confidence (Garg et al. 2022).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from nncov.errors import ResultWarning

MIN_ODDS = 15
"""A label is suspect if, after calibration, the predicted class is this many times as likely."""

_TEMPERATURES = np.geomspace(0.25, 16, 49)
_NOISE_RATES = np.array([0, 0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3])
_MIN_CALIBRATION_INPUTS = 50
_TINY = 1e-12

MIN_LABELLED_INPUTS = 20
TYPICAL_ERROR = 0.08
"""The mean absolute error of the estimate for a ResNet-20 on corrupted CIFAR-10 images."""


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


@dataclass(frozen=True)
class AccuracyEstimate:
    """This is a guess at the accuracy on new data. It is never a measurement, so show it with its warning."""

    value: float
    warning: ResultWarning


def estimate_accuracy(
    confidence: np.ndarray, failed: np.ndarray, new_confidence: np.ndarray
) -> AccuracyEstimate | None:
    """Find the confidence below which as many test inputs lie as fail, and count the new inputs above it.

    Args:
        confidence: The model's confidence on each labelled test input. NaN counts as the lowest.
        failed: Whether the model failed on each of them.
        new_confidence: Its confidence on each new input.

    Returns:
        The estimate, or None if there are no new inputs or too few labelled ones.
    """
    if len(confidence) < MIN_LABELLED_INPUTS or not len(new_confidence):
        return None
    confidence = np.nan_to_num(confidence, nan=-1)
    new_confidence = np.nan_to_num(new_confidence, nan=-1)
    correct = int((~failed).sum())
    threshold = np.sort(confidence)[min(len(confidence) - correct, len(confidence) - 1)]
    # Many inputs can tie at the threshold, above all at a confidence of 1. They count in the share that makes the
    # estimate exact on the test inputs.
    tie_share = (correct - (confidence > threshold).sum()) / (confidence == threshold).sum()
    value = float((new_confidence > threshold).mean() + tie_share * (new_confidence == threshold).mean())
    message = (
        f"The model's confidence suggests an accuracy of about {value:.0%} on the new data. This is not a measurement: "
        f"on corrupted images such estimates were off by {100 * TYPICAL_ERROR:.0f} points on average, and they are too "
        "high where the model is wrong and sure. Label some of the new data to measure it."
    )
    return AccuracyEstimate(value, ResultWarning("accuracy-estimated", message))
