"""Batched generation against plain `generate`, one prompt at a time."""

import math

import pytest
import torch

from nncov.data.records import Records
from nncov.models import text_generator
from nncov.models.prompt_encoder import PromptEncoder
from nncov.models.text_generator import TextGenerator
from tests.support.hub_models import TEXTS, generate_one_by_one, make_language_model

NEW_TOKENS = 6


@torch.no_grad()
def generate_together(module, tokenizer, texts):
    encoder = PromptEncoder(tokenizer, module, NEW_TOKENS, None)
    inputs = encoder(Records.of_texts(texts))
    return TextGenerator(tokenizer, NEW_TOKENS)(module, inputs, module(**inputs))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("mistral", {"sliding_window": 3}),
        ("opt", {}),
        ("bloom", {}),
        ("t5", {}),
        ("bart", {}),
    ],
)
def test_a_padded_batch_gets_the_answers_of_single_prompts(kind, settings):
    module, tokenizer = make_language_model(kind, **settings)
    answers = generate_together(module, tokenizer, TEXTS)
    assert [answer["text"] for answer in answers] == generate_one_by_one(module, tokenizer, TEXTS, NEW_TOKENS)


@pytest.mark.parametrize("penalty", [None, 1.5])
def test_scores_are_those_of_the_distributions_that_generate_returns(penalty):
    module, tokenizer = make_language_model("llama")
    module.generation_config.repetition_penalty = penalty
    module.generation_config.eos_token_id = [2, 4, 7]
    texts = ["good film", "not dull", "a plot", "very bad", "bad bad"]
    answers = generate_together(module, tokenizer, texts)
    assert len({answer["tokens"] for answer in answers}) > 1, "Some texts have to end before others."
    for text, answer in zip(texts, answers, strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        plain = module.generate(**inputs, max_new_tokens=NEW_TOKENS, output_scores=True, return_dict_in_generate=True)
        probabilities = torch.cat(plain.scores).softmax(1)
        first, second = probabilities.topk(2).values.T
        assert answer["tokens"] == len(first)
        assert answer["finished"] == (plain.sequences[0, -1].item() in (2, 4, 7))
        assert answer["confidence"] == pytest.approx(math.prod(first.tolist()) ** (1 / len(first)), abs=1e-4)
        assert answer["margin"] == pytest.approx(float((first - second).min()), abs=1e-4)
        assert answer["entropy"] == pytest.approx(float(torch.special.entr(probabilities).sum(1).mean()), abs=1e-4)


def test_the_prompt_is_read_once():
    module, tokenizer = make_language_model("llama")
    lengths = []
    module.model.embed_tokens.register_forward_hook(lambda _, ids, output: lengths.append(output.shape[1]))
    generate_together(module, tokenizer, TEXTS)
    assert lengths[0] == 10 and set(lengths[1:]) == {1} and len(lengths) <= NEW_TOKENS


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_text_with_a_near_tie_is_generated_again_alone(kind, monkeypatch):
    module, tokenizer = make_language_model(kind)
    expected = generate_one_by_one(module, tokenizer, TEXTS, NEW_TOKENS)
    monkeypatch.setattr(text_generator, "_BATCH_ROUNDING", 1e3)

    def spoil_batches(_, args, logits):
        return logits.roll(1, -1) if len(logits) > 1 else logits

    module.lm_head.register_forward_hook(spoil_batches)
    assert [answer["text"] for answer in generate_together(module, tokenizer, TEXTS)] == expected
