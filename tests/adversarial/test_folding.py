"""Gradients with batch norms folded in, against plain autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import nncov
from nncov.adversarial.folding import Folding
from tests.support.awkward import Wired


def parts(affine=True, **geometry):
    torch.manual_seed(0)
    conv, norm = nn.Conv2d(4, 6, 3, **geometry), nn.BatchNorm2d(6, affine=affine)
    for values in (norm.running_mean, *norm.parameters()):
        values.data.normal_()
    norm.running_var.uniform_(0.2, 3)
    return {"conv": conv, "norm": norm}


def compared(model):
    """Whether any norm was folded, once outputs and gradients have been found equal."""
    model, x = model.eval().requires_grad_(False), torch.rand(5, 4, 11, 9).to(memory_format=torch.channels_last)
    plain = model(x.requires_grad_())
    with Folding():
        folded = model(x)
    weights, nodes, seen = torch.randn_like(plain), [folded.grad_fn], set()
    assert torch.equal(plain, folded)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (folded, plain)), atol=1e-4, rtol=1e-4)
    while nodes:
        seen.add(type(node := nodes.pop()).__name__)
        nodes += [before for before, _ in node.next_functions if before]
    return "_NormedConvolutionBackward" in seen


@settings(max_examples=25)
@given(
    stride=st.sampled_from([1, 2, (2, 1)]),
    padding=st.sampled_from([0, 1, (2, 0)]),
    dilation=st.sampled_from([1, 2]),
    groups=st.sampled_from([1, 2]),
    bias=st.booleans(),
    affine=st.booleans(),
)
def test_any_geometry(affine, **geometry):
    assert compared(nn.Sequential(*parts(affine, **geometry).values(), nn.ReLU(inplace=True)))


def hooked(m, x):
    (y := m.conv(x)).register_hook(lambda gradient: gradient.clamp(min=0))
    return m.norm(y)


@pytest.mark.parametrize(
    ("wiring", "folds"),
    [
        (lambda m, x: m.norm(y := m.conv(x)) * y, True),
        (lambda m, x: m.norm(m.conv(x).mul_(3)), False),
        (lambda m, x: m.conv(x) + 0 * m.norm(m.conv(2 * x).tanh()), False),
        (lambda m, x: m.norm.train()(m.conv(x)), False),
        (lambda m, x: m.norm(torch.conv2d(x, m.conv.weight * x.mean())), False),
        (hooked, False),
    ],
)
def test_other_wirings(wiring, folds):
    assert compared(Wired(wiring, **parts())) == folds


def test_a_model_that_repeats_its_forward_pass():
    def scores(wrapped):
        body = nn.Sequential(*parts().values(), nn.ReLU())
        model = Wired(lambda m, x: m.head(wrapped(m.body, x).mean((2, 3))), body=body, head=nn.Linear(6, 3))
        return nncov.robustness(model, torch.rand(2, 4, 9, 9), radius=100, batches=3).clever.scores

    plain = scores(lambda body, x: body(x))
    assert scores(lambda body, x: checkpoint(body, x, use_reentrant=False)) == pytest.approx(plain, rel=1e-3)
    assert max(plain) < 100
