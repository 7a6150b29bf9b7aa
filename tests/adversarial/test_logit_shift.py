"""Adding one number to all logits changes no probability, so it must change no attack and no campaign."""

import pytest
import torch
from torch import nn

import nncov


def linear_model(shift, classes):
    """Return a model with small margins, and inputs that are far from the bounds."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
    x = 0.3 + 0.4 * torch.rand(12, 1, 8, 8)
    model[1].bias.data = shift - model[1].weight.data.sum(1) / 2
    return model, x


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "attack", ["cw", "jsma:theta=0.05", "bim:eps=0.03,stop=true,step=0.001,steps=30", "fgsm:eps=0.02"]
)
def test_attacks(attack, classes):
    plain, shifted = (nncov.attack(*linear_model(shift, classes), attacks=attack).to_dict() for shift in (0, -100))
    assert shifted["attacks"][0]["robust_correct"] == plain["attacks"][0]["robust_correct"] < 12
    assert shifted["attacks"][0]["median_l2"] == pytest.approx(plain["attacks"][0]["median_l2"], rel=0.02)


def test_cw_reaches_the_closed_form_distance():
    model, x = linear_model(-100, 2)
    weight = model[1].weight.data
    distances = model(x).diff().abs()[:, 0] / (weight[1] - weight[0]).norm()
    median = nncov.attack(model, x, attacks="cw").to_dict()["attacks"][0]["median_l2"]
    assert median == pytest.approx(distances.quantile(0.5).item(), rel=0.03)


@pytest.mark.parametrize("oracle", [{}, {"tolerance": 0.02}])
def test_the_fuzzer(oracle):
    job = {"guide": "none", "budget": 128, "shrink": False, **oracle}
    plain, shifted = (nncov.fuzz(*linear_model(shift, 4), **job) for shift in (0, -100))
    assert shifted.distinct_failures == plain.distinct_failures > 0
