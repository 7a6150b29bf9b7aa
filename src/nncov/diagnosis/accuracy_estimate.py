"""Estimate the accuracy on unlabelled data by average thresholded confidence (Garg et al. 2022)."""

from dataclasses import dataclass

import numpy as np

from nncov.errors import ResultWarning

MIN_LABELLED_INPUTS = 20
TYPICAL_ERROR = 0.08
"""The mean absolute error of the estimate for a ResNet-20 on corrupted CIFAR-10 images."""


@dataclass(frozen=True)
class AccuracyEstimate:
    """This is a guess at the accuracy on new data. It is never a measurement, so show it with its warning."""

    value: float
    typical_error: float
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
    return AccuracyEstimate(value, TYPICAL_ERROR, ResultWarning("accuracy-estimated", message))
