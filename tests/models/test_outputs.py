"""Classes, and models without any."""

import pytest
import torch
from torch import nn

import nncov
from tests.support.awkward import Wired, mlp

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "end",
    [
        lambda z: z,
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: (z, z[:, :2]),
        lambda z: (z.sum(), z),
        lambda z: {"features": z[:, :2], "logits": z},
        lambda z: z[..., None, None],
        torch.squeeze,
    ],
)
@pytest.mark.parametrize("batch_size", [None, 1])
def test_probabilities_are_the_same_however_they_are_returned(end, batch_size):
    body = mlp()
    table = nncov.measure(Wired(lambda m, x: end(m.body(x)), body=body), X, batch_size=batch_size).table
    p = body(X).softmax(1).detach()
    assert table.predicted.tolist() == p.argmax(1).tolist()
    assert table.scores["gini"] == pytest.approx((1 - (p**2).sum(1)).numpy(), abs=1e-6)


@pytest.mark.parametrize("end", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_one_output_with_labels_0_and_1_is_binary(end):
    line = nn.Linear(4, 1)
    run = nncov.measure(nn.Sequential(line, end), (X, (line(X) > 0).float()))
    assert (run.classes, run.accuracy) == (2, 1)
    assert run.table.scores["confidence"] == pytest.approx(line(X).abs().sigmoid()[:, 0].detach().numpy())


@pytest.mark.parametrize(
    ("outputs", "data", "options"),
    [(1, X, {}), (1, (X, X[:, 0]), {}), (2, (X, X[:, :2]), {}), (8, X, {"task": "other"}), (3, X.view(20, 2, 4), {})],
    ids=["one output", "regression", "two targets", "embedding", "per step"],
)
def test_without_classes_all_inputs_are_one_group(outputs, data, options):
    run = nncov.measure(mlp(classes=outputs), data, train=data, **options)
    assert (run.classes, run.accuracy, run["dsc"].value) == (None, None, None)
    assert "no classes" in run["dsc"].reason and run["lsc"].value > 0
    with pytest.raises(nncov.CannotFit, match="dsc"):
        nncov.measure(mlp(classes=outputs), data, train=data, criteria="dsc", **options)
