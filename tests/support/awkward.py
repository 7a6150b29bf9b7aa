"""A shelf of tiny models that have broken other tools."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Wired(nn.Module):
    """Some parts, and a function of (self, x) that wires them."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def small_cnn(channels=3, classes=3):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, classes),
    )


def mlp(inputs=4, hidden=6, classes=3):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes))


def branching():
    """Takes `high` for batches that are positive on average, else `low`. Nothing calls `unused`."""
    parts = {name: nn.Linear(4, 5) for name in ("high", "low", "unused")}
    return Wired(lambda m, x: m.out((m.high if x.mean() > 0 else m.low)(x)), **parts, out=nn.Linear(5, 3))


class Encoder(nn.Module):
    """A projection runs before the mask is first seen."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.project = nn.Linear(5, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.out = nn.Linear(8, 3)

    def forward(self, x):
        padding = (x == 0).all(-1)
        h = self.project(x if self.batch_first else x.transpose(0, 1))
        h = self.encoder(h, src_key_padding_mask=padding)
        h = (h if self.batch_first else h.transpose(0, 1)).masked_fill(padding[..., None], 0)
        return self.out(h.sum(1) / (~padding).sum(1, keepdim=True))


class Packing(nn.Module):
    def __init__(self, sort_itself=False):
        super().__init__()
        self.sort_itself = sort_itself
        self.before, self.rnn, self.after = nn.Linear(5, 4), nn.GRU(4, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x, sizes):
        order = sizes.argsort(descending=True) if self.sort_itself else torch.arange(len(x))
        packed = pack_padded_sequence(self.before(x)[order], sizes[order], batch_first=True, enforce_sorted=False)
        steps, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.after(steps[order.argsort()])


class Bag(nn.Module):
    """Token ids in, with 0 for padding. The subclasses differ in how nncov can learn that."""

    def __init__(self, padding_idx=None):
        super().__init__()
        self.embed = nn.Embedding(20, 4, padding_idx=padding_idx)
        self.token, self.out = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, ids):
        real = (ids != 0)[..., None]
        return self.out((F.relu(self.token(self.embed(ids))) * real).sum(1) / real.sum(1))


class BagWithAttentionMask(Bag):
    def forward(self, input_ids, attention_mask=None):
        return {"loss": torch.tensor(0.0), "logits": super().forward(input_ids)}


class BagWithSomeMask(Bag):
    def forward(self, ids, mask):
        return super().forward(ids)


class Experts(nn.Module):
    """Each input goes to one of two layers."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        out, chosen = x.new_zeros(len(x), 3), x[:, 0] > 0
        out[chosen], out[~chosen] = self.right(x[chosen]), self.left(x[~chosen])
        return out


def padded(sentences, length, side="right"):
    def pad(sentence):
        filler = sentence.new_zeros(length - len(sentence), *sentence.shape[1:])
        return torch.cat([sentence, filler] if side == "right" else [filler, sentence])

    return torch.stack([pad(sentence) for sentence in sentences])


def identity(width):
    model = nn.Linear(width, width, bias=False).double()
    model.weight.data = torch.eye(width).double()
    return model
