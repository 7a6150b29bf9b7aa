import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nncov
from tests.support.awkward import Encoder, Experts, mlp, padded, small_cnn


def values(run):
    return [result.value for result in run.criteria]


def test_a_loop_gives_what_measure_does(digits):
    model, train, (x, y) = digits
    normalised = nncov.load_model(model, mean=0.1, std=0.9)
    profile, module = nncov.fit(normalised, train), model.module.eval()
    images = (torch.from_numpy(x)[:, None] / 255 - 0.1) / 0.9
    with nncov.record(module, profile=profile) as recorder, torch.inference_mode():
        for part, labels in zip(images.split(64), torch.from_numpy(y).split(64), strict=True):
            module(part)
            recorder.label(labels)
    module(images)
    expected = nncov.measure(normalised, (x, y), profile=profile)
    assert values(recorder.run) == pytest.approx(values(expected), rel=1e-3)
    assert (recorder.run.inputs, recorder.run.accuracy, recorder.run.warnings) == (597, expected.accuracy, ())
    assert "forward" not in vars(module) and not any(m._forward_hooks for m in module.modules())


def test_a_watched_call_runs_once_and_keeps_its_gradients():
    model, x, sizes = mlp().eval(), torch.randn(20, 4), []
    (expected,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    model[0].register_forward_hook(lambda _, args, out: sizes.append(len(out)))
    with nncov.record(model) as recorder:
        model(x).sum().backward()
    assert torch.equal(model[0].weight.grad, expected) and sizes.count(20) == 1 and recorder.run.inputs == 20


def test_training_calls_are_undisturbed_and_measured_in_eval_mode():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)), torch.randn(20, 4)
    torch.manual_seed(1)
    expected = [model(x), model(x)]
    torch.manual_seed(1)
    with nncov.record(model) as recorder:
        assert all(torch.equal(model(x), output) for output in expected)
    assert model.training and values(recorder.run) == pytest.approx(values(nncov.measure(model, [x, x])))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("kind", ["encoder", "batch second", "experts"])
def test_awkward_models(kind):
    sentences = padded([torch.randn(n, 5) for n in (3, 5, 2, 4)], 7)
    model, x = (Experts(), torch.randn(9, 4)) if kind == "experts" else (Encoder(kind == "encoder"), sentences)
    with torch.no_grad():
        expected = model.eval()(x)
        with nncov.record(model) as recorder:
            assert torch.equal(model(x), expected) and torch.equal(model.forward(x=x), expected)
    assert values(recorder.run) == pytest.approx(values(nncov.measure(model, [x, x])))


def test_the_models_own_errors_pass_through():
    model = mlp().eval()
    with nncov.record(model) as recorder:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="shapes"):
                model(torch.randn(5, 9))
            model(torch.randn(5, 4))
        model(torch.randn(4))
    assert recorder.run.inputs == 10 and "1 call could not be recorded" in recorder.run.warnings[0]


def test_a_run_is_a_snapshot_and_recording_can_go_on():
    model, x = mlp().eval(), torch.randn(12, 4)
    recorder = nncov.record(model)
    with recorder:
        model(x[:1])
    early = recorder.run
    with recorder, ThreadPoolExecutor(3) as pool:
        list(pool.map(model, x[1:].split(2)))
    assert values(recorder.run) == pytest.approx(values(nncov.measure(model, x)))
    later = nncov.measure(model, 5 * x[1:2])
    assert values(nncov.combine(early, later)) == pytest.approx(values(nncov.measure(model, [x[:1], 5 * x[1:2]])))


def test_a_recorded_model_can_be_copied_pickled_and_compiled():
    model, x = small_cnn().eval(), torch.randn(3, 3, 5, 5)
    compiled = torch.compile(model, backend="aot_eager")
    with nncov.record(compiled) as recorder:
        twin = copy.deepcopy(model)
        twin[5].bias.data += 1
        torch.testing.assert_close(twin(x), compiled(x) + 1)
        assert b"nncov" not in pickle.dumps(model)
    assert recorder.run.inputs == 3


def test_misuse_is_named():
    model, x = mlp().eval(), torch.randn(5, 4)
    with nncov.record(model) as recorder:
        with pytest.raises(nncov.UsageError, match="no call"):
            recorder.label([1])
        with pytest.raises(nncov.UsageError, match="already"), nncov.record(model):
            pass
        model(x)
        with pytest.raises(nncov.NncovError, match="2 labels for 5 inputs"):
            recorder.label([1, 2])
        model[0].bias.data += 1
    assert "weights or buffers changed" in recorder.run.warnings[0]
    with nncov.record(model, layers="nothing") as recorder:
        model(x)
    with pytest.raises(nncov.NncovError, match="matches nothing"):
        _ = recorder.run
