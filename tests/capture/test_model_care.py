"""Wrapped, compiled, low-precision and failing models, and the state that they are left in."""

import copy

import pytest
import torch
from torch import nn

import nncov
from nncov.data.tensors import full_precision
from tests.support.awkward import Wired, mlp, small_cnn
from tests.support.spy import assert_same, values_of


def snapshot(model):
    return {
        "modes": [module.training for module in model.modules()],
        "hooks": [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        "values": {name: (value.tolist(), value.stride()) for name, value in model.state_dict().items()},
        "gradients": [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        "global": (torch.is_grad_enabled(), torch.get_rng_state().tolist(), torch.overrides.has_torch_function(([1],))),
    }


@pytest.mark.parametrize("fails", [False, True])
def test_a_training_model_is_measured_in_eval_mode_and_left_as_it_was(fails):
    def wiring(m, x):
        m.calls += 1
        h = m.body(x)
        if x.max() > 100:
            raise ValueError("half way")
        return m.drop(m.out(m.drop(h)))

    model = Wired(wiring, body=small_cnn(), drop=nn.Dropout(), frozen=nn.BatchNorm1d(2).eval(), out=nn.Linear(3, 2))
    model.register_buffer("calls", torch.zeros(()))
    model.body[0].register_forward_hook(lambda *_: None)
    x = torch.randn(6, 3, 5, 5)
    model(x).sum().backward()
    expected, before = copy.deepcopy(model).eval()(x), snapshot(model)
    if fails:
        with pytest.raises(nncov.NncovError, match="half way"):
            nncov.measure(model, [x, x + 1000])
    else:
        torch.testing.assert_close(values_of(model, x)["out"], expected.detach())
    assert snapshot(model) == before


def test_a_tensor_cached_while_measuring_can_be_trained_with():
    def wiring(m, x):
        m.cache = getattr(m, "cache", torch.ones(3))
        return m.out(x) * m.cache

    model, x = Wired(wiring, out=nn.Linear(4, 3)), torch.randn(5, 4)
    nncov.measure(model, x)
    model(x).sum().backward()
    assert model.out.bias.grad.tolist() == [5, 5, 5]


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


def with_wrapped_parts(model):
    model[0], model[5] = torch.compile(model[0], backend="aot_eager"), nn.DataParallel(model[5])
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        torch.compile,
        lambda m: nn.DataParallel(torch.compile(m)),
        compiled_in_place,
        with_wrapped_parts,
        torch.fx.symbolic_trace,
    ],
)
def test_wrappers_change_no_name_and_no_value(wrap):
    model, x = small_cnn().eval(), torch.randn(5, 3, 6, 6)
    wrapped = wrap(copy.deepcopy(model))
    assert_same(values_of(wrapped, x), {"0": model[0](x).mean((2, 3)), "5": model(x)})
    assert nncov.measure(wrapped, x).origin.weights == nncov.measure(model, x).origin.weights


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_full_precision(dtype):
    model = nn.Conv2d(1, 2, 1, bias=False).to(dtype)
    model.weight.data.fill_(256)
    x = torch.rand(6, 1, 64, 64)  # The sum over positions is far beyond float16.
    assert_same(values_of(model, x), {"conv2d": model(x.to(dtype)).float().mean((2, 3))})
    assert nncov.measure(model, x, train=x, criteria="nbc", batch_size=1)["nbc"].covered == 0


def test_a_float64_model_keeps_its_precision():
    model, x = mlp().double(), torch.randn(5, 4, dtype=torch.float64)
    assert_same(values_of(model, x), {"0": model[0](x), "2": model(x)}, 1e-14)


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation():
    model = Wired(lambda m, x: m.out(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(4, 6, batch_first=True), out=nn.Linear(6, 3))
    x = torch.randn(8, 5, 4)
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.Linear})
    found = values_of(quantised, x)
    assert_same(found, {"rnn": quantised.rnn(x)[0].mean(1), "out": quantised(x)})
    assert_same(found, values_of(model, x), 0.05)
    model.rnn.weight_hh_l0.data *= -1
    changed = torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.Linear})
    assert nncov.measure(changed, x).origin.weights != nncov.measure(quantised, x).origin.weights
    assert nncov.measure(quantised, x).warnings == ()


def test_a_model_that_takes_one_batch_size_only():
    model, x = Wired(lambda m, x: m.out(x.view(8, 4)), out=nn.Linear(4, 3)), torch.randn(16, 4)
    assert_same(values_of(model, list(x.split(8))), {"out": model.out(x)})


def test_a_model_that_needs_contiguous_memory_in_one_branch():
    def wiring(m, x):
        h = m.conv(x)
        return m.out(h.view(len(h), -1) if x.mean() > 0 else h.flatten(1))

    model, x = Wired(wiring, conv=nn.Conv2d(3, 2, 1), out=nn.Linear(50, 3)), torch.rand(4, 3, 5, 5)
    torch.testing.assert_close(values_of(model, [-x, x])["out"], torch.cat([model(-x), model(x)]).detach())


def test_a_random_model_is_warned_of_and_seeded():
    model = Wired(lambda m, x: m.out(x + torch.randn_like(x)), out=nn.Linear(4, 3))
    x = torch.randn(9, 4)
    first, second = nncov.measure(model, x), nncov.measure(model, x)
    assert first["nlc"].value == second["nlc"].value != nncov.measure(model, x, seed=1)["nlc"].value
    assert "random" in first.warnings[0]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_gets_the_route_that_works(tmp_path):
    scripted, x = torch.jit.script(mlp()), torch.randn(3, 4)
    scripted.save(tmp_path / "model.pt")
    for model in (scripted, tmp_path / "model.pt"):
        with pytest.raises(nncov.NncovError, match=r"TorchScript.*file.py:factory"):
            nncov.measure(model, x)
    assert "0 (TorchScript hides" in nncov.measure(nn.Sequential(scripted, nn.Linear(3, 2)), x).warnings[0]


def test_reduced_matmul_precision_is_suspended_and_restored():
    a = torch.randn(128, 128)
    exact = a @ a
    torch.set_float32_matmul_precision("medium")
    try:
        with full_precision():
            assert torch.equal(a @ a, exact)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_accelerators_agree_with_the_cpu(device, digits, tmp_path):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"needs a {device} device")
    model, train, test = digits
    criteria = [*(result.label for result in nncov.measure(model, test, train=train).criteria), "cc", "nlc:prior=true"]
    there = nncov.measure(model, test, train=train, profile=tmp_path / "p", criteria=criteria, device=device)
    here = nncov.measure(model, test, profile=tmp_path / "p", criteria=criteria, device="cpu")
    assert [r.value for r in there.criteria] == pytest.approx([r.value for r in here.criteria], rel=0.02)
    assert (
        nncov.measure(model, train, profile=tmp_path / "p", criteria="nbc", device=device, batch_size=7)["nbc"].value
        == 0
    )
    assert next(model.module.parameters()).device.type == "cpu"
