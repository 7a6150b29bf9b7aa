"""A user's code: models, an encoder, criteria, mutators, an oracle and an attack, as the docs show them."""

import numpy as np
import torch
from torch import nn

import nncov


def images():
    """Sorts grey pictures of 12 by 12 pixels into three classes."""
    features = [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(100, 6), nn.ReLU(), nn.Linear(6, 3))


def fused():
    """Its maps are large enough that the released code fused each convolution with its batch norm."""
    first = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    second = [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def table():
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))


def text():
    return nn.Sequential(nn.Linear(26, 6), nn.Tanh(), nn.Linear(6, 2))


def letters(texts):
    counts = [[line.count(letter) for letter in "abcdefghijklmnopqrstuvwxyz"] for line in texts]
    return np.array(counts, np.float32) / 4


class Unrecognised(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return torch.cdist(x, self.centres)


class Borrowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return nn.functional.linear(x, self.linear.weight)


class Whole(nn.Linear):
    def forward(self, x):
        return x.round().long()


class Awkward(nn.Module):
    """Has a layer for each reason to skip one. Only a batch with a value above 5 reaches `rare`."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 2)
        self.unused, self.rare, self.constant = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.plain = nn.Sequential(nn.LayerNorm(4), nn.ReLU(), nn.Dropout(), nn.Identity(), nn.Flatten())
        self.pool, self.pad, self.embedding = nn.MaxPool1d(1), nn.ConstantPad1d(0, 0), nn.Embedding(2, 4)
        self.unrecognised, self.borrowed, self.whole = Unrecognised(), Borrowed(), Whole(4, 4)
        self.scripted = torch.jit.trace(nn.Linear(4, 4), torch.zeros(1, 4))
        self.scripted_plain = torch.jit.trace(nn.Tanh(), torch.zeros(1, 4))

    def forward(self, x):
        h = self.plain(self.first(x)) + self.constant(torch.ones(1, 4)) + self.embedding(torch.tensor([0]))
        h = self.borrowed(self.unrecognised(self.pad(self.pool(h))))
        h = self.scripted_plain(self.scripted(h))
        self.whole(h)
        return self.last(self.rare(h) if x.max() > 5 else h)


@nncov.register
class Signs(nncov.ShareCriterion):
    name = "released_signs"
    title = "Sign coverage"
    means = "Neurons seen clearly positive, and neurons seen clearly negative."
    caveat = "Two inputs can be enough to cover a neuron."
    cells_per_neuron = 2

    def __init__(self, margin: float = 0.0):
        super().__init__()
        self.margin = margin

    def hits(self, batch):
        for name, values in batch.layers.items():
            yield name, nncov.Hits.where(torch.stack([values < -self.margin, values > self.margin], dim=2))


class AboveMean(nncov.ShareCriterion):
    name = "above_mean"
    needs_reference = True
    cells_per_neuron = 1

    def fit(self, reference):
        super().fit(reference)
        if len(reference.indices) < 10:
            raise nncov.CannotFit("it needs ten reference inputs")
        assert len(reference.traces) == len(reference.classes) == len(reference.indices)
        self.bounds = {name: layer.mean + 2 * layer.sd for name, layer in reference.layers.items()}
        for name, layer in reference.layers.items():
            assert layer.lo.dtype == layer.hi.dtype == torch.float64
            assert reference.sample[name].shape[1] == len(layer.lo)

    def hits(self, batch):
        for name, values in batch.layers.items():
            cells = torch.where(values > self.bounds[name], torch.arange(values.shape[1]), -1)
            yield name, nncov.Hits.at(cells, values.shape[1])


@nncov.register
class Largest(nncov.Criterion):
    """The largest value of any trace."""

    name = "released_largest"
    kind = "score"

    def __init__(self, floor: float = 0.0):
        self.floor = floor
        self.top = floor

    def check_size(self, widths, inputs):
        if self.floor < 0:
            raise nncov.NncovError(f"{len(widths)} layers are too many.")

    def _update(self, batch):
        assert torch.equal(batch.predicted, batch.outputs.argmax(1))
        self.top = max(self.top, float(batch.trace.max()))

    def _gain(self, batch):
        return (batch.trace.amax(1) - self.top).clamp(min=0)

    def _merge(self, other):
        self.top = max(self.top, other.top)

    def scores(self, batch):
        return {"largest": batch.trace.amax(1)}

    def result(self):
        return self._result(self.top, layers={"trace": nncov.LayerResult(self.top)})

    def state(self):
        return {"top": torch.tensor(self.top, dtype=torch.float64)}

    def load_state(self, state):
        self.top = float(state["top"])


class Fog(nncov.Mutator):
    name = "fog"

    def apply(self, images, strength, draws):
        return images.lerp(draws[:, :1, None, None], 0.2 * strength)

    def describe(self, strength, draws, size):
        return f"fog over {size[0]} by {size[1]}"


class Stutter(nncov.TextMutator):
    name = "stutter"

    def apply(self, text, strength, draws):
        at = int(draws[0] * len(text))
        return text[: at + 1] + text[at:]


class Nudge(nncov.RowMutator):
    name = "nudge"

    def apply(self, row, strength, draws):
        assert "width" in self.columns
        return {**row, "width": row["width"] + 0.3 * strength * (draws[0] - 0.5)}


def less_sure(inputs, outputs, seed_outputs):
    assert len(inputs) == len(outputs)
    return outputs.softmax(1).amax(1) < seed_outputs.softmax(1).amax(1) - 0.02


def one_step(model, x, y):
    x = x.clone().requires_grad_()
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), x)
    return x.detach() + 8 / 255 * gradient.sign()
