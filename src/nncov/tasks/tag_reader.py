"""Reads a tagger's output as a probability for each word and tag."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from nncov.data.batch import Batch
from nncov.data.records import Records
from nncov.errors import NncovError, format_count, option
from nncov.models.outputs import SCORE_KEYS, are_distributions, name_tensors
from nncov.models.runner import ModelRunner
from nncov.models.word_encoder import WordEncoder, words_of

WordScores = list[np.ndarray | None]
"""The probabilities of the tags for each word, or None for a word that the model never saw."""


def find_token_scores(output: Any, inputs: int) -> Tensor | None:
    """Return the (inputs, tokens, tags) tensor of an output, if it has one."""
    tensors = {name: x for name, x in name_tensors(output).items() if x.ndim == 3 and x.is_floating_point()}
    names = [name for name in (*SCORE_KEYS, *tensors) if name in tensors and len(tensors[name]) == inputs]
    return tensors[names[0]] if names else None


def read_word_scores(runner: ModelRunner, output: Any, batch: Batch) -> list[tuple[list[str], WordScores, bool]]:
    """Return each sentence's words, their scores, and whether it took more than one pass."""
    probabilities = _to_probabilities(output, len(batch))
    width = probabilities.shape[1]
    if batch.records is None:
        masks = _find_masks(batch, width) or [[True] * width] * len(batch)
        positions = [str(position) for position in range(width)]
        return [
            (positions, [row if is_real else None for row, is_real in zip(rows, mask, strict=True)], False)
            for rows, mask in zip(probabilities, masks, strict=True)
        ]
    sentences = [words_of(text) for text in batch.records.column(0)]
    encoder = runner.model.encoder
    if not isinstance(encoder, WordEncoder):
        _require_token_for_each_word(sentences, batch, width)
        return [(words, list(rows[: len(words)]), False) for words, rows in zip(sentences, probabilities, strict=True)]
    results = []
    for row, firsts in enumerate(encoder.first_tokens(batch.records, width)):
        scores = _pick(probabilities[row], firsts)
        is_long = len(scores) < len(sentences[row])
        if is_long:
            scores = _tag_rest(runner, encoder, batch.take([row]), sentences[row], scores)
        results.append((sentences[row], scores, is_long))
    return results


def _tag_rest(
    runner: ModelRunner, encoder: WordEncoder, one: Batch, words: list[str], scores: WordScores
) -> WordScores:
    """Tag the words past the model's limit in windows that overlap by a quarter, and change over in the middle."""
    start = 0
    while len(scores) < len(words):
        overlap = (len(scores) - start) // 4
        start = len(scores) - overlap
        records = Records.of_texts([" ".join(words[start : start + 2 * encoder.max_length])])
        window = runner.pad_to_fixed_size(runner.encode(replace(one, inputs=None, records=records)))
        probabilities = _to_probabilities(runner.call(runner.prepare(window), window), len(window))[0]
        new_scores = _pick(probabilities, encoder.first_tokens(records, len(probabilities))[0])
        scores = scores[: start + overlap // 2] + new_scores[overlap // 2 :]
    return scores


def _pick(probabilities: np.ndarray, positions: list[int | None]) -> WordScores:
    return [None if position is None else probabilities[position] for position in positions]


def _to_probabilities(output: Any, inputs: int) -> np.ndarray:
    scores = find_token_scores(output, inputs)
    if scores is None or scores.shape[2] < 2:
        raise NncovError(
            "A tagger returns scores of the shape (inputs, tokens, tags), and this model does not. "
            f"Choose its scores with {option('output')}, or another {option('task')}."
        )
    scores = scores.detach().float().cpu()
    probabilities: np.ndarray = (scores if are_distributions(scores[:, 0]).all() else scores.softmax(2)).numpy()
    return probabilities


def _find_masks(batch: Batch, width: int) -> list[list[bool]] | None:
    mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, Mapping) else None
    return mask.bool().tolist() if isinstance(mask, Tensor) and mask.shape == (len(batch), width) else None


def _require_token_for_each_word(sentences: list[list[str]], batch: Batch, width: int) -> None:
    """Raise an error if the user's encoder is seen to split words, add tokens or cut sentences."""
    masks = _find_masks(batch, width)
    for row, words in enumerate(sentences):
        tokens = width if masks is None else sum(masks[row])
        is_aligned = tokens >= len(words) if masks is None else tokens == len(words) and all(masks[row][:tokens])
        if not is_aligned:
            raise NncovError(
                f"The model scores {format_count(tokens, 'token')} for the {format_count(len(words), 'word')} of "
                f"input {int(batch.indices[row]):,}. Let the encoder give one token for each word, with padding on "
                f"the right, or name a transformers tokenizer with {option('encode', 'hf:NAME')}."
            )
