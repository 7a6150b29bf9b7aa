"""Reads the seeds into memory, and converts between their own form and the form that mutators take."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.audio_files import MAX_SECONDS
from nncov.data.batch import Batch, content_hashes
from nncov.data.image_ops import ChannelAxis, from_channels_first, levels_to_bytes, to_channels_first
from nncov.data.input_range import LEVELS, InputRange
from nncov.data.ragged import is_ragged, ragged_array
from nncov.data.rebatching import make_batches
from nncov.data.records import Records, RecordValues
from nncov.data.source import default_chunk_size
from nncov.data.suite import Suite
from nncov.data.tensors import leaves, tensors_in
from nncov.errors import NncovError, format_list, option
from nncov.findings.rows import count_bytes
from nncov.models.runner import ModelRunner

MAX_BYTES = 2**31
# The size of an input is estimated from this many seeds.
_SIZE_SAMPLE = 1000


@dataclass(frozen=True, eq=False)
class Seeds(ABC):
    """Holds all seeds as one batch, laid out and typed as the data had them."""

    batch: Batch

    def __len__(self) -> int:
        return len(self.batch)

    @property
    @abstractmethod
    def values(self) -> Any:
        """A tensor, an array of JSON texts or a ragged array, with a row for each seed."""

    @property
    def input_bytes(self) -> int:
        """The mean size of a seed in findings.npz."""
        sample = to_stored_array(self.values[:_SIZE_SAMPLE])
        return int(sum(x.nbytes for x in sample) if is_ragged(sample) else sample.nbytes) // len(sample)

    @property
    def fingerprint(self) -> str:
        """A hash of the seeds and their labels, by which a checkpoint recognises them."""
        labels = b"" if self.batch.labels is None else self.batch.labels.numpy().tobytes()
        hashes = np.concatenate([content_hashes(chunk) for chunk in self.chunks()])
        return xxhash.xxh3_128_hexdigest(hashes.astype("<u8").tobytes() + labels)

    @property
    def targets_fingerprint(self) -> str:
        """A hash of the labels that are not classes."""
        digest = xxhash.xxh3_128()
        for leaf in leaves(self.batch.targets):
            # The text of another object may hold its address.
            is_plain = isinstance(leaf, Tensor | np.ndarray | np.generic | str | int | float)
            values = np.asarray(leaf if is_plain else "")
            digest.update(repr(values.tolist()).encode() if values.dtype == object else values.tobytes())
        return digest.hexdigest()

    def chunks(self) -> Iterator[Batch]:
        """Return the seeds in parts that are small enough to run."""
        for chunk in self.batch.split(default_chunk_size(self.input_bytes)):
            if not is_ragged(chunk.inputs):
                yield chunk
                continue
            for part in make_batches(chunk, chunk.inputs):
                yield replace(chunk.take(part.indices.tolist()), inputs=part.inputs)

    def take(self, rows: list[int]) -> "Seeds":
        """Return the seeds at the positions `rows`."""
        return replace(self, batch=self.batch.take(rows))

    def make_batches(self, values: Any) -> Iterator[Batch]:
        """Wrap other inputs, in the form of `values`, in batches that are preprocessed as the seeds are."""
        return make_batches(self.batch, values)


@dataclass(frozen=True, eq=False)
class RecordSeeds(Seeds):
    """These seeds are texts, rows of a table, or rows of a matrix."""

    @cached_property
    def records(self) -> Records:
        """The seeds as mutators take them. The columns of a matrix are named by their numbers."""
        if self.batch.records is not None:
            return self.batch.records
        rows = [tuple(row) for row in self.batch.inputs.tolist()]
        columns = tuple(str(position) for position in range(len(rows[0])))
        return Records(columns, rows, is_text=False)

    @cached_property
    def values(self) -> Any:
        return self.to_inputs(self.records.rows)

    def to_inputs(self, rows: Sequence[RecordValues]) -> Any:
        """Convert records to the form of `values`."""
        if self.batch.records is None:
            return torch.tensor(rows, dtype=self.batch.inputs.dtype)
        return replace(self.records, rows=rows).to_json_rows()


@dataclass(frozen=True, eq=False)
class ImageSeeds(Seeds):
    """These seeds are images."""

    input_range: InputRange
    channel_axis: ChannelAxis

    @property
    def values(self) -> Any:
        return self.batch.inputs

    def image_size(self, row: int) -> tuple[int, int]:
        """Return the height and width of one seed."""
        shape = self.values[row].shape
        height, width = shape[1:] if self.channel_axis == "first" else shape[:2]
        return height, width

    def inputs(self, rows: Tensor) -> Tensor:
        """Return a copy of some seeds, laid out and typed as the data had them."""
        selected: Tensor = self.batch.inputs.index_select(0, rows)
        return selected

    def images_of_one_size(self, rows: Tensor) -> Tensor:
        """Return some seeds as images of the size of the first seed of all, for mutators that look at other seeds."""
        return self.to_images(self.inputs(rows))

    def to_images(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """Convert inputs to what mutators take: (inputs, channels, height, width) floats in [0, 1]."""
        values = to_channels_first(inputs, self.channel_axis)
        if out is None:
            out = values.new_empty(values.shape, dtype=torch.float32)
        if self._spans_all_bytes:
            return out.copy_(values).div_(LEVELS)
        above_low = self.input_range.to_units(values) - self.input_range.low
        return out.copy_(above_low.div_(self.input_range.span)).clamp_(0, 1)

    def round_in_place(self, images: Tensor) -> Tensor:
        """Round images in [0, 1] to the levels that the seeds can take, such as the 256 of 8-bit images."""
        if not self.input_range.step:
            return images
        levels = self.input_range.span / self.input_range.step
        return images.mul_(levels).round_().div_(levels)

    def round_to_inputs(self, images: Tensor) -> Tensor:
        """Round images in [0, 1] in place, and return them in the form of `values`."""
        if self._spans_all_bytes:
            inputs = levels_to_bytes(images.mul_(LEVELS).round_(), self.channel_axis)
            images.div_(LEVELS)
            return inputs
        units = (self.round_in_place(images) * self.input_range.span).add_(self.input_range.low)
        return from_channels_first(self.input_range.to_valid_input(units), self.channel_axis).contiguous()

    @property
    def _spans_all_bytes(self) -> bool:
        """Whether the seeds are bytes without narrower bounds. They are the usual case, and need few conversions."""
        return (self.input_range.dtype, self.input_range.low, self.input_range.high) == (torch.uint8, 0, 1)


@dataclass(frozen=True, eq=False)
class MixedImageSeeds(ImageSeeds):
    """These seeds are images of different sizes, so the inputs of `batch` are a ragged array."""

    def inputs(self, rows: Tensor) -> Tensor:
        """Return one seed, at its own size."""
        return torch.tensor(self.values[int(rows)])[None]

    def images_of_one_size(self, rows: Tensor) -> Tensor:
        images = (self.to_images(self.inputs(row)) for row in rows.split(1))
        return torch.cat([F.interpolate(image, self.image_size(0), mode="area") for image in images])


@dataclass(frozen=True, eq=False)
class AudioSeeds(Seeds):
    """These seeds are clips, so the inputs of `batch` are a ragged array."""

    rate: int
    max_seconds: float
    """The longest clip that the model takes."""

    @property
    def values(self) -> Any:
        return self.batch.inputs


def to_stored_array(values: Any) -> np.ndarray:
    """Convert inputs in the form of `Seeds.values` to an array that NumPy can store without pickle."""
    if is_ragged(values):
        return np.asarray(values)
    if not isinstance(values, Tensor):
        return np.asarray(values, dtype=bytes)  # The records are JSON, which is ASCII.
    if values.dtype == torch.bfloat16:
        values = values.float()
    return np.asarray(values.numpy())


def read_seeds(extractor: ActivationExtractor, suite: Suite) -> Seeds:
    """Read a whole suite into memory, and check that it holds one kind of input that can be mutated."""
    suite_name = format_list(suite.names)
    batches: list[Batch] = []
    total_bytes = 0
    for batch in extractor.batches(suite):
        if batch.sampling_rate:
            batch = replace(batch, inputs=ragged_array([clip.copy() for clip in batch.clips()]))
            total_bytes += sum(clip.nbytes for clip in batch.inputs)
        elif batch.records is None:
            _require_matrix_or_images(batch, extractor.runner, suite_name)
            batch = replace(batch, inputs=batch.inputs.detach().cpu())
        batches.append(batch)
        if _describe_form(batch, extractor.runner) != _describe_form(batches[0], extractor.runner):
            raise NncovError(f"The seeds in {suite_name} differ in size, type or columns. Fuzz each kind on its own.")
        total_bytes += getattr(batch.inputs, "nbytes", 0) + count_bytes(batch.targets)
        if total_bytes > MAX_BYTES:
            raise NncovError(
                f"The seeds in {suite_name} take more than {MAX_BYTES // 2**30} GiB. Use fewer, with {option('limit')}."
            )
    if not batches:
        raise NncovError(f"There are no seeds in {suite_name}. Give at least one input.")
    extractor.reader.collect_warnings(suite)

    if batches[0].sampling_rate:
        clips = np.concatenate([batch.inputs for batch in batches])
        joined = Batch.join([replace(batch, inputs=None) for batch in batches])
        max_seconds = extractor.reader.read_options("test").max_seconds or MAX_SECONDS
        return AudioSeeds(replace(joined, inputs=clips), batches[0].sampling_rate, max_seconds)
    if len({batch.input_shape for batch in batches}) > 1:
        return _join_mixed_images(batches, extractor, suite_name)
    joined = Batch.join(batches)
    channel_axis = extractor.runner.channel_axis(joined) if joined.records is None else None
    if channel_axis is None:
        return RecordSeeds(joined)
    input_range = InputRange.of(joined.inputs, extractor.options.bounds)
    input_range.check(joined.inputs, suite_name)
    return ImageSeeds(joined, input_range, channel_axis)


def _join_mixed_images(batches: Sequence[Batch], extractor: ActivationExtractor, suite_name: str) -> Seeds:
    ranges = [InputRange.of(batch.inputs, extractor.options.bounds) for batch in batches]
    # Mutants are rounded to 8 bits only if all seeds are.
    input_range = min(ranges, key=lambda each: each.step or 0)
    for batch in batches:
        input_range.check(batch.inputs, suite_name)
    images = ragged_array([image for batch in batches for image in to_stored_array(batch.inputs)])
    joined = Batch.join([replace(batch, inputs=None) for batch in batches])
    channel_axis = extractor.runner.channel_axis(batches[0])
    assert channel_axis is not None
    return MixedImageSeeds(replace(joined, inputs=images), input_range, channel_axis)


def _require_matrix_or_images(batch: Batch, runner: ModelRunner, suite_name: str) -> None:
    inputs = batch.inputs
    is_matrix = (
        isinstance(inputs, Tensor)
        and inputs.ndim == 2
        and inputs.dtype != torch.uint8
        and not runner.preprocessor.takes_tokens(inputs)
    )
    if not is_matrix and runner.channel_axis(batch) is None:
        shapes = " and ".join(str(tuple(tensor.shape[1:])) for tensor in tensors_in(inputs))
        raise NncovError(
            f"The mutators are for images, texts and tables, and the inputs of {suite_name} have shape {shapes}. "
            "Give images as (inputs, height, width), with or without channels, and texts untokenised."
        )


def _describe_form(batch: Batch, runner: ModelRunner) -> object:
    """Return what has to be equal for two batches to be fuzzed together. Images may differ in height and width."""
    if batch.records is not None:
        return batch.records.columns
    if batch.sampling_rate:
        return batch.sampling_rate
    channel_axis = runner.channel_axis(batch)
    shape = batch.input_shape if channel_axis is None else to_channels_first(batch.inputs, channel_axis).shape[1]
    return channel_axis, shape, batch.inputs.dtype
