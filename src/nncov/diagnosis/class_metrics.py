"""Compute accuracy, precision and recall with their intervals, and the confusion matrix."""

from dataclasses import dataclass

import numpy as np

from nncov.runs.proportion import Proportion

MIN_CLASS_SIZE = 10
"""With fewer inputs, even a class without a failure may have an accuracy of 70%."""


@dataclass(frozen=True)
class ClassScore:
    """These are the recall, which is the accuracy on inputs with this label, and the precision of one class."""

    index: int
    recall: Proportion
    precision: Proportion


@dataclass(frozen=True)
class ClassMetrics:
    """These are a classifier's figures on the inputs that have a label.

    Attributes:
        classes: The scores of every class of the model, in order.
        untested: The classes that no input has as its label.
        too_small: The other classes with fewer than `MIN_CLASS_SIZE` inputs.
        confusion: The cells of the confusion matrix that are not 0, as (label, predicted, inputs), largest first.
    """

    accuracy: Proportion
    classes: tuple[ClassScore, ...]
    untested: tuple[int, ...]
    too_small: tuple[int, ...]
    confusion: tuple[tuple[int, int, int], ...]


def compute_class_metrics(labels: np.ndarray, predicted: np.ndarray, failed: np.ndarray, classes: int) -> ClassMetrics:
    """Compute the figures of each class, in time and memory that grow only linearly with the number of classes.

    Args:
        labels: The class of each input, or -1. A label that the model does not have counts in the accuracy alone.
        predicted: The predicted class of each input, or -1.
        failed: Whether the task judged each prediction a failure.
        classes: The number of classes of the model.

    Example:
        >>> compute_class_metrics(np.array([0, 0]), np.array([0, 1]), np.array([False, True]), 2).confusion
        ((0, 0, 1), (0, 1, 1))
    """
    has_label = labels >= 0
    has_known_label = has_label & (labels < classes)
    has_both = has_known_label & (predicted >= 0)
    sizes = np.bincount(labels[has_known_label], minlength=classes).tolist()
    correct = np.bincount(labels[has_known_label & ~failed], minlength=classes).tolist()
    predictions = np.bincount(predicted[has_both], minlength=classes).tolist()
    scores = tuple(
        ClassScore(index, Proportion(correct[index], sizes[index]), Proportion(correct[index], predictions[index]))
        for index in range(classes)
    )
    cells, counts = np.unique(labels[has_both].astype(np.int64) * classes + predicted[has_both], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    cell_labels, cell_predictions = np.divmod(cells[order], max(classes, 1))
    return ClassMetrics(
        accuracy=Proportion.of(~failed[has_label]),
        classes=scores,
        untested=tuple(index for index, size in enumerate(sizes) if size == 0),
        too_small=tuple(index for index, size in enumerate(sizes) if 0 < size < MIN_CLASS_SIZE),
        confusion=tuple(zip(cell_labels.tolist(), cell_predictions.tolist(), counts[order].tolist(), strict=True)),
    )
