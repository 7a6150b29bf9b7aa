"""A text classifier that needs no vocabulary: words are hashed."""

import re
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from nncov.data.records import Records
from nncov.errors import NncovError
from nncov.models.encoders import Encoder

BUCKETS = 2**16


class HashedWords(Encoder):
    takes_text, max_length = True, 512

    def __call__(self, records: Records) -> Any:
        if not records.is_text:
            raise NncovError("This model takes text. Name its column with --text, and drop --columns.")
        ids = [
            [1 + xxhash.xxh3_64_intdigest(word.encode("utf-8", "replace")) % (BUCKETS - 1) for word in words]
            for words in self._words(records)
        ]
        return pad_sequence([torch.tensor(own[: self.max_length]) for own in ids], batch_first=True)

    def lengths(self, records: Records) -> list[int]:
        return list(map(len, self._words(records)))

    @staticmethod
    def _words(records: Records) -> list[list[str]]:
        return [re.findall(r"\w+|\S", " ".join(row).lower()) or [""] for row in records.rows]


class TextLstm(nn.Module):
    def __init__(self, classes: int = 2, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, width, padding_idx=0)
        self.embedding.weight.data *= 0.05  # So that a word that was never seen says little.
        self.dropout = nn.Dropout(0.5)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.hidden = nn.Linear(2 * width, width)
        self.linear = nn.Linear(width, classes)

    @staticmethod
    def shown_by(shapes: dict[str, torch.Size]) -> dict[str, int]:
        return dict(zip(("classes", "width"), shapes.get("linear.weight", ()), strict=False))

    def forward(self, ids: Tensor) -> Tensor:
        lengths = (ids != 0).sum(1).clamp(min=1)
        words = pack_padded_sequence(self.dropout(self.embedding(ids)), lengths.cpu(), True, enforce_sorted=False)
        mean = pad_packed_sequence(self.lstm(words)[0], batch_first=True)[0].sum(1) / lengths[:, None]
        logits: Tensor = self.linear(self.hidden(self.dropout(mean)).relu())
        return logits
