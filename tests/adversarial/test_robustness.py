import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import nncov
from nncov.adversarial.clever import CleverEstimator, fit_end_point
from nncov.adversarial.lipschitz import lipschitz_bound
from nncov.models.zoo.cifar_resnet import CifarResNet
from tests.support.awkward import Wired, mlp


@pytest.mark.parametrize(("norm", "dual", "radius"), [(1, math.inf, 0.5), (2, 2, 0.2), ("inf", 1, 0.07)])
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)], ids=str)
def test_clever_on_a_linear_model(norm, dual, radius, ending):
    layer, x = nn.Linear(12, 4).requires_grad_(False), torch.rand(15, 12)
    logits = layer(x)
    normals = (layer.weight[logits.argmax(1), None] - layer.weight).norm(dual, dim=2)
    exact = ((logits.amax(1, keepdim=True) - logits) / normals).nan_to_num(math.inf).amin(1)
    clever = nncov.robustness(nn.Sequential(layer, ending), x, norm=norm, radius=radius, batches=5).clever
    assert clever.scores == pytest.approx(exact.clamp(max=radius).tolist(), rel=1e-4)
    assert (clever.capped, clever.refuted, clever.fallbacks) == (int((exact > radius).sum()), 0, 15)
    assert 0 < clever.capped < 15


def test_the_same_seed_and_another_chunk_size_give_the_same_scores(digits):
    state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    runs = [(0, None), (0, None), (0, 7), (1, None)]
    a, b, c, d = (nncov.robustness(digits[0], digits[2], limit=3, seed=s, batch_size=n).clever.scores for s, n in runs)
    assert a == b != d and c == pytest.approx(a, rel=1e-3)
    assert torch.equal(state, torch.get_rng_state()) and (numpy_state == np.random.get_state()[1]).all()


def test_a_score_that_an_attack_beats_is_flagged():
    """The steep part is a thin slab, which random points miss and the gradient leads into."""
    model = Wired(
        lambda m, x: m.out(torch.stack([1.5 + 0 * x[:, 0], 0.1 * (s := x.sum(1) - 100) + 5 * (s - 7).relu()], 1)),
        out=nn.Identity(),
    )
    result = nncov.robustness(model, torch.full((1, 200), 0.5), radius=1.2)
    assert result.clever.scores == pytest.approx([1.5 / (0.1 * 200**0.5)], rel=1e-4)
    assert result.clever.refuted == 1 and "overestimates" in result.warnings[-1]
    assert result.to_dict()["warning_codes"][-1] == "clever-refuted"
    (row,) = result.to_frame().to_dict("records")
    assert (row["index"], row["predicted"], row["rival"], row["margin"], row["refuted"]) == (0, 0, 1, 1.5, True)


@pytest.mark.parametrize(("norm", "dual", "radius"), [(1, math.inf, 0.5), (2, 2, 0.2), ("inf", 1, 0.07)])
def test_each_score_is_challenged_within_its_own_radius(norm, dual, radius, monkeypatch):
    """On a linear model the distance is known, so exactly the scores that are made too large must fall."""
    layer, x, estimate = (
        nn.Linear(12, 2).requires_grad_(False),
        0.4 + 0.2 * torch.rand(30, 12),
        CleverEstimator.estimate,
    )
    layer.bias -= layer(x).mean(0)
    exact = (layer(x)[:, 0] - layer(x)[:, 1]).abs() / (layer.weight[0] - layer.weight[1]).norm(dual)

    def distorted(self, one, index, input_range):
        score = [0.8 * float(exact[index]), 1.3 * float(exact[index]), None][index % 3]
        return estimate(self, one, index, input_range) | {"score": score}

    monkeypatch.setattr(CleverEstimator, "estimate", distorted)
    clever = nncov.robustness(layer, x, norm=norm, radius=radius, batches=3, batch_size=7).clever
    assert [row["refuted"] for row in clever.inputs] == [False, True, False] * 10


def test_targets_rivals_and_bad_settings():
    model, x = mlp(classes=12), torch.rand(1, 4)
    ranked = model(x)[0].argsort(descending=True).tolist()
    top, aimed, own = (
        nncov.robustness(model, x, **k) for k in ({"rivals": 1}, {"target": ranked[1]}, {"target": ranked[0]})
    )
    assert top.clever.scores == aimed.clever.scores and own.clever.scores == [None] and own.clever.mean is None
    for arguments in ({"target": 12}, {"radius": -1}, {"norm": 3}, {"batches": 0}):
        with pytest.raises(nncov.UsageError):
            nncov.robustness(model, x, **arguments)
    assert nncov.robustness(model, x, task="other").lipschitz == top.lipschitz


@pytest.mark.parametrize("shape", [2, 3, 5])
def test_the_weibull_fit_against_scipy(shape):
    maxima = stats.weibull_max.rvs(shape, loc=40, scale=6, size=400, random_state=1)
    expected = stats.weibull_max.fit(maxima, shape, loc=40, scale=6)
    fit = fit_end_point(maxima)
    assert (fit.shape, fit.end_point) == pytest.approx(expected[:2], rel=2e-3) and fit.fallback is None
    assert fit.p_value == pytest.approx(stats.kstest(maxima, "weibull_max", expected).pvalue, abs=0.02)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40))
def test_the_end_is_finite_and_never_below_the_largest_sample(maxima):
    fit = fit_end_point(np.array(maxima))
    assert max(maxima) <= fit.end_point < math.inf and (fit.fallback is None or fit.end_point == max(maxima))


def test_a_sample_of_another_shape_is_rejected():
    rng = np.random.default_rng(0)
    fit = fit_end_point(np.concatenate([rng.normal(10, 0.1, 150), rng.normal(11.5, 0.6, 150)]))
    assert fit.fallback in ("rejected", "no maximum")


def layer(*rows):
    module = nn.Linear(len(rows[0]), len(rows))
    module.weight.data = torch.tensor(rows).float()
    return module


def in_place_on_a_part(m, x):
    x = m.a(x)
    x[:, :1] *= 10
    x[:, 1:] = x[:, 1:] / 2
    return x


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (lambda m, x: m.b(m.a(x).relu()), 7 * 2),
        (lambda m, x: m.b(x + m.a(x)), (1 + 7) * 2),
        (lambda m, x: m.b(m.a(x).sub_(x, alpha=3)), (7 + 3) * 2),
        (lambda m, x: torch.cat([m.a(x), m.b(x)], 1).tanh(), 7),
        (lambda m, x: F.dropout(m.a(x).sigmoid(), training=False), 7 / 4),
        (lambda m, x: m.norm(m.a(x)), 7 * 3 / 2),
        (lambda m, x: (1 - x * torch.tensor([2, -5])) @ m.a.weight, 5 * 6),
        (lambda m, x: m.a(x).softmax(1), 7),
        (lambda m, x: F.log_softmax(m.a(x), dim=1), 7),
        (lambda m, x: m.b(m.a(x).softmax(1)), 7 / 2 * 2),
        (in_place_on_a_part, 70),
        (lambda m, x: m.a(x) * m.b(x), "mul"),
        (lambda m, x: m.a(F.layer_norm(x, (2,))), "native_layer_norm"),
        (lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), "a branch on the input's values"),
    ],
)
def test_the_lipschitz_bound_by_hand(wiring, expected):
    norm = nn.BatchNorm1d(2, eps=0.5)
    norm.weight.data, norm.running_var = torch.tensor([1, -3.0]), torch.tensor([0.5, 3.5])
    model = Wired(wiring, a=layer([1, -2], [3, 4]), b=layer([1, 1], [0, -0.5]), norm=norm)
    bound = nncov.robustness(model, torch.rand(2, 2), std=0.5, batches=1).lipschitz
    if isinstance(expected, str):
        assert bound.log10 is None and bound.reason == f"there is no rule for {expected}"
    else:
        assert bound.log10 == pytest.approx(math.log10(2 * expected))


def test_a_bound_beyond_any_float():
    model = nn.Sequential(*(layer([1e20, 0], [0, 1]) for _ in range(20)))
    assert lipschitz_bound(model, torch.zeros(1, 2)).log10 == pytest.approx(400)


@given(
    st.integers(0, 1000), st.sampled_from([nn.ReLU6, nn.GELU, nn.SiLU, nn.ELU, nn.Hardswish, nn.PReLU, nn.LeakyReLU])
)
def test_no_gradient_exceeds_the_bound(seed, activation):
    torch.manual_seed(seed)
    parts = [nn.ConvTranspose2d(2, 4, 2, groups=2), activation(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 1), nn.AvgPool2d(2)]
    for model in (nn.Sequential(*parts, nn.Flatten()).eval(), CifarResNet(8, width=2, channels=2).eval()):
        x = torch.randn(1, 2, 5, 5)
        steepest = torch.autograd.functional.jacobian(model, x)[0].flatten(1).abs().sum(1).max()
        assert steepest <= 10 ** lipschitz_bound(model, x).log10


def test_resnet20s_bound_against_a_walk_over_its_blocks(resnet20):
    def gain(conv, norm):
        return float(
            conv.weight.abs().sum((1, 2, 3)).max() * (norm.weight.abs() / (norm.running_var + 1e-5).sqrt()).max()
        )

    net = resnet20.module
    with torch.no_grad():
        expected = gain(net.conv1, net.bn1) / 0.224 * float(net.linear.weight.abs().sum(1).max())
        for block in (*net.layer1, *net.layer2, *net.layer3):
            expected *= 1 + gain(block.conv1, block.bn1) * gain(block.conv2, block.bn2)
    found = nncov.robustness(resnet20, torch.rand(1, 3, 32, 32), batches=1, samples_per_batch=1).to_dict()
    assert found["lipschitz"]["log10"] == pytest.approx(math.log10(expected))
