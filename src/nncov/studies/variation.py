"""Changed copies of pictures, texts, rows and vectors, for suites whose real diversity is known."""

import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import apply_kernels, from_channels_first, gaussian_kernels, to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.source import Source
from nncov.data.suite import Suite

Rng = np.random.Generator
# Yuan et al. clamp standard normal noise to this, after normalisation.
PAPER_NOISE = 0.2
# These are in shares of the input range, or of a feature's standard deviation.
FAINT_NOISE, STRONG_NOISE = 0.02, 0.06
TYPOS = 0.25


class Variation(ABC):
    """Each method gives a batch of the same length and labels."""

    kind: str

    @abstractmethod
    def as_in_paper(self, batch: Batch, rng: Rng) -> Batch:
        """The copies of Yuan et al."""

    @abstractmethod
    def noisy(self, batch: Batch, rng: Rng) -> Batch:
        """Near-duplicates."""

    @abstractmethod
    def corrupted(self, batch: Batch, rng: Rng) -> Batch:
        """Harder inputs that should keep their label."""

    @abstractmethod
    def invalid(self, batch: Batch, rng: Rng) -> Batch:
        """Inputs of the right form that mean nothing."""


def variation_for(extractor: ActivationExtractor, sample: Batch) -> Variation | None:
    """None for token ids and for inputs of several arrays. The extractor must be running."""
    if sample.records is not None and sample.inputs is None:
        return Texts() if sample.records.is_text else Rows(sample)
    if (
        not isinstance(sample.inputs, Tensor)
        or sample.time_first
        or extractor.runner.preprocessor.takes_tokens(sample.inputs)
    ):
        return None
    has_colours = sample.inputs.ndim > 2 and extractor.runner.channel_axis(sample)
    return Pictures(extractor, sample) if has_colours else Vectors(sample)


def at_size(extractor: ActivationExtractor, batch: Batch) -> Batch:
    """Pictures as large as the model takes them, since only 8-bit ones are resized on the way in."""
    is_pixels = isinstance(batch.inputs, Tensor) and batch.inputs.dtype == torch.uint8
    return extractor.runner.resize_to_model(batch) if is_pixels else batch


def made_up(count: int | None = None) -> Suite:
    """Stands for batches that come from no file, and tells a progress bar how many inputs they hold."""
    return Suite([_Nowhere("made-up inputs", count)])


class _Nowhere(Source):
    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        return iter(())


def _normal(like: Tensor, rng: Rng) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32))


class Pictures(Variation):
    kind = "images"

    def __init__(self, extractor: ActivationExtractor, sample: Batch) -> None:
        self._axis = extractor.runner.channel_axis(sample)
        self._std = torch.tensor(extractor.runner.model.std or (1.0,)).view(-1, 1, 1)
        x, declared = InputRange.to_units(sample.inputs), extractor.options.bounds
        # Floats that were normalised already have a range of their own.
        self._low, self._high = declared or (min(0.0, float(x.min())), max(1.0, float(x.max())))

    def as_in_paper(self, batch: Batch, rng: Rng) -> Batch:
        x = self._floats(batch)
        return self._like(batch, x + _normal(x, rng).clamp_(-PAPER_NOISE, PAPER_NOISE) * self._std, clip=False)

    def noisy(self, batch: Batch, rng: Rng) -> Batch:
        x = self._floats(batch)
        return self._like(batch, x + _normal(x, rng) * FAINT_NOISE * (self._high - self._low))

    def corrupted(self, batch: Batch, rng: Rng) -> Batch:
        """Noise, blur or a loss of contrast, one for each picture."""
        x = self._floats(batch).clone()
        noisy, blurred, faded = (torch.from_numpy(rng.integers(3, size=len(x))) == torch.arange(3)[:, None]).unbind()
        x[noisy] += _normal(x[noisy], rng) * STRONG_NOISE * (self._high - self._low)
        if blurred.any():
            sigma = 0.75 * max(1.0, min(x.shape[2:]) / 32) ** 0.5
            x[blurred] = apply_kernels(x[blurred], gaussian_kernels(torch.full((int(blurred.sum()),), sigma), sigma))
        x[faded] = x[faded].lerp(x[faded].mean((1, 2, 3), keepdim=True), 0.6)
        return self._like(batch, x)

    def invalid(self, batch: Batch, rng: Rng) -> Batch:
        levels = torch.from_numpy(rng.random(self._floats(batch).shape, np.float32))
        return self._like(batch, self._low + levels * (self._high - self._low))

    def _floats(self, batch: Batch) -> Tensor:
        return to_channels_first(InputRange.to_units(batch.inputs.cpu()).float(), self._axis)

    def _like(self, batch: Batch, x: Tensor, clip: bool = True) -> Batch:
        x = from_channels_first(x.clamp(self._low, self._high) if clip else x, self._axis)
        if clip and batch.inputs.dtype == torch.uint8:
            x = (x * 255).round().to(torch.uint8)
        return replace(batch, inputs=x.contiguous(), channels=None if self._axis == "none" else self._axis)


class Vectors(Variation):
    kind = "vectors"

    def __init__(self, sample: Batch) -> None:
        self._sample = InputRange.to_units(sample.inputs.cpu()).float().flatten(0, -2 if sample.inputs.ndim > 1 else 0)
        self._std = self._sample.std(0, correction=0)

    def as_in_paper(self, batch: Batch, rng: Rng) -> Batch:
        return self._moved(batch, _normal(batch.inputs, rng).clamp_(-PAPER_NOISE, PAPER_NOISE))

    def noisy(self, batch: Batch, rng: Rng) -> Batch:
        return self._moved(batch, _normal(batch.inputs, rng) * FAINT_NOISE)

    def corrupted(self, batch: Batch, rng: Rng) -> Batch:
        return self._moved(batch, _normal(batch.inputs, rng) * 4 * STRONG_NOISE)

    def invalid(self, batch: Batch, rng: Rng) -> Batch:
        low, high = self._sample.aminmax(dim=0)
        return replace(batch, inputs=low + torch.from_numpy(rng.random(batch.inputs.shape, np.float32)) * (high - low))

    def _moved(self, batch: Batch, steps: Tensor) -> Batch:
        return replace(batch, inputs=InputRange.to_units(batch.inputs.cpu()).float() + steps * self._std)


class Texts(Variation):
    kind = "text"

    def as_in_paper(self, batch: Batch, rng: Rng) -> Batch:
        return self._rewritten(batch, lambda words: [words[at] for at in rng.permutation(len(words))])

    def noisy(self, batch: Batch, rng: Rng) -> Batch:
        """Two neighbouring words change places."""
        return self._rewritten(batch, lambda words: _swapped(words, rng))

    def corrupted(self, batch: Batch, rng: Rng) -> Batch:
        def typed(word: str) -> str:
            slips = len(word) > 3 and rng.random() < TYPOS
            return word[0] + "".join(_swapped(list(word[1:]), rng)) if slips else word

        return self._rewritten(batch, lambda words: list(map(typed, words)))

    def invalid(self, batch: Batch, rng: Rng) -> Batch:
        letters = np.array(list(string.ascii_lowercase))
        return self._rewritten(batch, lambda words: ["".join(rng.choice(letters, len(word))) for word in words])

    @staticmethod
    def _rewritten(batch: Batch, change: Callable[[list[str]], list[str]]) -> Batch:
        assert batch.records is not None
        rows = [tuple(" ".join(change(text.split())) or text for text in row) for row in batch.records.rows]
        return replace(batch, records=replace(batch.records, rows=rows), names=None)


def _swapped(items: list[str], rng: Rng) -> list[str]:
    at = int(rng.integers(max(1, len(items) - 1)))
    return [*items[:at], *items[at : at + 2][::-1], *items[at + 2 :]]


class Rows(Variation):
    """Numbers move by shares of their column's standard deviation. Categories change only in invalid rows."""

    kind = "rows"

    def __init__(self, sample: Batch) -> None:
        assert sample.records is not None
        self._columns = [sample.records.column(at) for at in range(len(sample.records.columns))]
        numbers = [[cell for cell in column if type(cell) in (int, float)] for column in self._columns]
        self._std = np.array([np.std(own) if own else 0.0 for own in numbers])

    def as_in_paper(self, batch: Batch, rng: Rng) -> Batch:
        return self._moved(batch, rng, 1, PAPER_NOISE)

    def noisy(self, batch: Batch, rng: Rng) -> Batch:
        return self._moved(batch, rng, FAINT_NOISE)

    def corrupted(self, batch: Batch, rng: Rng) -> Batch:
        return self._moved(batch, rng, 4 * STRONG_NOISE)

    def invalid(self, batch: Batch, rng: Rng) -> Batch:
        """Each cell comes from another row."""
        assert batch.records is not None
        rows = [tuple(column[rng.integers(len(column))] for column in self._columns) for _ in range(len(batch))]
        return replace(batch, records=replace(batch.records, rows=rows), names=None)

    def _moved(self, batch: Batch, rng: Rng, size: float, most: float = np.inf) -> Batch:
        assert batch.records is not None
        steps = (size * rng.standard_normal((len(batch), len(self._std)))).clip(-most, most) * self._std
        rows = [
            tuple(_stepped(cell, step) for cell, step in zip(row, own, strict=True))
            for row, own in zip(batch.records.rows, steps.tolist(), strict=True)
        ]
        return replace(batch, records=replace(batch.records, rows=rows), names=None)


def _stepped(cell: object, step: float) -> object:
    return cell + step if type(cell) is float else cell + round(step) if type(cell) is int else cell
