"""Encodes sentences for a model that tags words, and finds the token that stands for each word."""

import re
from bisect import bisect_right
from typing import Any

from nncov.data.records import Records
from nncov.errors import NncovError, option
from nncov.models.tokenizer import TokenizerEncoder

_WORD = re.compile(r"[^ ]+")


def words_of(sentence: str) -> list[str]:
    """Return the words of a sentence whose words are separated by spaces."""
    return _WORD.findall(sentence)


class WordEncoder(TokenizerEncoder):
    """Tokenizes a sentence as transformers does a list of words, on which such models are trained."""

    def __init__(self, encoder: TokenizerEncoder) -> None:
        vars(self).update(vars(encoder))
        if not getattr(self._tokenizer, "is_fast", False):
            raise NncovError(
                "The model's tokenizer cannot tell which tokens make up a word. Save a fast tokenizer beside the "
                f"model, or give an encoder with one token for each word with {option('encode')}."
            )
        # A byte-level tokenizer marks a word's start by the space before it, which the first word needs too.
        self._prefix = " " if "ByteLevel" in repr(self._tokenizer.backend_tokenizer.pre_tokenizer) else ""

    def first_tokens(self, records: Records, width: int) -> list[list[int | None]]:
        """Return the position of each word's first token in a batch that is padded to `width` tokens.

        A word of which the tokenizer keeps nothing has None. The list ends with the last word that fits the model.
        """
        (texts,) = self._encoder_texts(records)
        tokens: Any = self._tokenizer(texts, truncation=True, max_length=self.max_length, return_offsets_mapping=True)
        sentences = []
        for row, text in enumerate(texts):
            ends = [match.end() for match in _WORD.finditer(text)]
            offsets = tokens["offset_mapping"][row]
            padding = width - len(offsets) if self._padding_side == "left" else 0
            firsts: dict[int, int] = {}
            for position, (sequence, (start, _)) in enumerate(zip(tokens.sequence_ids(row), offsets, strict=True)):
                if sequence is not None:
                    firsts.setdefault(bisect_right(ends, start), padding + position)
            was_cut = len(offsets) >= self.max_length
            count = min(len(ends), max(firsts, default=0) + 1) if was_cut else len(ends)
            sentences.append([firsts.get(word) for word in range(count)])
        return sentences

    def _encoder_texts(self, records: Records) -> list[list[str]]:
        return [[self._prefix + text for text in records.column(0)]]
