"""The contract that every registered task keeps, and hand-worked cases for each."""

import math

import pytest
import torch

import nncov
from nncov.data.batch import Batch
from nncov.tasks.base import NO_LABEL, ModelOutput
from nncov.tasks.registry import TASKS, create_task, infer_task


def output_of(rows, labels=None, sigmoid=False, probabilities=False):
    labels = None if labels is None else torch.tensor(labels)
    return ModelOutput(torch.tensor(rows), Batch(None, torch.arange(len(rows)), labels), sigmoid, probabilities)


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if not task.has_outcomes])
def test_contract(name):
    task = create_task(name)
    output = output_of([[2.0, 0.0, 1.0], [0.0, 3.0, -1.0]])
    decoded = task.decode(output)
    predictions = task.predict(decoded)
    assert task.name == name and decoded.ndim == 2 and len(decoded) == len(predictions) == 2
    assert torch.equal(task.predict(decoded[1:]), predictions[1:])
    assert task.failed(predictions, task.expected(None, decoded)).tolist() == [False, False]
    assert task.failed(predictions, torch.full((2,), NO_LABEL)).tolist() == [False, False]
    assert all(scores.shape == (2,) for scores in task.uncertainty(decoded).values())
    assert all(value is None for value in task.metrics(predictions, torch.full((2,), NO_LABEL)).values())
    before = decoded.clone()
    output.value.zero_()  # A model may reuse its output's memory.
    assert torch.equal(decoded, before)


def test_classification_failures_and_accuracy():
    task = create_task("classification")
    decoded = task.decode(output_of([[2.0, 0.0], [0.0, 3.0], [math.nan, 0.0], [0.0, 5.0]]))
    predictions = task.predict(decoded)
    labels = torch.tensor([0, 0, 0, NO_LABEL])
    assert predictions.tolist() == [0, 1, NO_LABEL, 1]
    assert task.failed(predictions, labels).tolist() == [False, True, True, False]
    assert task.expected(labels, decoded).tolist() == [0, 0, 0, 1]
    assert task.metrics(predictions, labels) == {"accuracy": 1 / 3}


def test_classification_uncertainty_of_probabilities():
    task = create_task("classification")
    scores = task.uncertainty(task.decode(output_of([[0.5, 0.25, 0.25]], probabilities=True)))
    expected = {"confidence": 0.5, "gini": 0.625, "margin": 0.25, "entropy": 1.5 * math.log(2)}
    assert {name: float(value) for name, value in scores.items()} == pytest.approx(expected)


@pytest.mark.parametrize(("score", "sigmoid"), [(0.75, True), (math.log(3), False)])
def test_one_score_is_that_of_the_second_class(score, sigmoid):
    logits = create_task("classification").decode(output_of([[score]], sigmoid=sigmoid))
    assert logits.softmax(1)[0].tolist() == pytest.approx([0.25, 0.75])


def test_margins_and_decisive_leads():
    task = create_task("classification")
    logits = torch.tensor([[4.0, 1.0, 3.0], [10.0, 9.95, 0.0]])
    assert task.margins(logits)[0].tolist() == [-1, 3, 1]
    assert task.is_decisive(logits, 0.1).tolist() == [True, False]


def test_inferring_and_naming_a_task():
    assert infer_task(output_of([[1.0, 2.0]])).name == "classification"
    assert infer_task(output_of([[0.3], [0.4]], labels=[0, 1])).name == "classification"
    assert infer_task(output_of([[0.3], [0.4]], labels=[0, 7])).name == "other"
    assert infer_task(output_of([[0.3]])).name == "other"
    with pytest.raises(nncov.UsageError, match="Did you mean 'classification'"):
        create_task("clasification")
