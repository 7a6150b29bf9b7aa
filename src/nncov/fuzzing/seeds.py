"""The seeds, held as the data had them."""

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
from nncov.data.image_ops import from_channels_first, to_channels_first
from nncov.data.input_range import InputRange
from nncov.data.records import Records, RecordValues
from nncov.data.source import default_chunk_size
from nncov.data.suite import Suite
from nncov.data.tensors import tensors_in
from nncov.errors import NncovError, format_list
from nncov.models.input_layout import ChannelAxis

MAX_BYTES = 2**31


@dataclass(frozen=True, eq=False)
class Seeds(ABC):
    batch: Batch
    """All of them."""

    def __len__(self) -> int:
        return len(self.batch)

    @property
    @abstractmethod
    def values(self) -> Any:
        """A tensor or an array with a row for each."""

    @property
    def input_bytes(self) -> int:
        return int(self.to_valid_input(self.values[:1000]).nbytes // min(1000, len(self)))

    @property
    def fingerprint(self) -> str:
        labels = b"" if self.batch.labels is None else self.batch.labels.numpy().tobytes()
        return xxhash.xxh3_128_hexdigest(content_hashes(self.batch).astype("<u8").tobytes() + labels)

    def chunks(self) -> Iterator[Batch]:
        return self.batch.split(default_chunk_size(self.input_bytes))

    def take(self, rows: list[int]) -> "Seeds":
        return replace(self, batch=self.batch.take(rows))

    def like(self, x: Any) -> Batch:
        """Other values, as a batch that takes the seeds' route to the model."""
        bare = replace(self.batch, indices=torch.arange(len(x)), labels=None, names=None)
        return (
            replace(bare, inputs=x) if bare.records is None else replace(bare, records=bare.records.with_json_rows(x))
        )

    @staticmethod
    def to_valid_input(x: Any) -> np.ndarray:
        if isinstance(x, Tensor):
            return (x.float() if x.dtype == torch.bfloat16 else x).numpy()
        return np.asarray(x, dtype=bytes)  # JSON, which is ASCII.


@dataclass(frozen=True, eq=False)
class RecordSeeds(Seeds):
    """Texts, rows of a table, or the rows of a matrix."""

    @cached_property
    def records(self) -> Records:
        if self.batch.records is not None:
            return self.batch.records
        rows = [tuple(row) for row in self.batch.inputs.tolist()]
        return Records(tuple(map(str, range(len(rows[0])))), rows, False)

    @cached_property
    def values(self) -> Any:
        return self.as_inputs(self.records.rows)

    def as_inputs(self, rows: Sequence[RecordValues]) -> Any:
        if self.batch.records is None:
            return torch.tensor(rows, dtype=self.batch.inputs.dtype)
        return replace(self.records, rows=rows).to_json_rows()


@dataclass(frozen=True, eq=False)
class PictureSeeds(Seeds):
    scale: InputRange
    colour_axis: ChannelAxis

    @property
    def values(self) -> Any:
        return self.batch.inputs

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.pictures(torch.tensor([0])).shape[2:]
        return height, width

    def pictures(self, rows: Tensor) -> Tensor:
        return self.as_pictures(self.batch.inputs[rows])

    def as_pictures(self, x: Tensor) -> Tensor:
        """A float copy, (inputs, colours, height, width) in [0, 1]."""
        x = to_channels_first(x, self.colour_axis)
        return (self.scale.to_units(x.contiguous()) - self.scale.low).div_(self.scale.span).float().clamp_(0, 1)

    def rounded(self, pictures: Tensor) -> Tensor:
        """To the levels that the seeds have, in place."""
        levels = self.scale.step and self.scale.span / self.scale.step
        return pictures.mul_(levels).round_().div_(levels) if levels else pictures

    def as_inputs(self, pictures: Tensor) -> Tensor:
        """Clipped, rounded, and laid out and typed as the seeds are."""
        x = self.scale.to_valid_input((pictures * self.scale.span).add_(self.scale.low))
        return from_channels_first(x, self.colour_axis).contiguous()


def read_seeds(extractor: ActivationExtractor, suite: Suite) -> Seeds:
    name, runner, parts, held = format_list(suite.names), extractor.runner, list[Batch](), 0
    for batch in extractor.batches(suite):
        x = batch.inputs
        if batch.records is None:
            is_matrix = (
                isinstance(x, Tensor)
                and x.ndim == 2
                and x.dtype != torch.uint8
                and not runner.preprocessor.takes_tokens(x)
            )
            if not (is_matrix or runner.channel_axis(batch)):
                shapes = " and ".join(str(tuple(tensor.shape[1:])) for tensor in tensors_in(x))
                raise NncovError(
                    f"The mutators are for images, texts and tables, and the inputs of {name} have shape {shapes}. "
                    "Give pictures as (inputs, height, width), with or without colours, and texts untokenised."
                )
            batch = replace(batch, inputs=x.detach().cpu())
        parts.append(batch)
        if _kind(batch) != _kind(parts[0]):
            raise NncovError(f"The seeds in {name} differ in size, type or columns. Fuzz each kind on its own.")
        if (held := held + getattr(x, "nbytes", 0)) > MAX_BYTES:
            raise NncovError(f"The seeds in {name} take more than {MAX_BYTES // 2**30} GiB. Use fewer, with --limit.")
    if not parts:
        raise NncovError(f"There are no seeds in {name}. Give at least one input.")
    extractor.reader.collect_warnings(suite)
    whole = Batch.join(parts)
    if whole.records is not None or (axis := runner.channel_axis(whole)) is None:
        return RecordSeeds(whole)
    scale = InputRange.of(whole.inputs, extractor.options.bounds)
    scale.check(whole.inputs, name)
    return PictureSeeds(whole, scale, axis)


def _kind(batch: Batch) -> object:
    return batch.records.columns if batch.records is not None else (batch.inputs.shape[1:], batch.inputs.dtype)
