"""Channels are found after they have moved, even where every axis has the same size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nncov
from tests.support.awkward import Wired
from tests.support.spy import assert_same, trace_of, values_of


@pytest.mark.parametrize("side", [4, 6])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_convnext_block_ends_with_its_channels_first(side, batch_size):
    def block(m, x):
        return x + m.project(F.gelu(m.norm(m.conv(x).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)

    parts = {"conv": nn.Conv2d(4, 4, 1), "norm": nn.LayerNorm(4), "project": nn.Linear(4, 4)}
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Wired(block, **parts))
    x = torch.randn(4, 3, side, side)
    options = {"batch_size": batch_size, "channels": "first"}
    assert_same(values_of(model, x, layers="1", **options), {"1": model(x).mean((2, 3))})
    torch.testing.assert_close(trace_of(model, x, trace="1", **options), model(x).mean((2, 3)).detach())


@pytest.mark.parametrize(
    ("move", "positions"),
    [(lambda x: x.movedim(1, -1).contiguous(), (1, 2)), (lambda x: x[:, :, 0].mT, 1), (lambda x: x.mean(2), 2)],
    ids=["Swin", "tokens", "pooled"],
)
def test_a_patch_embedding_moves_its_channels(move, positions):
    model = nn.Sequential(Wired(lambda m, x: move(m.conv(x)), conv=nn.Conv2d(3, 5, 1)), nn.Tanh())
    x = torch.randn(5, 3, 5, 5)
    assert_same(values_of(model, x, activations=True), {"1": model(x).mean(positions)})


def test_a_layer_norm_that_keeps_its_channels_first():
    class ChannelLayerNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    model = nn.Sequential(nn.Conv2d(3, 5, 1), ChannelLayerNorm(5))
    x = torch.randn(2, 3, 6, 7)
    assert_same(values_of(model, x, layers="1"), {"1": model(x).mean((2, 3))})


def test_a_linear_module_whose_weight_is_applied_from_the_left():
    model = Wired(lambda m, x: m.project.weight @ x.mT, project=nn.Linear(4, 6))
    x = torch.randn(6, 6, 4)
    assert_same(values_of(model, x), {"project": model.project(x).mean(1)})
    assert nncov.layers(model, x).skipped == ()


def test_a_conditional_convolution_is_one_layer():
    from timm.layers import CondConv2d

    parts = {"route": nn.Linear(3, 2), "conv": CondConv2d(3, 5, 3, num_experts=2)}
    model = Wired(lambda m, x: m.conv(x, m.route(x.mean((2, 3)))), **parts)
    x = torch.randn(4, 3, 6, 6)
    assert_same(values_of(model, x), {"route": model.route(x.mean((2, 3))), "conv": model(x).mean((2, 3))})
