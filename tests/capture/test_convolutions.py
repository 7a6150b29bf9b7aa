"""Convolutional models give their own values on channels-last memory, and are handed back exactly as they were."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nncov
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from tests.support.awkward import Wired
from tests.support.spy import assert_same, trace_of, values_of


def batch_norm(channels=8):
    module = nn.BatchNorm2d(channels)
    for values in (module.weight, module.bias, module.running_mean):
        values.data.normal_()
    module.running_var.uniform_(0.5, 2)
    return module


def residual(m, x):
    return F.relu(m.bn(m.conv(x)) + x)


def network(block=residual):
    """`block` gets 8 maps of 8x8. The head weighs every position, so that no error can average out."""
    parts = {"stem": nn.Conv2d(3, 8, 3, padding=1), "conv": nn.Conv2d(8, 8, 3, padding=1), "bn": batch_norm()}
    return Wired(lambda m, x: m.out(block(m, m.stem(x)).flatten(1)), **parts, out=nn.Linear(512, 4)).eval()


def images(count=5):
    return torch.randn(count, 3, 8, 8)


def hooked_means(model, batches):
    model = copy.deepcopy(model)
    outputs = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(lambda _, __, y, name=name: outputs.setdefault(name, []).append(y.clone()))
    with torch.no_grad():
        for x in batches:
            model(x)
    return {name: torch.cat([y.mean((2, 3)) if y.ndim == 4 else y for y in parts]) for name, parts in outputs.items()}


def memory_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: (id(p), p.data_ptr(), p.stride(), p.is_inference(), p.tolist()) for name, p in parameters}


def check(model, batches):
    expected = hooked_means(model, batches)
    before = memory_of(model)
    assert_same(values_of(model, batches, device="cpu"), expected)
    assert memory_of(model) == before


def test_weights_are_channels_last_only_while_the_model_runs():
    model = network()
    strides = []
    model.conv.register_forward_hook(lambda module, _, __: strides.append(module.weight.stride()))
    check(model, [images()])
    assert strides[-1] == (72, 1, 24, 8) and model.conv.weight.stride() == (72, 9, 3, 1)


def test_weights_are_restored_after_an_error():
    def block(m, x):
        if len(x) == 6:
            raise ValueError("half way")
        return residual(m, x)

    model = network(block)
    before = memory_of(model)
    with pytest.raises(nncov.NncovError, match="half way"):
        nncov.measure(model, [images(), images(6)])
    assert memory_of(model) == before


def in_place(m, x):
    y = m.conv(x)
    y += x
    return F.relu(y, inplace=True)


BLOCKS = {
    "in place": in_place,
    "view of an output": lambda m, x: m.conv(x).view(len(x), -1),
    "view of a weight": lambda m, x: m.conv(x) * m.conv.weight.view(-1)[1],
    "view in a late branch": lambda m, x: m.conv(x).view(6, -1) if len(x) == 6 else m.conv(x),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_code_that_depends_on_memory(name):
    check(network(BLOCKS[name]), [images(), images(6), images(1)])


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3))
    model[1].weight = model[0].weight
    check(model, [images()])


def test_weight_norm():
    model = network()
    nn.utils.parametrizations.weight_norm(model.conv)
    check(model, [images()])


def test_a_model_measured_in_inference_mode_can_be_trained():
    model = network()
    x = images()
    with torch.inference_mode():
        check(model, [x])
    model(x).sum().backward()
    assert model.out.bias.grad.tolist() == [5] * 4 and model.conv.weight.grad is not None


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        check(network(), [images()])


def test_hooks_modules_and_the_trace_get_real_values():
    model = network()
    x = images()
    convolved = model.conv(model.stem(x)).detach()
    assert_same(values_of(model, [x], layers="bn"), {"bn": model.bn(convolved).mean((2, 3))})
    torch.testing.assert_close(trace_of(model, [x], trace="conv"), convolved.mean((2, 3)))
    outputs = []
    model.conv.register_forward_hook(lambda _, __, y: outputs.append(y))
    nncov.measure(model, [x])
    torch.testing.assert_close(outputs[-1], convolved)


def test_a_narrow_strided_pointwise_convolution_is_trained_on_ordinary_memory():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 1, stride=2))
    x = images()
    extractor = ActivationExtractor(model, ModelOptions())
    with extractor.running():
        inputs = extractor.runner.prepare(next(extractor.batches(extractor.reader.open([x]))))
    assert inputs.is_contiguous()
    model(inputs).sum().backward()
    torch.testing.assert_close(model[1].weight.grad[0, :, 0, 0], model[0](x)[:, :, ::2, ::2].sum((0, 2, 3)))


def test_input_gradients_leave_the_parameters_alone():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    extractor = ActivationExtractor(model, ModelOptions(std=0.5))
    with extractor.runner.input_gradients(), torch.enable_grad():
        batch = next(extractor.batches(extractor.reader.open(torch.rand(1, 2))))
        x = torch.rand(1, 2, requires_grad=True)
        extractor.runner.differentiable(batch)(x).sum().backward()
    assert x.grad.tolist() == [[8, 12]] and model.weight.requires_grad and model.weight.grad is None


def test_recording_leaves_the_callers_passes_untouched():
    model = network()
    x = images()
    expected = model(x)
    before = memory_of(model)
    with nncov.record(model):
        for _ in range(2):
            assert torch.equal(model(x), expected)
            assert memory_of(model) == before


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
def test_means_follow_the_geometry(options):
    model = nn.Sequential(nn.Conv2d(6, 24, **options), batch_norm(24), nn.ReLU(), nn.Conv2d(24, 2, 1)).eval()
    tall = torch.randn(2, 6, 29, 21) + torch.arange(29)[:, None] / 9
    check(model, [torch.randn(4, 6, 23, 20) + torch.arange(20) / 9, tall])


@pytest.mark.parametrize("side", [34, 35])
def test_pooling(side):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 3))
    check(model, [torch.randn(4, 1, side, side)])


def test_frames_folded_into_the_batch():
    model = Wired(lambda m, x: F.relu(m.conv(x.view(-1, 16, 16, 3).movedim(3, 1))), conv=nn.Conv2d(3, 8, 1))
    x = torch.randn(5, 2 * 768)
    expected = model.conv(x.view(10, 16, 16, 3).movedim(3, 1)).mean((2, 3)).view(5, 2, 8).mean(1)
    assert_same(values_of(model, [x]), {"conv": expected})


@pytest.mark.parametrize("change", [lambda m: m.conv.weight.neg_(), lambda m: m.bn.running_mean.data.neg_()])
def test_weights_that_change_between_passes(change):
    def block(m, x):
        if len(x) == 6:
            change(m)
        y = residual(m, x)
        if len(x) == 6:
            change(m)
        return y

    check(network(block), [images(), images(6)])


@pytest.mark.parametrize("where", ["input", "shortcut"])
def test_nan_is_not_lost_in_a_relu(where):
    def block(m, x):
        shortcut = x.clone()
        shortcut[4:5, 0, 0, 0] = torch.nan if where == "shortcut" else 0
        return F.relu(m.bn(m.conv(x)) + shortcut)

    x = images(6)
    x[4, 0, 0, 0] = torch.nan if where == "input" else 0
    assert nncov.measure(network(block), [x], layers="out").table.finite.tolist() == [True] * 4 + [False, True]


def test_the_reference_stays_in_its_own_range_when_a_filter_cancels():
    model = nn.Sequential(nn.Conv2d(1, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3))
    model[0].weight.data -= model[0].weight.data.mean((2, 3), keepdim=True)
    x = 0.5 + torch.rand(12, 1, 40, 40) / 10
    assert nncov.measure(model, x, profile=nncov.fit(model, x), criteria="nbc", batch_size=1)["nbc"].covered == 0


@pytest.mark.filterwarnings("ignore")
def test_compiled_threshold_after_a_convolution_and_batch_norm():
    """Bright images make the TorchScript threshold fire and dark ones do not, so the model is always right."""
    fires = torch.jit.trace(lambda maps: (maps > 0).float(), torch.zeros(1, 8, 16, 16))
    parts = {"conv": nn.Conv2d(3, 8, 1), "norm": nn.BatchNorm2d(8), "out": nn.Linear(8, 2)}
    model = Wired(lambda m, x: m.out(fires(m.norm(m.conv(x))).mean((2, 3))), **parts).eval()
    nn.init.constant_(model.conv.weight, 1)
    nn.init.constant_(model.conv.bias, -1.5)
    model.out.weight.data = torch.tensor([[-1.0] * 8, [1.0] * 8])
    model.out.bias.data = torch.tensor([1.0, 0.0])
    y = torch.tensor([0, 1, 1, 0, 0, 1, 1, 0])
    x = 0.2 * torch.rand(8, 3, 16, 16) + 0.8 * y.view(-1, 1, 1, 1)
    assert nncov.measure(model, (x, y)).accuracy == 1
