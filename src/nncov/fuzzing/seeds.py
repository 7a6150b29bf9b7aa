"""Reads the seeds into memory, and converts between their own form and the form that mutators take."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch, content_hashes
from nncov.data.image_ops import ChannelAxis, from_channels_first, to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.records import Records, RecordValues
from nncov.data.source import default_chunk_size
from nncov.data.suite import Suite
from nncov.data.tensors import tensors_in
from nncov.errors import NncovError, format_list, option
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
        """A tensor, or an array of JSON texts, with a row for each seed."""

    @property
    def input_bytes(self) -> int:
        """The mean size of a seed in findings.npz."""
        sample = to_stored_array(self.values[:_SIZE_SAMPLE])
        return int(sample.nbytes // len(sample))

    @property
    def fingerprint(self) -> str:
        """A hash of the seeds and their labels, by which a checkpoint recognises them."""
        labels = b"" if self.batch.labels is None else self.batch.labels.numpy().tobytes()
        return xxhash.xxh3_128_hexdigest(content_hashes(self.batch).astype("<u8").tobytes() + labels)

    def chunks(self) -> Iterator[Batch]:
        """Return the seeds in parts that are small enough to run."""
        return self.batch.split(default_chunk_size(self.input_bytes))

    def take(self, rows: list[int]) -> "Seeds":
        """Return the seeds at the positions `rows`."""
        return replace(self, batch=self.batch.take(rows))

    def make_batch(self, values: Any) -> Batch:
        """Wrap other inputs, in the form of `values`, in a batch that is preprocessed as the seeds are."""
        batch = replace(self.batch, indices=torch.arange(len(values)), labels=None, names=None)
        if batch.records is None:
            return replace(batch, inputs=values)
        return replace(batch, records=batch.records.with_json_rows(values))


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

    @property
    def image_size(self) -> tuple[int, int]:
        height, width = self.images(torch.tensor([0])).shape[2:]
        return height, width

    def images(self, rows: Tensor) -> Tensor:
        """Return a copy of some seeds as mutators take them: (inputs, channels, height, width) floats in [0, 1]."""
        images = to_channels_first(self.batch.inputs[rows], self.channel_axis).contiguous()
        above_low = self.input_range.to_units(images) - self.input_range.low
        return above_low.div_(self.input_range.span).float().clamp_(0, 1)

    def round_in_place(self, images: Tensor) -> Tensor:
        """Round images in [0, 1] to the levels that the seeds can take, such as the 256 of 8-bit images."""
        if not self.input_range.step:
            return images
        levels = self.input_range.span / self.input_range.step
        return images.mul_(levels).round_().div_(levels)

    def to_inputs(self, images: Tensor) -> Tensor:
        """Convert images in [0, 1] to the form of `values`: clipped, rounded, and laid out and typed as the seeds."""
        inputs = self.input_range.to_valid_input((images * self.input_range.span).add_(self.input_range.low))
        return from_channels_first(inputs, self.channel_axis).contiguous()


def to_stored_array(values: Any) -> np.ndarray:
    """Convert inputs in the form of `Seeds.values` to an array that NumPy can store without pickle."""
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
        if batch.records is None:
            _require_matrix_or_images(batch, extractor.runner, suite_name)
            batch = replace(batch, inputs=batch.inputs.detach().cpu())
        batches.append(batch)
        if _describe_form(batch) != _describe_form(batches[0]):
            raise NncovError(f"The seeds in {suite_name} differ in size, type or columns. Fuzz each kind on its own.")
        total_bytes += getattr(batch.inputs, "nbytes", 0)
        if total_bytes > MAX_BYTES:
            raise NncovError(
                f"The seeds in {suite_name} take more than {MAX_BYTES // 2**30} GiB. Use fewer, with {option('limit')}."
            )
    if not batches:
        raise NncovError(f"There are no seeds in {suite_name}. Give at least one input.")
    extractor.reader.collect_warnings(suite)

    joined = Batch.join(batches)
    channel_axis = extractor.runner.channel_axis(joined) if joined.records is None else None
    if channel_axis is None:
        return RecordSeeds(joined)
    input_range = InputRange.of(joined.inputs, extractor.options.bounds)
    input_range.check(joined.inputs, suite_name)
    return ImageSeeds(joined, input_range, channel_axis)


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


def _describe_form(batch: Batch) -> object:
    """Return what has to be equal for two batches to be joined."""
    if batch.records is not None:
        return batch.records.columns
    return batch.inputs.shape[1:], batch.inputs.dtype
