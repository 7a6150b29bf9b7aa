"""These test APGD, targeted APGD, Square and `auto` against closed forms and a naive second implementation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nncov
from nncov.adversarial.attacks.apgd import Apgd, check_intervals
from nncov.adversarial.attacks.apgd_targeted import TargetedApgd, logit_ratio
from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.attacks.square import Square
from nncov.data.input_range import InputRange
from nncov.reports.attacks import attack_page
from nncov.tasks.classification import Classification
from tests.support.awkward import Wired, mlp

QUICK_AUTO = "auto:steps=10,queries=350"


def linear_case(classes=5, shape=(1, 4, 4)):
    """Return a linear model, and inputs that are far enough from the bounds for its closed forms to hold."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes)).eval()
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    return model, 0.3 + 0.4 * torch.rand(30, *shape)


def distances_to_boundary(model, x, norm):
    """Return each input's distance to another class: the smallest margin over the dual norm of its gradient."""
    logits, weight = model(x).detach(), model[1].weight.detach()
    slopes = (weight[logits.argmax(1), None] - weight).norm(p=1 if norm == "inf" else 2, dim=2)
    return ((logits.amax(1, keepdim=True) - logits) / slopes).nan_to_num(torch.inf).amin(1)


def goal_of(labels):
    input_range = InputRange(torch.float32, 0.0, 1.0, None)
    return AttackGoal(Classification(), labels, None, input_range, torch.arange(len(labels)), 0)


def codes(result):
    return {warning.code for warning in result.warnings} - {"no-labels"}


def test_the_checks_and_the_ratio_worked_by_hand():
    assert check_intervals(100) == {22: 22, 41: 19, 57: 16, 70: 13, 80: 10, 87: 7, 93: 6, 99: 6}
    assert check_intervals(1) == {} and check_intervals(3) == {1: 1, 2: 1}
    logits, lead = torch.tensor([[1.0, 9, 3, 5, -4]]), torch.tensor([-4.0])
    assert logit_ratio(logits, lead).item() == pytest.approx(-4 / (9 - (3 + 1) / 2))
    assert logit_ratio(logits[:, :3], lead).item() == -4


def test_apgd_visits_the_points_of_the_published_algorithm():
    def height(x):
        return (torch.sin(23 * x).sum(1) + torch.cos(9 * x.sum(1))) / 9 - 2

    visited = []

    def logits_of(x):
        visited.append(x.detach().clone())
        return torch.stack([torch.zeros_like(x[:, 0]), height(x)], 1)

    torch.manual_seed(1)
    x, eps = torch.rand(4, 5, dtype=torch.float64), 0.2
    returned = Apgd(eps).propose(logits_of, x, goal_of(torch.zeros(4, dtype=torch.long)), 4)
    for row, path in enumerate(torch.stack(visited).unbind(1)):
        low, high = (x[row] - eps).clamp(min=0), (x[row] + eps).clamp(max=1)
        point = last = best = path[0]
        size, rises, last_check, halved, best_at_check = 2 * eps, 0, 0, False, height(best[None])
        for step in range(100):
            if step in (22, 41, 57, 70, 80, 87, 93, 99):
                stuck = not halved and height(best[None]) == best_at_check
                halved = rises < 0.75 * (step - last_check) or stuck
                rises, last_check, best_at_check = 0, step, height(best[None])
                if halved:
                    size, point = size / 2, best
            gradient = 23 * torch.cos(23 * point) - 9 * torch.sin(9 * point.sum())
            new = (point + size * gradient.sign()).clamp(low, high)
            if step:
                new = (point + 0.75 * (new - point) + 0.25 * (point - last)).clamp(low, high)
            assert torch.allclose(new, path[step + 1], atol=1e-9)
            rises += bool(height(new[None]) > height(point[None]))
            best = new if height(new[None]) > height(best[None]) else best
            last, point = point, new
        assert size < eps and torch.allclose(returned[row], best, atol=1e-9)


@pytest.mark.parametrize(("classes", "norm"), [(2, "inf"), (3, "2"), (5, "inf"), (5, "2")])
def test_targeted_apgd_breaks_exactly_the_inputs_of_a_linear_model_that_can_be_broken(classes, norm):
    model, x = linear_case(classes)
    distances = distances_to_boundary(model, x, norm)
    eps = float(distances.sort().values[14:16].mean())
    result = nncov.attack(model, x, attacks=f"apgd-t:steps=20,norm={norm}", eps=eps)
    assert result.examples.source.tolist() == (distances < eps).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("shape", "norm", "slack"), [((3, 3, 3), "inf", 0.9), ((9,), "inf", 0.9), ((1, 6, 6), "2", 0.6)]
)
def test_square_comes_close_to_a_linear_models_boundary(shape, norm, slack):
    model, x = linear_case(2, shape)
    distances = distances_to_boundary(model, x, norm)
    eps = float(distances.quantile(0.7))
    broken = {}
    for queries in (1, 300):
        result = nncov.attack(model, x, attacks=f"square:queries={queries},norm={norm}", eps=eps)
        broken[queries] = set(result.examples.source.tolist())
    near, reachable = (set((distances < limit).nonzero()[:, 0].tolist()) for limit in (slack * eps, eps))
    assert near <= broken[300] <= reachable and not near <= broken[1]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    norm=st.sampled_from(["inf", "2"]),
    eps=st.sampled_from([0, 0.01, 0.3, 5]),
)
def test_every_query_of_square_is_valid_whatever_the_shape_and_the_batch(shape, norm, eps):
    x = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    queries = []

    def logits_of(points):
        queries.append(points.clone())
        return torch.stack([torch.full((len(points),), 2.0), points.flatten(1).mean(1)], 1)

    goal, attack = goal_of(torch.zeros(3, dtype=torch.long)), Square(eps, queries=15, norm=norm)
    together = attack.propose(logits_of, x, goal, 3)
    points = torch.stack(queries)
    assert len(points) == 15 and points.min() >= 0 and points.max() <= 1
    assert (points - x).flatten(2).norm(p=float(norm), dim=2).max() <= eps + 1e-5
    alone = attack.propose(logits_of, x[2:], goal.take(torch.tensor([2])), 3)
    assert torch.allclose(alone, together[2:], atol=1e-5)


@pytest.mark.parametrize("name", ["apgd:steps=10", "apgd-t:steps=10", "square:queries=100", QUICK_AUTO])
def test_targets_are_reached_with_8_bit_examples_inside_the_budget(name):
    model, x = linear_case()
    pixels = (x[:, 0] * 255).to(torch.uint8).numpy()
    result = nncov.attack(model, pixels, attacks=f"{name},target=3", eps=40.7 / 255)
    examples = result.examples
    assert np.abs(examples.x.astype(int) - pixels[examples.source]).max() == 40
    reached = int((model(torch.from_numpy(examples.x) / 255).argmax(1) == 3).sum())
    assert reached == result.attacks[0].successes > 0.7 * result.attacks[0].attacked


def test_only_near_misses_are_tried_again():
    passes = torch.zeros(3)

    def logits_of(x):
        # The rival gains the budget of 0.1. That leaves 2% of the first input's margin, and 67% of the second's.
        passes.add_(torch.bincount((x[:, 1] * 2).round().long(), minlength=3) * x.requires_grad)
        return torch.stack([torch.full_like(x[:, 0], 0.602), x[:, 0]], 1)

    x = torch.tensor([[0.5, 0.0], [0.3, 0.5], [0.55, 1.0]])
    attack = TargetedApgd(0.1, steps=4, retries=3)
    goal = attack.choose_targets(goal_of(torch.zeros(3, dtype=torch.long)), logits_of(x))
    assert attack.search(logits_of, x, goal, 8)[1].tolist() == [False, False, True]
    assert passes[:2].tolist() == [4 * 5, 5] and passes[2] <= 2


def test_an_inputs_example_does_not_depend_on_the_other_inputs():
    model, x = linear_case()
    everything, few = (nncov.attack(model, x, attacks="apgd-t:steps=5", eps=0.02, limit=limit) for limit in (30, 8))
    assert 0 < len(few.findings) < 8
    assert np.allclose(everything.examples.x[everything.examples.source < 8], few.examples.x, atol=1e-6)


def test_auto_sees_through_reversed_gradients_and_warns():
    model, x = linear_case(2)
    distances = distances_to_boundary(model, x, "inf")
    eps = float(distances.sort().values[14:16].mean())
    reversed_model = Wired(lambda m, x: m.inner(2 * x.detach() - x), inner=model)
    default, misled = (nncov.attack(reversed_model, x, attacks=name, eps=eps) for name in (None, QUICK_AUTO))
    assert default.robust_correct > 25 and misled.robust_correct == 15
    assert codes(misled) == {"misleading-gradients"} and misled.attacks[0].stages["square"] >= 5
    assert "quick look" in attack_page(default) and "quick look" not in attack_page(misled)
    assert default.to_dict()["quick_look"] and not misled.to_dict()["quick_look"]
    control = nncov.attack(model, x, attacks=QUICK_AUTO, eps=eps)
    assert control.to_dict()["attacks"][0]["stages"] == {"apgd": 15, "apgd-t": 0, "square": 0} and not codes(control)


def test_square_decides_inputs_without_a_gradient_within_its_own_budget():
    model, x = linear_case(2)
    rounding = Wired(lambda m, x: m.inner((x * 256).round() / 256), inner=model)
    covered = nncov.attack(rounding, x, attacks=["fgsm:eps=0.02", "auto:steps=1,queries=50,eps=0.02"])
    assert covered.robust_correct == covered.attacks[1].robust_correct > 0 and "zero-gradient" not in codes(covered)
    assert "zero-gradient" in codes(nncov.attack(rounding, x, attacks=["fgsm:eps=0.1", "square:queries=9,eps=0.02"]))
    labels_only = Wired(lambda m, x: nn.functional.one_hot(m.inner(x).argmax(1), 2).float(), inner=model)
    assert codes(nncov.attack(labels_only, x, attacks="square:queries=9,eps=0.02")) == {"constant-scores"}


@pytest.mark.filterwarnings("ignore")
def test_square_attacks_an_onnx_file_as_it_does_the_module(tmp_path):
    model, x = linear_case()
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (x[:2],), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    expected = nncov.attack(model, x, attacks="square:queries=40", eps=0.02)
    square, auto = (nncov.attack(path, x, attacks=f"{name}:queries=40", eps=0.02) for name in ("square", "auto"))
    assert 0 < expected.robust_correct < 30
    assert square.examples.source.tolist() == auto.examples.source.tolist() == expected.examples.source.tolist()
    assert (codes(square), codes(auto)) == (set(), {"square-only"})
    with pytest.raises(nncov.NncovError, match=r"has no gradients.*square"):
        nncov.attack(path, x, attacks=["auto", "apgd"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("auto:norm=1", "auto: norm must be inf or 2"),
        ("auto:queries=0", "auto: queries must be from 1"),
        ("apgd-t:rivals=0", "rivals must be at least 1"),
        ("square:share=80", "share must be from 0 to 1"),
        ("apgd:eps=-1", "eps must be at least 0"),
    ],
)
def test_bad_parameters_are_named(spec, message):
    with pytest.raises(nncov.NncovError, match=message):
        nncov.attack(mlp(), torch.rand(2, 4), attacks=spec)
