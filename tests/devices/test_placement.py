"""What nncov assumes of CUDA, MPS and accelerate, checked where no such device is needed."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nncov
from nncov.data.tensors import full_precision
from nncov.models.module_state import seed_generators
from tests.devices.jobs import Recurrent


class Fails(torch.autograd.Function):
    """Passes its input on, and raises an error in the backward pass."""

    @staticmethod
    def forward(context, x, error):
        context.error = error
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise context.error


def tf32_switches():
    cudnn = torch.backends.cudnn
    return cudnn.enabled, cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision


@pytest.fixture
def has_cuda(monkeypatch):
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("needs a torch with the newer TF32 switches")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_tf32_is_off_and_the_model_may_still_use_cudnn_flags(has_cuda):
    before = tf32_switches()
    with full_precision():
        assert "tf32" not in tf32_switches()
        with torch.backends.cudnn.flags(enabled=False):
            pass
    assert tf32_switches() == before


def test_a_recurrent_model_is_attacked_beside_the_newer_tf32_switches(has_cuda, request):
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"
    model = Recurrent()
    cudnn_states = []
    model.register_forward_pre_hook(
        lambda _, args: cudnn_states.append(torch.backends.cudnn.enabled) if args[0].requires_grad else None
    )
    nncov.attack(model, torch.rand(4, 3, 4), attacks="fgsm:eps=0.1")
    assert set(cudnn_states) == {False} and torch.backends.cudnn.enabled


def test_each_gpu_of_the_model_is_seeded_and_no_other(monkeypatch):
    generators = [torch.Generator().manual_seed(99) for _ in range(3)]
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    seed_generators([torch.device("cuda:1"), torch.device("cuda:2")], 7)
    assert [generator.initial_seed() for generator in generators] == [99, 7, 7]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        RuntimeError("Expected all tensors to be on the same device, but found at least two devices"),
        NotImplementedError("The operator 'aten::take' is not currently implemented for the MPS device."),
    ],
)
def test_the_data_is_not_blamed_for_the_device(error):
    def fail(module, args):
        raise error

    model = nn.Linear(4, 2)
    model.register_forward_pre_hook(fail)
    with pytest.raises(nncov.NncovError, match=r"fails on the device cpu.*device="):
        nncov.measure(model, torch.rand(3, 4))


@pytest.mark.parametrize("command", ["attack", "robustness", "train"])
def test_a_backward_pass_that_runs_out_of_memory(command):
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda _, __, y: Fails.apply(y, torch.OutOfMemoryError("CUDA out of memory.")))
    with pytest.raises(nncov.NncovError, match=r"^Out of memory at \d inputs?\."):
        getattr(nncov, command)(model, (torch.rand(4, 4), torch.arange(4) % 2))


def offload(layer):
    """Keep a layer's weights outside it between calls, as accelerate's AlignDevicesHook does."""
    weights = dict(layer.named_parameters())
    placeholders = {name: nn.Parameter(weight.to("meta")) for name, weight in weights.items()}
    plain_forward = layer.forward

    def forward(x):
        layer._parameters.update({name: nn.Parameter(weight) for name, weight in weights.items()})
        output = plain_forward(x)
        layer._parameters.update(placeholders)
        return output

    layer._parameters.update(placeholders)
    layer._hf_hook = SimpleNamespace(execution_device="cpu", offload=True, weights_map=weights)
    layer.forward = forward


@pytest.mark.parametrize("device", [None, "auto", "cpu"])
def test_an_offloaded_model_is_measured_where_it_is(device):
    plain = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 3))
    offloaded = copy.deepcopy(plain)
    offload(offloaded[0])
    x = torch.rand(8, 1, 6, 6)
    expected = nncov.measure(plain, x)
    run = nncov.measure(offloaded, x, device=device)
    assert [layer.name for layer in run.layers] == ["0", "2"] and run.origin.weights == expected.origin.weights
    assert [each.value for each in run.criteria] == pytest.approx([each.value for each in expected.criteria], rel=1e-4)
    assert offloaded[0].weight.is_meta
