"""Embedding models are traced at the embedding that they return."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import nncov
from nncov.capture.extractor import ActivationExtractor
from nncov.config.options import ModelOptions
from nncov.models.sentence_embedding import pool
from tests.support.hub_models import TEXTS, save_text_model


def traces(model, data, **options):
    extractor = ActivationExtractor(model, ModelOptions(**options))
    suite = extractor.reader.open(data)
    with extractor.running():
        parts = [part.trace for chunk in extractor.batches(suite) for _, part in extractor.extract(chunk)]
    return str(extractor.trace), torch.cat(parts)


def save_steps(folder, kinds, pooling):
    steps = [{"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"} for i, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


class Projection(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 5))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.layers(x))


@torch.no_grad()
def test_a_sentence_transformer_is_pooled_projected_and_normalised(tmp_path):
    model, tokenizer = save_text_model(tmp_path, "bert", head="AutoModel")
    save_steps(tmp_path, ["Transformer", "Pooling", "Dense", "Normalize"], {"pooling_mode_mean_tokens": True})
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    dense = nn.Linear(16, 7)
    (tmp_path / "2_Dense").mkdir()
    config = {"in_features": 16, "out_features": 7, "activation_function": "torch.nn.modules.activation.Tanh"}
    (tmp_path / "2_Dense/config.json").write_text(json.dumps(config))
    save_file({"linear.weight": dense.weight, "linear.bias": dense.bias}, tmp_path / "2_Dense/model.safetensors")
    inputs = [tokenizer(text, truncation=True, max_length=6, return_tensors="pt") for text in TEXTS]
    expected = dense(torch.cat([model(**one).last_hidden_state.mean(1) for one in inputs])).tanh()
    name, values = traces(f"hf:{tmp_path}", TEXTS)
    assert name == "sentence_embedding"
    torch.testing.assert_close(values, expected / expected.norm(dim=1, keepdim=True))


@torch.no_grad()
def test_an_unknown_step_is_named_and_the_pooler_is_traced(tmp_path):
    model, tokenizer = save_text_model(tmp_path, "bert", head="AutoModel")
    save_steps(tmp_path, ["Transformer", "Pooling", "LSTM"], {"pooling_mode": "cls"})
    (warning,) = nncov.load_model(f"hf:{tmp_path}").warnings
    assert "LSTM" in warning
    name, values = traces(f"hf:{tmp_path}", TEXTS)
    assert name == "pooler_output"
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).pooler_output for text in TEXTS])
    torch.testing.assert_close(values, expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("cls", 1),
        ("lasttoken", 2),
        ("max", 6),
        ("mean", 3),
        ("mean_sqrt_len_tokens", 9 / 3**0.5),
        ("weightedmean", 19 / 6),
    ],
)
def test_pooling_leaves_out_padding(mode, expected):
    states = torch.tensor([1.0, 6, 2, 100]).view(1, 4, 1)
    assert pool(states, torch.tensor([[1, 1, 1, 0]]), mode).item() == pytest.approx(expected)


@torch.no_grad()
@pytest.mark.parametrize(
    ("finish", "options", "name"),
    [
        (nn.functional.normalize, {}, "output"),
        (lambda x: {"embedding": x}, {}, "embedding"),
        (lambda x: x, {"task": "other", "trace": "output"}, "output"),
    ],
)
def test_a_module_is_traced_at_its_embedding(finish, options, name):
    model = Projection(finish)
    x = torch.randn(12, 6)
    expected = model(x)
    found_name, values = traces(model, x, **options)
    assert found_name == name
    torch.testing.assert_close(values, expected[name] if isinstance(expected, dict) else expected)


@pytest.mark.parametrize("finish", [lambda x: x, lambda x: {"logits": x, "embedding": 2 * x}])
@pytest.mark.parametrize("task", ["auto", "other"])
def test_a_model_with_a_head_is_traced_before_it(finish, task):
    assert traces(Projection(finish), torch.randn(12, 6), task=task)[0] == "layers.2 (input)"


def test_a_stored_profile_keeps_the_embedding_as_its_trace(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    train, test = torch.rand(2, 40, 1, 5, 5)
    fresh = nncov.measure(model, test, train=train, criteria=["region"], task="other", profile=tmp_path / "p.profile")
    again = nncov.measure(model, test, criteria=["region"], task="other", profile=tmp_path / "p.profile")
    assert fresh.trace == again.trace == "output"
    assert again["region"].value == fresh["region"].value > 0
