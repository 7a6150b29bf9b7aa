"""Figures by class, suspect labels, and the estimate of accuracy."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from nncov.diagnosis.class_metrics import compute_class_metrics
from nncov.diagnosis.confidence import estimate_accuracy, find_suspect_labels
from nncov.runs.proportion import Proportion


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (1, 1), (8, 10), (917, 1000)])
def test_the_interval_is_scipys_wilson_interval(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert Proportion(successes, trials).interval == pytest.approx(tuple(expected))


def test_figures_by_class_are_scikit_learns():
    labels, predicted = np.random.default_rng(0).integers(0, 7, (2, 300))
    metrics = compute_class_metrics(labels, predicted, labels != predicted, 7)
    precision, recall, _, _ = precision_recall_fscore_support(labels, predicted)
    assert [score.precision.value for score in metrics.classes] == pytest.approx(precision)
    assert [score.recall.value for score in metrics.classes] == pytest.approx(recall)
    cells = {cell: count for cell, count in np.ndenumerate(confusion_matrix(labels, predicted)) if count}
    assert {(label, prediction): count for label, prediction, count in metrics.confusion} == cells


def test_untested_and_small_classes_among_very_many():
    labels = np.array([0] * 10 + [2, -1, 30_000])
    predicted = np.array([0] * 10 + [-1, 5, 0])
    metrics = compute_class_metrics(labels, predicted, (labels >= 0) & (labels != predicted), 20_000)
    assert metrics.accuracy == Proportion(10, 12)
    assert metrics.too_small == (2,)
    assert metrics.untested == (1, *range(3, 20_000))
    assert metrics.confusion == ((0, 0, 10),)


@pytest.mark.parametrize("overconfidence", [0.5, 1, 3])
def test_planted_labels_are_found_however_sure_the_model_sounds(overconfidence):
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 3, 3000)
    # These logits are calibrated: they are the log-likelihoods of Gaussians around each class's corner.
    logits = 4 * (4 * np.eye(3)[labels] + generator.normal(size=(3000, 3)))
    probabilities = softmax(overconfidence * logits, axis=1)
    labels[:90] = (labels[:90] + 1) % 3
    doubts = find_suspect_labels(labels, logits.argmax(1), probabilities.max(1), probabilities[range(3000), labels])
    assert sum(doubt.row < 90 for doubt in doubts) >= 85
    assert len(doubts) <= 95
    assert [doubt.score for doubt in doubts] == sorted((doubt.score for doubt in doubts), reverse=True)


def test_a_model_that_guesses_casts_no_doubt():
    generator = np.random.default_rng(0)
    probabilities = softmax(4 * generator.normal(size=(2000, 5)), axis=1)
    labels = generator.integers(0, 5, 2000)
    label_probability = probabilities[range(2000), labels]
    assert not find_suspect_labels(labels, probabilities.argmax(1), probabilities.max(1), label_probability)


def test_the_estimate_counts_new_inputs_above_the_threshold():
    confidence = np.arange(100) / 100
    failed = np.arange(100) % 5 == 0
    estimate = estimate_accuracy(confidence, failed, np.array([0.1, 0.19, 0.2, 0.9, np.nan]))
    assert estimate.value == pytest.approx(2 / 5)
    assert "not a measurement" in estimate.warning


@pytest.mark.parametrize("failures", [0, 7, 40])
def test_the_estimate_is_exact_on_the_test_inputs_even_with_ties(failures):
    estimate = estimate_accuracy(np.ones(40), np.arange(40) < failures, np.ones(40))
    assert estimate.value == pytest.approx(1 - failures / 40)


def test_there_is_no_estimate_from_a_few_labels():
    assert estimate_accuracy(np.ones(5), np.zeros(5, dtype=bool), np.ones(40)) is None
