import copy
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import nncov
from nncov.adversarial.attacks.jsma import find_salient_pairs
from nncov.adversarial.norms import NORM_ORDERS, Ball, project_to_valid
from nncov.data.input_range import InputRange
from tests.support import outside

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def linear(classes=2, features=20, inputs=30):
    """Inputs far enough from the bounds, and near enough to a boundary, for closed forms to hold."""
    layer, x = nn.Linear(features, classes), 0.45 + 0.1 * torch.rand(inputs, features)
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    with torch.no_grad():
        logits = layer(x)
    y, weight = logits.argmax(1), layer.weight.detach()
    return layer, x, y, logits.amax(1, keepdim=True) - logits, weight[y, None] - weight


@pytest.fixture
def floats(digits):
    model, _, (x, y) = digits
    x, y = torch.from_numpy(x[:40, None]) / 255, torch.from_numpy(y[:40])
    module = copy.deepcopy(model.module).eval()  # foolbox leaves gradients on the weights, which other tests share.
    right = module(x).argmax(1) == y
    return module, x[right], y[right]


@pytest.mark.parametrize(("norm", "dual", "eps"), [("inf", 1, 0.005), ("2", 2, 0.02)])
def test_fgsm_on_a_linear_model(norm, dual, eps):
    model, x, y, margins, normals = linear()
    normal = normals.sum(1)
    broken = margins.sum(1) < eps * normal.norm(dual, dim=1)
    result = nncov.attack(model, (x, y), attacks=f"fgsm:eps={eps},norm={norm}")
    direction = normal.sign() if norm == "inf" else normal / normal.norm(dim=1, keepdim=True)
    assert 0 < broken.sum() < 30 and result.examples.source.tolist() == broken.nonzero()[:, 0].tolist()
    np.testing.assert_allclose(result.examples.x, (x - eps * direction)[broken], atol=1e-6)


@pytest.mark.parametrize(("classes", "spec"), [(2, "cw"), (2, "cw:kappa=0.1"), (2, "cw:target=next"), (4, "cw")])
def test_cw_with_defaults_is_close_to_the_closed_form(classes, spec):
    model, x, y, margins, normals = linear(classes)
    closest = ((margins + 0.1 * ("kappa" in spec)) / normals.norm(dim=2)).nan_to_num(math.inf, math.inf).amin(1)
    result = nncov.attack(model, (x, y), attacks=spec)
    ratios = torch.tensor([finding["l2"] for finding in result.findings]) / closest
    assert result.robust_correct == 0 and ratios.min() > 0.9999 and ratios.median() < 1.02 and ratios.mean() < 1.06


@pytest.mark.parametrize(("norm", "eps", "target"), [("inf", 0.15, None), ("2", 0.9, None), ("inf", 0.25, "next")])
def test_pgd_against_foolbox(floats, norm, eps, target):
    import foolbox

    model, x, y = floats
    kind = foolbox.attacks.LinfPGD if norm == "inf" else foolbox.attacks.L2PGD
    goal = foolbox.TargetedMisclassification((y + 1) % 10) if target else y
    peer = kind(rel_stepsize=0.25, steps=6, random_start=False)
    _, reference, success = peer(foolbox.PyTorchModel(model, (0, 1), "cpu"), x, goal, epsilons=eps)
    spec = f"pgd:eps={eps},steps=6,random_start=false,norm={norm}" + f",target={target}" * bool(target)
    result = nncov.attack(model, (x, y), attacks=spec, round=False)
    assert 0 < result.attacks[0].successes == success.sum() < len(x)
    np.testing.assert_allclose(result.examples.x, reference[result.examples.source], atol=1e-3)


def test_cw_against_foolbox_and_foolbox_as_an_attack(floats):
    import foolbox

    def peer(model, x, y):
        return foolbox.attacks.L2CarliniWagnerAttack(5, 300, initial_const=0.1).run(
            foolbox.PyTorchModel(model, (0, 1), "cpu"), x, y
        )

    result, reference = nncov.attack(floats[0], floats[1:], attacks=["cw", peer], round=False).attacks
    assert reference.name == "peer" and result.successes == result.attacked >= reference.successes > 30
    assert 0.8 < result.median_l2 / reference.median_l2 < 1.02


def naive_pair(a, b, free):
    pairs = list(itertools.combinations(np.flatnonzero(free).tolist(), 2))
    good = [(p, q) for p, q in pairs if a[p] + a[q] > 0 > b[p] + b[q]]
    if good:
        return max(good, key=lambda pair: -a[list(pair)].sum() * b[list(pair)].sum())
    return max(pairs, key=lambda pair: (a - b)[list(pair)].sum())


@given(st.integers(0, 10_000), st.integers(3, 40), st.floats(-1, 1), st.floats(-3, 1))
def test_the_pair_search_is_exact(seed, features, correlation, shift):
    rng = np.random.default_rng(seed)
    a = rng.normal(shift, size=(3, features))
    b, free = correlation * a + 0.3 * rng.normal(size=a.shape), rng.random(a.shape) < 0.8
    free[:, :2] = True
    found = find_salient_pairs(*map(torch.from_numpy, (a, b, free))).sort().values.tolist()
    assert found == [list(naive_pair(*row)) for row in zip(a, b, free, strict=True)]


@pytest.mark.parametrize(("theta", "target"), [(1, "next"), (-1, None), (0.4, None)])
def test_jsma_against_a_naive_one(floats, theta, target):
    model, x, y = floats[0], floats[1][:8], floats[2][:8]
    expected = {}
    for index, (start, label) in enumerate(zip(x.flatten(1), y.tolist(), strict=True)):
        now, logits = start.clone(), lambda flat: model(flat.view(1, 1, 8, 8))[0]
        aim = (label + 1) % 10 if target else int(logits(now).topk(2).indices[1])
        while (logits(now).argmax() != aim if target else logits(now).argmax() == label) and (now != start).sum() <= 14:
            jacobian = torch.autograd.functional.jacobian(logits, now).numpy() * np.sign(theta)
            pair = list(naive_pair(jacobian[aim], jacobian.sum(0) - jacobian[aim], now < 1 if theta > 0 else now > 0))
            now[pair] = (now[pair] + theta).clamp(0, 1)
        expected |= {index: now} if logits(now).argmax() != label else {}
    spec = f"jsma:theta={theta},gamma=0.25" + f",target={target}" * bool(target)
    plain, refined = (nncov.attack(model, (x, y), attacks=spec + more, round=False) for more in (",refine=false", ""))
    assert plain.examples.source.tolist() == list(expected) != []
    np.testing.assert_allclose(plain.examples.x.reshape(-1, 64), torch.stack(list(expected.values())), atol=1e-6)
    assert refined.attacks[0].successes >= plain.attacks[0].successes


def test_refining_jsma_undoes_needless_changes(floats):
    plain, refined = nncov.attack(floats[0], floats[1:], attacks=["jsma:gamma=1,refine=false", "jsma:gamma=1"]).attacks
    assert refined.successes == plain.successes and refined.metrics["distance"]["0"] < plain.metrics["distance"]["0"]


@given(st.integers(0, 1000), st.sampled_from(list(NORM_ORDERS)), st.floats(0, 0.5))
def test_rounding_never_leaves_the_ball_or_the_bounds(seed, norm, eps):
    torch.manual_seed(seed)
    pixels = torch.randint(0, 256, (5, 30), dtype=torch.uint8)
    scale, x = InputRange.of(pixels, None), pixels / 255
    proposed = x + torch.randn(5, 30) * 0.05
    proposed[0, :2] = torch.tensor([math.nan, math.inf])
    change = (scale.to_valid_input(project_to_valid(proposed, x, scale, Ball(norm, eps))).double() - pixels) / 255
    sizes, wanted = change.norm(NORM_ORDERS[norm], dim=1), (proposed.clamp(0, 1) - x)[1:].norm(NORM_ORDERS[norm], dim=1)
    assert sizes.max() <= eps * (1 + 1e-5) and (sizes[1:] >= 0.8 * wanted.clamp(max=eps) - 0.03).all()


@pytest.mark.parametrize("norm", NORM_ORDERS)
def test_points_are_uniform_in_the_ball(norm):
    ball = Ball(norm, 2.0)
    points = ball.sample(np.random.default_rng(0), 4000, 3)
    assert stats.kstest((points.norm(NORM_ORDERS[norm], dim=1) / 2) ** 3, "uniform").pvalue > 0.01
    assert points.mean(0).abs().max() < 0.06 and torch.equal(ball.sample(np.random.default_rng(0), 7, 3), points[:7])


def test_projection_onto_the_l1_ball():
    projected = Ball("1", 3.0).project(torch.tensor([[4.0, -3, 1], [1, -1, 0.5]]))
    assert projected.tolist() == [[2, -1, 0], [1, -1, 0.5]]


def test_the_reference_counts(resnet20):
    counts = outside.reference_values()["still_correct_of_first_500"]
    specs = [spec for spec in counts if ":" in spec]
    # Leaving an input alone once it is broken halves the time. test_pgd_against_foolbox compares full runs.
    attacks = [f"{spec},stop=true" if spec.startswith("bim") else spec for spec in specs]
    result = nncov.attack(resnet20, outside.shared("data/cifar10/test.npz"), attacks=attacks, limit=500, round=False)
    assert (result.correct, result.examples.x.dtype, result.examples.x.shape[1:]) == (455, np.float32, (32, 32, 3))
    assert [a.robust_correct for a in result.attacks] == pytest.approx(
        [counts[s] for s in specs], abs=counts["tolerance"]
    )
