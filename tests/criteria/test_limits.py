"""What is too large is refused after the trial passes, before the model has seen the data."""

import pytest
import torch
from torch import nn

import nncov
from nncov.criteria import cc
from tests.support.awkward import mlp
from tests.support.batches import layer, result_of

TRIAL = 4


def counting(model):
    """The sizes of the batches that the model is given."""
    sizes = []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    return sizes


def maps(side):
    """With reduce='none', layers of 8 and 4 times side² neurons, and one of 3."""
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    return nn.Sequential(nn.Conv2d(1, 8, 1), nn.Conv2d(8, 4, 1), *pooling), torch.randn(12, 1, side, side)


@pytest.mark.parametrize(
    "spec", ["kmnc:k", "tknc:k", "tknp:k", "region:k", "lsc:buckets", "dsc:buckets", "mdsc:buckets", "nlc:step"]
)
def test_a_parameter_of_a_billion_is_refused_before_the_model_runs(spec):
    model, x = mlp(), torch.randn(12, 4)
    sizes = counting(model)
    with pytest.raises(nncov.NncovError, match=r"must be from \d to [\d,]+, not 1000000000"):
        nncov.measure(model, x, train=x, criteria=f"{spec}={10**9}")
    assert sizes == []


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ("kmnc:k=10000", "would need 1,966,110,000 cells, over the limit of 268,435,456"),  # 12 * 128² + 3 neurons.
        ("nlc", r"With reduce='none', 0 has 131,072 neurons, and nlc.* would take 65,665 MB for it alone"),
        ("nlc:prior=true", "131,072 neurons"),
        ("ss", "has 8,590,131,200 obligations"),  # 2^17 * 2^16 + 2^16 * 3.
    ],
)
def test_too_many_neurons_are_refused_before_the_reference_is_read(criteria, message):
    model, x = maps(128)
    sizes = counting(model)
    for job in (
        lambda **options: nncov.measure(model, x, train=x, criteria=criteria, **options),
        lambda **options: nncov.fit(model, x, criteria=criteria, **options),
        lambda **options: nncov.fuzz(model, x.sigmoid(), train=x, guide=criteria, **options),
    ):
        with pytest.raises(nncov.NncovError, match=message):
            job(reduce="none")
    assert max(sizes) <= TRIAL


def test_a_budget_beyond_the_machine_is_refused():
    model, x = maps(512)  # 2^21 neurons take 16 TiB.
    with pytest.raises(nncov.NncovError, match=r"would take 20,97\d,\d+ MB, and this machine has"):
        nncov.measure(model, x, criteria=f"nlc:memory={10**9}", reduce="none")


def test_the_default_set_leaves_wide_layers_out_of_nlc_instead():
    result = nncov.measure(*maps(128), reduce="none")["nlc"]
    assert result.details["left_out"] == ["0", "1"] and list(result.layers) == ["4"]


def test_a_suite_too_long_for_mcdc_is_refused_from_its_length():
    model, x = mlp(hidden=2**10 - 3), torch.zeros(1, 4).expand(2**19 + 1, 4)
    sizes = counting(model)
    with pytest.raises(nncov.NncovError, match="524,289 inputs pass the limit of 536,870,912 values"):
        nncov.measure(model, x, criteria="ss")
    assert max(sizes) <= TRIAL


def test_the_centres_of_cc_are_limited(monkeypatch):
    monkeypatch.setattr(cc, "MAX_CENTRE_VALUES", 5)
    assert result_of("cc:radius=1", layer([[0, 0], [5, 5], [5, 5]])).value == 2
    with pytest.raises(nncov.NncovError, match="limit of 5 values"):
        result_of("cc:radius=1", layer([[0, 0], [5, 5], [9, 9]]))
