"""Training a module that has been trained already."""

import copy

import torch
from torch import nn

import nncov


def make_data():
    x = torch.randn(200, 3)
    return x, x.argmax(1)


def trained_model():
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = 5 * torch.eye(3)
    return model


def test_a_trained_module_gets_the_fine_tuning_rate():
    data = make_data()
    result = nncov.train(trained_model(), data)
    assert result.losses == nncov.train(trained_model(), data, learning_rate=3e-4).losses
    assert "learning-rate" in [assumption.about for assumption in result.assumptions] and not result.warnings


def test_a_new_module_gets_the_full_rate():
    data = make_data()
    model = nn.Linear(3, 3)
    assert nncov.train(copy.deepcopy(model), data).losses == nncov.train(model, data, learning_rate=5e-3).losses


def test_a_fall_in_accuracy_is_warned_of():
    x, y = make_data()
    wrong = (x.repeat(3, 1), (y.repeat(3) + 1) % 3)
    result = nncov.train(trained_model(), (x, y), extra=wrong, test=(x, y), learning_rate=0.5)
    assert [warning.code for warning in result.warnings] == ["accuracy-fell"]
    assert "from 100.0% to" in result.warnings[0]
