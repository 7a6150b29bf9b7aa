"""Fused passes give what the model gives when it is simply called, whatever its code does in between."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nncov
from nncov.capture import kernels
from tests.support.awkward import Wired
from tests.support.spy import assert_same, trace_of, values_of

pytestmark = pytest.mark.skipif(not kernels.available(), reason="needs a torch with oneDNN")


@pytest.fixture
def kernel_calls(monkeypatch):
    """For each call of the fused kernel: the number of inputs, and whether it added and rectified."""
    calls, real = [], kernels.Folded.__call__

    def noting(self, x, added, relu):
        calls.append((len(x), added is not None, relu))
        return real(self, x, added, relu)

    monkeypatch.setattr(kernels.Folded, "__call__", noting)
    return calls


def norm(channels=8):
    module = nn.BatchNorm2d(channels)
    for values in (module.weight, module.bias, module.running_mean):
        values.data.normal_()
    module.running_var.uniform_(0.5, 2)
    return module


def network(block):
    """`block` gets 8 maps of 16x16. The head weighs every position, so that no error can average out."""
    parts = {"stem": nn.Conv2d(3, 8, 3, padding=1), "conv": nn.Conv2d(8, 8, 3, padding=1), "bn": norm()}
    return Wired(lambda m, x: m.out(block(m, m.stem(x)).flatten(1)), **parts, out=nn.Linear(2048, 4)).eval()


def plainly(model, batches):
    model, seen = copy.deepcopy(model), {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(lambda _, __, y, name=name: seen.setdefault(name, []).append(y.clone()))
    with torch.no_grad():
        for x in batches:
            model(x)
    return {name: torch.cat([y.mean((2, 3)) if y.ndim == 4 else y for y in parts]) for name, parts in seen.items()}


def check(model, batches):
    assert_same(values_of(model, batches), plainly(model, batches))


def in_place(m, x):
    y = m.bn(m.conv(x))
    y += x
    return F.relu(y, inplace=True)


def keeps_every_value(m, x):
    a = m.conv(x)
    b = m.bn(a)
    c = b + x
    return F.relu(c) + 2 * a - 3 * b + 5 * c


def keeps_the_norm(m, x):
    b = m.bn(m.conv(x))
    return torch.relu(b + x) * b


def aliases_before_changing(m, x):
    y = m.bn(m.conv(x))
    same, view = y, y[:, :4]
    y.relu_()
    return same + view.repeat(1, 2, 1, 1)


def changes_the_input_meanwhile(m, x):
    y = m.bn(m.conv(x))
    x[:, :, :8].zero_()
    return y + x


def adds_into_the_input(m, x):
    x += m.bn(m.conv(x))
    return x.relu()


def adds_itself(m, x):
    a = m.conv(x)
    b = m.bn(a)
    return F.relu(b + a)


def with_gradients(m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.relu(m.bn(m.conv(x))).square().sum(), x)[0] / 10


BLOCKS = {
    "residual": (lambda m, x: F.relu(m.bn(m.conv(x)) + x), (True, True)),
    "in place": (in_place, (True, True)),
    "padded shortcut": (lambda m, x: F.relu(m.bn(m.conv(x)) + F.pad(x[:, :4], (0, 0, 0, 0, 2, 2))), (True, True)),
    "norm last": (lambda m, x: m.bn(F.relu(m.conv(x))), (False, True)),
    "sum last": (lambda m, x: x + m.bn(m.conv(x)).relu(), (False, True)),
    "scaled sum": (lambda m, x: torch.add(m.bn(m.conv(x)), x, alpha=3).relu(), (False, False)),
    "broadcast sum": (lambda m, x: F.relu(m.bn(m.conv(x)) + x[:, :1]), (False, False)),
    "batch statistics": (lambda m, x: F.batch_norm(m.conv(x), None, None, training=True), (False, False)),
    "every value kept": (keeps_every_value, (False, False)),
    "norm kept": (keeps_the_norm, (False, False)),
    "aliases": (aliases_before_changing, (False, False)),
    "input changed": (changes_the_input_meanwhile, (False, False)),
    "sum into the input": (adds_into_the_input, (False, False)),
    "sum of its own steps": (adds_itself, (False, False)),
    "gradients": (with_gradients, (False, False)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_fused_as_far_as_its_code_allows(name, kernel_calls):
    block, fused = BLOCKS[name]
    check(network(block), [torch.randn(5, 3, 16, 16), torch.randn(1, 3, 16, 16)])
    assert kernel_calls[-1] == (1, *fused)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": (5, 2), "stride": (1, 2), "padding": (3, 0)},
        {"kernel_size": 3, "dilation": (2, 3), "padding": 2, "stride": (3, 1)},
        {"kernel_size": 3, "groups": 2},
        {"kernel_size": 3, "groups": 6, "padding": 1, "bias": False},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
    ids=str,
)
def test_means_follow_the_geometry(options, kernel_calls):
    model = nn.Sequential(nn.Conv2d(6, 24, **options), norm(24), nn.ReLU(), nn.Conv2d(24, 2, 1)).eval()
    batches = [
        torch.randn(4, 6, 23, 20) + torch.arange(20) / 9,
        torch.randn(2, 6, 29, 21) + torch.arange(29)[:, None] / 9,
    ]
    check(model, batches)
    assert kernel_calls[-1] == (2, False, True)


@pytest.mark.parametrize("side", [34, 35])
def test_pooling(side):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 3))
    check(model, [torch.randn(4, 1, side, side)])


def test_frames_folded_into_the_batch(kernel_calls):
    model = Wired(lambda m, x: F.relu(m.conv(x.view(-1, 16, 16, 3).movedim(3, 1))), conv=nn.Conv2d(3, 8, 1))
    x = torch.randn(5, 2 * 768)
    expected = model.conv(x.view(10, 16, 16, 3).movedim(3, 1)).mean((2, 3)).view(5, 2, 8).mean(1)
    assert_same(values_of(model, [x]), {"conv": expected})
    assert kernel_calls[-1] == (10, False, True)


def test_hooks_modules_and_the_trace_get_real_values(kernel_calls):
    model, x, kept = network(BLOCKS["residual"][0]), torch.randn(5, 3, 16, 16), []
    convolved = model.conv(model.stem(x)).detach()
    assert_same(values_of(model, [x], layers="bn"), {"bn": model.bn(convolved).mean((2, 3))})
    torch.testing.assert_close(trace_of(model, [x], trace="conv"), convolved.mean((2, 3)))
    model.conv.register_forward_hook(lambda _, __, y: kept.append(y))
    nncov.measure(model, [x])
    torch.testing.assert_close(kept[-1], convolved)
    assert kernel_calls[-1] == (5, False, False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("always", [True, False])
def test_code_that_bypasses_function_modes(always):
    """Unless `always`, only the second batch meets it, after the trial passes. Comparing hides the NaN."""
    example = torch.randn(1, 8, 16, 16)
    hidden = torch.jit.trace((lambda y: (y > 0).float()) if always else (lambda y: 2 * y), example)

    def block(m, x):
        scripted = always or len(x) == 6
        y = m.bn(m.conv(x))
        return hidden(y) if scripted else y

    check(network(block), [torch.randn(5, 3, 16, 16), torch.randn(6, 3, 16, 16)])


@pytest.mark.parametrize("change", [lambda m: m.conv.weight.neg_(), lambda m: m.bn.running_mean.data.neg_()])
def test_weights_that_change_between_passes(change):
    def block(m, x):
        if len(x) == 6:
            change(m)
        y = F.relu(m.bn(m.conv(x))) * 1
        if len(x) == 6:
            change(m)
        return y

    check(network(block), [torch.randn(5, 3, 16, 16), torch.randn(6, 3, 16, 16)])


@pytest.mark.parametrize("where", ["input", "shortcut"])
def test_nan_is_not_lost_in_a_relu(where):
    def block(m, x):
        shortcut = x.clone()
        shortcut[4:5, 0, 0, 0] = torch.nan if where == "shortcut" else 0
        return F.relu(m.bn(m.conv(x)) + shortcut)

    x = torch.randn(6, 3, 16, 16)
    x[4, 0, 0, 0] = torch.nan if where == "input" else 0
    assert nncov.measure(network(block), [x], layers="out").table.finite.tolist() == [True] * 4 + [False, True]


def test_the_reference_stays_in_its_own_range_when_a_filter_cancels(kernel_calls):
    model = nn.Sequential(nn.Conv2d(1, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3))
    model[0].weight.data -= model[0].weight.data.mean((2, 3), keepdim=True)
    x = 0.5 + torch.rand(12, 1, 40, 40) / 10
    profile = nncov.fit(model, x)
    assert nncov.measure(model, x, profile=profile, criteria="nbc", batch_size=1)["nbc"].covered == 0
    assert kernel_calls[-1][0] == 1


def test_the_model_is_left_as_it_was_and_fused_in_inference_mode(kernel_calls):
    model, x = network(in_place), torch.randn(5, 3, 16, 16)
    before, expected = copy.deepcopy(model.state_dict()), plainly(model, [x])
    with torch.inference_mode():
        assert_same(values_of(model, [x]), expected)
    assert kernel_calls[-1] == (5, True, True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)
    model(x).sum().backward()
    assert model.out.bias.grad.tolist() == [5] * 4


def test_switching_off_onednn_switches_off_fusing(kernel_calls, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    check(network(in_place), [torch.randn(5, 3, 16, 16)])
    assert kernel_calls == []
