"""A batch holds some inputs as they were read, with their indices and labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from nncov.data.records import Records
from nncov.data.tensors import leaves, map_leaves
from nncov.data.waveforms import pad_clips, unpad_clips
from nncov.errors import NncovError

UNLABELLED = -1


class Arguments(NamedTuple):
    """These inputs are passed to the model exactly as they are, as `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Batch:
    """A batch holds some inputs of a data set, before any preprocessing."""

    inputs: Any
    """A tensor, or tuples, lists and dicts of them, with one row per input."""
    indices: Tensor
    """Each input's position in its data set."""
    labels: Tensor | None = None
    """The class index of each input, or `UNLABELLED`."""
    names: Sequence[str] | None = None
    """What reports call each input: a file name, or the start of a text."""
    has_other_targets: bool = False
    """The data came with targets that are not classes."""
    made_for_model: bool = False
    """The user's code made these tensors, so they are most likely laid out as the model wants."""
    channels: str | None = None
    """Whether the channels come 'first' or 'last', if the reader knows."""
    time_first: tuple[bool, ...] = ()
    """For each leaf of `inputs`, whether it came as (steps, batch, ...) and has been transposed."""
    targets: Any = None
    """The targets as they came: an array, or a list with an object for each input and None where it has none."""
    records: Records | None = None
    """Sentences or rows. `inputs` is None until the model's encoder has turned them into tensors."""
    image_sizes: np.ndarray | None = None
    """The width and height of each image file, before it was resized."""
    sampling_rate: int | None = None
    """The samples in a second, if the inputs are audio. They are then (inputs, samples), and padded with NaN."""

    @classmethod
    def of_records(cls, records: Records, indices: Tensor) -> "Batch":
        """Make a batch of texts or of rows of a table."""
        return cls(None, indices, names=records.descriptions(), made_for_model=True, records=records)

    @staticmethod
    def join(parts: Sequence["Batch"]) -> "Batch":
        """Concatenate batches that each hold one tensor, or records, of one kind. Image sizes are dropped."""
        first = parts[0]
        has_labels = any(part.labels is not None for part in parts)
        has_names = all(part.names for part in parts)
        labels = [torch.full((len(part),), UNLABELLED) if part.labels is None else part.labels for part in parts]
        rows = [row for part in parts if part.records is not None for row in part.records.rows]
        return replace(
            first,
            inputs=None if first.inputs is None else _join_inputs(parts),
            indices=torch.cat([part.indices for part in parts]),
            labels=torch.cat(labels) if has_labels else None,
            names=[name for part in parts for name in part.names or ()] if has_names else None,
            targets=_join_targets(parts),
            image_sizes=None,
            records=None if first.records is None else replace(first.records, rows=rows),
        )

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input. It is empty for texts, and for inputs that consist of several tensors."""
        return tuple(getattr(self.inputs, "shape", ())[1:])

    def take(self, rows: Sequence[int] | slice) -> "Batch":
        """Return a batch of the inputs at the positions `rows`."""
        positions = list(range(len(self))[rows]) if isinstance(rows, slice) else list(rows)
        selection = rows if isinstance(rows, slice) else positions

        def select_rows(leaf: Any) -> Any:
            if isinstance(leaf, PackedSequence):
                padded, lengths = pad_packed_sequence(leaf, batch_first=True)
                return pack_padded_sequence(
                    padded[selection], lengths[selection], batch_first=True, enforce_sorted=False
                )
            # Whatever has no row per input, such as a causal mask, is shared by all of them.
            return leaf[selection] if isinstance(leaf, Tensor | np.ndarray) and leaf.shape[:1] == (len(self),) else leaf

        return replace(
            self,
            inputs=map_leaves(select_rows, self.inputs),
            indices=self.indices[selection],
            labels=None if self.labels is None else self.labels[selection],
            targets=take_targets(self.targets, selection),
            image_sizes=None if self.image_sizes is None else self.image_sizes[selection],
            names=None if self.names is None else [self.names[row] for row in positions],
            records=None if self.records is None else self.records.take(positions),
        )

    def split(self, size: int | None) -> Iterator["Batch"]:
        """Yield consecutive batches of at most `size` inputs."""
        if size is None or len(self) <= size:
            yield self
            return
        for start in range(0, len(self), size):
            yield self.take(slice(start, start + size))

    def clips(self) -> list[np.ndarray]:
        """Return each clip of a batch of audio as float32 samples, without its padding."""
        samples = self.inputs.detach().cpu().float()
        return unpad_clips(samples / 2**15 if self.inputs.dtype == torch.int16 else samples)

    def original_inputs(self) -> Any:
        """Return the inputs with their axes in the order in which the user gave them."""
        return transpose_leaves(self.inputs, self.time_first) if self.time_first else self.inputs


def take_targets(targets: Any, rows: list[int] | slice) -> Any:
    """Select some rows of an array, or of any other sequence of targets, which may load each one when it is asked."""
    if targets is None:
        return None
    if isinstance(targets, np.ndarray | Tensor):
        return targets[rows]
    return [targets[row] for row in (range(len(targets))[rows] if isinstance(rows, slice) else rows)]


def _join_targets(parts: Sequence[Batch]) -> Any:
    if all(part.targets is None for part in parts):
        return None
    arrays = [part.targets for part in parts]
    if all(isinstance(array, np.ndarray) for array in arrays) and len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return [target for part in parts for target in ([None] * len(part) if part.targets is None else part.targets)]


def _join_inputs(parts: Sequence[Batch]) -> Tensor:
    tensors = [part.inputs for part in parts]
    if parts[0].sampling_rate and len({tensor.shape[1] for tensor in tensors}) > 1:
        return torch.from_numpy(pad_clips([clip for part in parts for clip in part.clips()]))
    return torch.cat(tensors)


def transpose_leaves(inputs: Any, time_first: Sequence[bool]) -> Any:
    """Swap the first two axes of each leaf whose flag in `time_first` is set."""
    flags = iter(time_first)
    return map_leaves(lambda leaf: leaf.transpose(0, 1) if next(flags) else leaf, inputs)


def index_range(rows: range) -> Tensor:
    """Return a range as a tensor of indices on the CPU."""
    return torch.arange(rows.start, rows.stop, rows.step, device="cpu")


def content_hashes(batch: Batch) -> np.ndarray:
    """Hash each input's bytes, as they were read, to 64 bits. Stored fingerprints depend on these values."""
    if batch.records is not None:
        return np.array(
            [xxhash.xxh3_64_intdigest(text.encode()) for text in batch.records.to_json_rows()], dtype=np.uint64
        )
    if batch.sampling_rate:
        return np.array([xxhash.xxh3_64_intdigest(clip.tobytes()) for clip in batch.clips()], dtype=np.uint64)
    hashes = [0] * len(batch)
    for leaf in leaves(batch.inputs):
        rows = pad_packed_sequence(leaf, batch_first=True)[0] if isinstance(leaf, PackedSequence) else leaf
        if isinstance(rows, Tensor) and rows.shape[:1] == (len(batch),) and rows.numel():
            flat = rows.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
            data = flat.numpy().reshape(len(batch), -1)
            hashes = [xxhash.xxh3_64_intdigest(row.data, seed) for row, seed in zip(data, hashes, strict=True)]
    return np.array(hashes, dtype=np.uint64)


def first_tensor(inputs: Any, origin: str) -> Tensor | PackedSequence:
    """Return the first tensor among the inputs, or raise an error that names `origin` if there is none."""
    first = next((leaf for leaf in leaves(inputs) if isinstance(leaf, Tensor | PackedSequence)), None)
    if first is None or (isinstance(first, Tensor) and first.ndim == 0):
        raise NncovError(f"{origin} gives no batch of tensors or arrays. Give inputs, or (inputs, labels).")
    return first


def count_inputs(inputs: Any, origin: str) -> int:
    """Return the number of inputs in a batch of tensors."""
    first = first_tensor(inputs, origin)
    return int(first.batch_sizes[0]) if isinstance(first, PackedSequence) else len(first)


def time_first_leaves(inputs: Any) -> tuple[bool, ...]:
    """Tell for each leaf whether it is (steps, batch, ...), given that the first tensor is."""
    first = first_tensor(inputs, "The data")
    if not isinstance(first, Tensor) or first.ndim < 2:
        return ()
    # torch's padding masks are (batch, steps) even where the data is not.
    return tuple(
        isinstance(leaf, Tensor) and leaf.dtype != torch.bool and leaf.shape[1:2] == first.shape[1:2]
        for leaf in leaves(inputs)
    )
