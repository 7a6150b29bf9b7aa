"""Defines a text classifier that needs no vocabulary, because words are hashed."""

import re
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from nncov.data.records import Records
from nncov.models.encoders import Encoder, require_text

BUCKETS = 2**16


class HashedWordEncoder(Encoder):
    """Gives each word an id from 1 up by hashing it. The id 0 is padding."""

    takes_text = True
    max_length = 512

    def __call__(self, records: Records) -> Any:
        require_text(records)
        sequences = [torch.tensor(list(map(_word_id, words[: self.max_length]))) for words in _split_words(records)]
        return pad_sequence(sequences, batch_first=True)

    def lengths(self, records: Records) -> list[int]:
        return [len(words) for words in _split_words(records)]


def _split_words(records: Records) -> list[list[str]]:
    return [re.findall(r"\w+|\S", " ".join(row).lower()) or [""] for row in records.rows]


def _word_id(word: str) -> int:
    return 1 + xxhash.xxh3_64_intdigest(word.encode("utf-8", "replace")) % (BUCKETS - 1)


class TextLstm(nn.Module):
    """Classifies word ids by the mean output of a bidirectional LSTM."""

    def __init__(self, classes: int = 2, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, width, padding_idx=0)
        self.embedding.weight.data *= 0.05  # A word that training never saw then has little effect.
        self.dropout = nn.Dropout(0.5)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.hidden = nn.Linear(2 * width, width)
        self.linear = nn.Linear(width, classes)

    @staticmethod
    def infer_sizes(shapes: dict[str, torch.Size]) -> dict[str, int]:
        """Return the constructor arguments that the shapes of saved weights imply."""
        return dict(zip(("classes", "width"), shapes.get("linear.weight", ()), strict=False))

    def forward(self, ids: Tensor) -> Tensor:
        lengths = (ids != 0).sum(1).clamp(min=1)
        embedded = self.dropout(self.embedding(ids))
        packed = pack_padded_sequence(embedded, lengths.cpu(), batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        mean = states.sum(1) / lengths[:, None]
        logits: Tensor = self.linear(self.hidden(self.dropout(mean)).relu())
        return logits
