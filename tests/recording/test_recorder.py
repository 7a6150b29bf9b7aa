import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nncov
from tests.support.awkward import Encoder, Experts, mlp, padded, small_cnn
from tests.support.spy import Spy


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


class Streaming(nn.Module):
    """Keeps a hidden state on itself, and a history in an object that the caller passes."""

    def __init__(self):
        super().__init__()
        self.cell, self.h, self.calls = nn.Linear(4, 4), 0, []

    def forward(self, x, cache):
        cache.steps += 1
        self.calls.append(len(x))
        self.h = self.cell(x + self.h) * cache.steps
        return self.h


@pytest.mark.parametrize("training", [False, True])
def test_state_between_calls_is_undisturbed(training):
    model, steps = Streaming().train(training), torch.randn(3, 5, 4)
    twin, caches = copy.deepcopy(model), [SimpleNamespace(steps=0) for _ in range(2)]
    with nncov.record(model, criteria=Spy) as recorder:
        assert all(torch.equal(model(x, caches[0]), twin(x, caches[1])) for x in steps)
    assert model.calls == [5, 5, 5] and caches[0].steps == 3
    torch.testing.assert_close(recorder.run["spy"].details["cell"][-5:] * 3, twin.h)


def test_generation_gives_the_same_tokens():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, pad_token_id=0)).eval()
    prompts = torch.randint(1, 50, (3, 4))
    job = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompts, **job)
    with nncov.record(model, criteria="nc") as recorder:
        torch.testing.assert_close(model.generate(prompts, **job).logits, expected.logits)
    assert recorder.run.inputs == 3
    with nncov.record(model, criteria=Spy) as plain:
        model(prompts)
    for how in ({}, {"use_cache": False}, {"num_beams": 2}):
        with nncov.record(model, criteria=Spy) as recorder:
            model.generate(prompts, max_new_tokens=3, **how)
        torch.testing.assert_close(recorder.run["spy"].details, plain.run["spy"].details)
    with nncov.record(model, criteria="nc") as recorder:
        cache = model(prompts).past_key_values
        model(prompts[:, :1], past_key_values=cache)
    assert recorder.run.inputs == 3 and "generate" not in vars(model)


def test_generation_by_an_encoder_and_a_decoder():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()
    with nncov.record(model, criteria="nc") as recorder:
        model.generate(torch.randint(2, 50, (4, 5)), max_new_tokens=3, num_beams=2)
    assert {layer.inputs for layer in recorder.run.layers} == {4}
    assert recorder.run.layers[0].name.startswith("encoder.")


def test_autocast_adds_no_coverage_and_transforms_pass_through():
    model, x = mlp().eval(), torch.randn(40, 4)
    with nncov.record(model, train=x, criteria="nbc") as recorder:
        with torch.autocast("cpu"):
            assert model(x).dtype == torch.bfloat16
        assert torch.func.vmap(torch.func.jacrev(model))(x).shape[::2] == (40, 4)
    assert (recorder.run.inputs, recorder.run["nbc"].value) == (40, 0) and "vmap" in recorder.run.warnings[0]
