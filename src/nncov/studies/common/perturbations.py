"""Makes changed copies of images, vectors, texts and table rows, for suites whose real diversity is known."""

import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.data.image_ops import apply_kernels, from_channels_first, gaussian_kernels, to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.source import Source
from nncov.data.suite import Suite

# Yuan et al. clamp standard normal noise to this, after normalisation.
PAPER_NOISE_LIMIT = 0.2
# For images, these are shares of the input range. For features, they are shares of the standard deviation.
FAINT_NOISE = 0.02
STRONG_IMAGE_NOISE = 0.06
STRONG_FEATURE_NOISE = 4 * STRONG_IMAGE_NOISE
CONTRAST_LOSS = 0.6
TYPO_RATE = 0.25


class Perturber(ABC):
    """A perturber changes one kind of input. Each method returns a batch of the same length and labels."""

    input_kind: str

    @abstractmethod
    def perturb_as_in_paper(self, batch: Batch, rng: Generator) -> Batch:
        """Return the copies that Yuan et al. make."""

    @abstractmethod
    def add_noise(self, batch: Batch, rng: Generator) -> Batch:
        """Return near-duplicates."""

    @abstractmethod
    def corrupt(self, batch: Batch, rng: Generator) -> Batch:
        """Return harder inputs that should keep their labels."""

    @abstractmethod
    def make_invalid(self, batch: Batch, rng: Generator) -> Batch:
        """Return inputs of the right form that mean nothing."""


def choose_perturber(extractor: ActivationExtractor, sample: Batch) -> Perturber | None:
    """Choose the perturber for inputs like `sample`. The extractor must be running.

    There is none for token ids, or for inputs of several arrays.
    """
    if sample.records is not None and sample.inputs is None:
        return TextPerturber() if sample.records.is_text else TablePerturber(sample)
    if not isinstance(sample.inputs, Tensor) or sample.time_first:
        return None
    if extractor.runner.preprocessor.takes_tokens(sample.inputs):
        return None
    if sample.inputs.ndim > 2 and extractor.runner.channel_axis(sample):
        return ImagePerturber(extractor, sample)
    return VectorPerturber(sample)


def placeholder_suite(count: int | None = None) -> Suite:
    """Return a suite that stands for batches made in memory, and tells a progress bar how many inputs they hold."""
    return Suite([_EmptySource("made-up inputs", count)])


class _EmptySource(Source):
    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        return iter(())


class ImagePerturber(Perturber):
    """Adds noise to images, blurs them, or lowers their contrast."""

    input_kind = "images"

    def __init__(self, extractor: ActivationExtractor, sample: Batch) -> None:
        self._channel_axis = extractor.runner.channel_axis(sample)
        self._std = torch.tensor(extractor.runner.model.std or (1.0,)).view(-1, 1, 1)
        values = InputRange.to_units(sample.inputs)
        # Floats that were normalised already have a range of their own.
        observed_bounds = (min(0.0, float(values.min())), max(1.0, float(values.max())))
        self._low, self._high = extractor.options.bounds or observed_bounds

    def perturb_as_in_paper(self, batch: Batch, rng: Generator) -> Batch:
        images = self._read_images(batch)
        return self._replace_images(batch, images + _paper_noise(images, rng) * self._std, clip=False)

    def add_noise(self, batch: Batch, rng: Generator) -> Batch:
        images = self._read_images(batch)
        return self._replace_images(batch, images + _normal_noise(images, rng) * FAINT_NOISE * (self._high - self._low))

    def corrupt(self, batch: Batch, rng: Generator) -> Batch:
        """Give each image one of noise, blur and a loss of contrast."""
        images = self._read_images(batch).clone()
        choices = torch.from_numpy(rng.integers(3, size=len(images)))
        noisy = choices == 0
        blurred = choices == 1
        faded = choices == 2
        images[noisy] += _normal_noise(images[noisy], rng) * STRONG_IMAGE_NOISE * (self._high - self._low)
        if blurred.any():
            sigma = 0.75 * max(1.0, min(images.shape[2:]) / 32) ** 0.5
            kernels = gaussian_kernels(torch.full((int(blurred.sum()),), sigma), sigma)
            images[blurred] = apply_kernels(images[blurred], kernels)
        images[faded] = images[faded].lerp(images[faded].mean((1, 2, 3), keepdim=True), CONTRAST_LOSS)
        return self._replace_images(batch, images)

    def make_invalid(self, batch: Batch, rng: Generator) -> Batch:
        levels = torch.from_numpy(rng.random(self._read_images(batch).shape, np.float32))
        return self._replace_images(batch, self._low + levels * (self._high - self._low))

    def _read_images(self, batch: Batch) -> Tensor:
        return to_channels_first(_read_floats(batch), self._channel_axis)

    def _replace_images(self, batch: Batch, images: Tensor, clip: bool = True) -> Batch:
        """Put images back in the batch's layout. Unless they are clipped, they stay floats."""
        if clip:
            images = images.clamp(self._low, self._high)
            if batch.inputs.dtype == torch.uint8:
                images = (images * 255).round().to(torch.uint8)
        inputs = from_channels_first(images, self._channel_axis).contiguous()
        return replace(batch, inputs=inputs, channels=None if self._channel_axis == "none" else self._channel_axis)


class VectorPerturber(Perturber):
    """Moves each feature by a share of its standard deviation."""

    input_kind = "vectors"

    def __init__(self, sample: Batch) -> None:
        values = _read_floats(sample)
        self._sample = values.flatten(0, -2) if values.ndim > 1 else values
        self._std = self._sample.std(0, correction=0)

    def perturb_as_in_paper(self, batch: Batch, rng: Generator) -> Batch:
        return self._shift(batch, _paper_noise(batch.inputs, rng))

    def add_noise(self, batch: Batch, rng: Generator) -> Batch:
        return self._shift(batch, _normal_noise(batch.inputs, rng) * FAINT_NOISE)

    def corrupt(self, batch: Batch, rng: Generator) -> Batch:
        return self._shift(batch, _normal_noise(batch.inputs, rng) * STRONG_FEATURE_NOISE)

    def make_invalid(self, batch: Batch, rng: Generator) -> Batch:
        low, high = self._sample.aminmax(dim=0)
        levels = torch.from_numpy(rng.random(batch.inputs.shape, np.float32))
        return replace(batch, inputs=low + levels * (high - low))

    def _shift(self, batch: Batch, deviations: Tensor) -> Batch:
        return replace(batch, inputs=_read_floats(batch) + deviations * self._std)


class TextPerturber(Perturber):
    """Reorders the words of texts, or their letters."""

    input_kind = "text"

    def perturb_as_in_paper(self, batch: Batch, rng: Generator) -> Batch:
        return _rewrite_words(batch, lambda words: [words[index] for index in rng.permutation(len(words))])

    def add_noise(self, batch: Batch, rng: Generator) -> Batch:
        return _rewrite_words(batch, lambda words: _swap_neighbours(words, rng))

    def corrupt(self, batch: Batch, rng: Generator) -> Batch:
        def add_typo(word: str) -> str:
            if len(word) > 3 and rng.random() < TYPO_RATE:
                return word[0] + "".join(_swap_neighbours(list(word[1:]), rng))
            return word

        return _rewrite_words(batch, lambda words: [add_typo(word) for word in words])

    def make_invalid(self, batch: Batch, rng: Generator) -> Batch:
        letters = np.array(list(string.ascii_lowercase))
        return _rewrite_words(batch, lambda words: ["".join(rng.choice(letters, len(word))) for word in words])


class TablePerturber(Perturber):
    """Moves each number by a share of its column's standard deviation. Categories change only in invalid rows."""

    input_kind = "rows"

    def __init__(self, sample: Batch) -> None:
        assert sample.records is not None
        self._columns = [sample.records.column(index) for index in range(len(sample.records.columns))]
        numeric_columns = [[cell for cell in column if type(cell) in (int, float)] for column in self._columns]
        self._std = np.array([np.std(numbers) if numbers else 0.0 for numbers in numeric_columns])

    def perturb_as_in_paper(self, batch: Batch, rng: Generator) -> Batch:
        return self._shift(batch, rng, scale=1, limit=PAPER_NOISE_LIMIT)

    def add_noise(self, batch: Batch, rng: Generator) -> Batch:
        return self._shift(batch, rng, FAINT_NOISE)

    def corrupt(self, batch: Batch, rng: Generator) -> Batch:
        return self._shift(batch, rng, STRONG_FEATURE_NOISE)

    def make_invalid(self, batch: Batch, rng: Generator) -> Batch:
        """Take each cell from a random row."""
        rows = [tuple(column[rng.integers(len(column))] for column in self._columns) for _ in range(len(batch))]
        return _replace_rows(batch, rows)

    def _shift(self, batch: Batch, rng: Generator, scale: float, limit: float = np.inf) -> Batch:
        assert batch.records is not None
        steps = (scale * rng.standard_normal((len(batch), len(self._std)))).clip(-limit, limit) * self._std
        rows = [
            tuple(_shift_cell(cell, step) for cell, step in zip(row, row_steps, strict=True))
            for row, row_steps in zip(batch.records.rows, steps.tolist(), strict=True)
        ]
        return _replace_rows(batch, rows)


def _read_floats(batch: Batch) -> Tensor:
    return InputRange.to_units(batch.inputs.cpu()).float()


def _normal_noise(like: Tensor, rng: Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape, np.float32))


def _paper_noise(like: Tensor, rng: Generator) -> Tensor:
    return _normal_noise(like, rng).clamp_(-PAPER_NOISE_LIMIT, PAPER_NOISE_LIMIT)


def _replace_rows(batch: Batch, rows: Sequence[tuple[Any, ...]]) -> Batch:
    assert batch.records is not None
    return replace(batch, records=replace(batch.records, rows=list(rows)), names=None)


def _rewrite_words(batch: Batch, rewrite: Callable[[list[str]], list[str]]) -> Batch:
    """Apply `rewrite` to the words of each text. A text without words stays as it is."""
    assert batch.records is not None
    rows = [tuple(" ".join(rewrite(text.split())) or text for text in row) for row in batch.records.rows]
    return _replace_rows(batch, rows)


def _swap_neighbours(items: list[str], rng: Generator) -> list[str]:
    first = int(rng.integers(max(1, len(items) - 1)))
    return [*items[:first], *reversed(items[first : first + 2]), *items[first + 2 :]]


def _shift_cell(cell: object, step: float) -> object:
    if type(cell) is float:
        return cell + step
    if type(cell) is int:
        return cell + round(step)
    return cell
