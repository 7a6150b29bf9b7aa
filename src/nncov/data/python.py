"""Tensors, arrays, Datasets and iterables of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

from nncov.data.batch import Batch, count_inputs, first_tensor, index_range, time_first_leaves, transposed
from nncov.data.images import is_grey, to_pixels
from nncov.data.items import as_tensor, split_item
from nncov.data.labels import Labels, labels_from_array
from nncov.data.records import Records
from nncov.data.sheets import Sheet, frame_sheet
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.tabular import SheetSource
from nncov.data.tensors import leaves, map_leaves, tensors_in
from nncov.errors import NncovError, describe_error

CHUNK_SAMPLES = 64
_COUNTERS = ("id", "idx", "index")
_ARRAYS = (Tensor, np.ndarray)


def python_source(data: Any, name: str, options: ReadOptions) -> Source:
    x, y = data if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str) else (data, None)
    if hasattr(x, "iloc") and (x.ndim == 2 or _is_texts(list(x))):
        sheet = frame_sheet(x if x.ndim == 2 else x.to_frame("text"), name)
        sheet.is_plain = x.ndim == 1
        return SheetSource(sheet, options, None if y is None else np.array(list(y)))
    if _is_texts(x):
        sheet = Sheet(name, {"text": list(map(str, x))}, list(range(1, len(x) + 1)), is_plain=True)
        return SheetSource(sheet, options, None if y is None else np.array(list(y)))
    if isinstance(data, (*_ARRAYS, Mapping, PackedSequence)) or (isinstance(data, tuple) and _is_one_item(data)):
        return WholeSource(data, name, options)
    if isinstance(data, IterableDataset):
        return StreamSource(data, name, options, samples=True)
    if isinstance(data, list | tuple):
        samples = bool(data) and _is_sample(data[0])
        return DatasetSource(data, name, options) if samples else StreamSource(data, name, options)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return DatasetSource(data, name, options)
    if isinstance(data, Iterable):
        return StreamSource(data, name, options)
    raise NncovError(f"{name} is a {type(data).__name__}. Give a path, an array, a Dataset or an iterable of batches.")


class PythonSource(Source):
    def __init__(self, name: str, length: int | None, options: ReadOptions) -> None:
        super().__init__(name, length)
        self._options = options
        self._batch_axis = options.batch_axis

    def _batch(self, inputs: Any, targets: Any, start: int) -> Batch:
        if isinstance(inputs, Mapping) and not tensors_in([v for k, v in inputs.items() if k not in _COUNTERS]):
            columns = {key: list(values) for key, values in inputs.items() if _is_texts(values)}
            chosen = [columns[key] for key in self._options.text or columns if key in columns]
            inputs = chosen[0] if len(chosen) == 1 else inputs
        if _is_texts(inputs):
            stand_in = self._batch(torch.empty(len(inputs), 0, device="cpu"), targets, start)
            made = Batch.of_records(Records.of_texts(inputs), stand_in.indices)
            return replace(stand_in, inputs=None, names=made.names, records=made.records)
        made_for_model = not isinstance(inputs, np.ndarray)
        inputs = map_leaves(lambda leaf: as_tensor(leaf) if _is_numeric_array(leaf) else leaf, inputs)
        first = first_tensor(inputs, self.name)
        if isinstance(targets, Tensor):
            targets = (targets.float() if targets.is_floating_point() else targets).detach().cpu().numpy()
        elif isinstance(targets, list | tuple) and all(np.isscalar(target) for target in targets):
            targets = np.asarray(targets)
        if self._batch_axis is None and isinstance(first, Tensor) and isinstance(targets, np.ndarray):
            second = targets.ndim == 1 and len(first) != len(targets) and first.shape[1:2] == targets.shape
            self._batch_axis = int(second and first.ndim <= 3)
        flags = time_first_leaves(inputs) if self._batch_axis == 1 else ()
        inputs = transposed(inputs, flags) if flags else inputs
        count = count_inputs(inputs, self.name)
        labels = self._labels(targets, count)
        at = index_range(range(start, start + count))
        return Batch(inputs, at, labels.values, None, labels.other_targets, made_for_model, None, flags, labels.targets)

    def _labels(self, targets: Any, count: int) -> Labels:
        if not isinstance(targets, np.ndarray) or not count:
            return Labels(None, other_targets=targets is not None)
        if targets.ndim > 1 and len(targets) != count:
            return Labels(None, other_targets=True)
        options = self._options
        labels = labels_from_array(targets, count, self.name, options.classes, options.model_classes)
        if labels.guessed:  # One batch does not show all the names.
            raise NncovError(f"{self.name} has class names for labels. Give their order with classes=.")
        return labels

    def _collated(self, samples: list[Any], rows: list[int]) -> Iterator[Batch]:
        """Neighbours of one shape share a batch, so that sequences need no padding."""
        items = [map_leaves(self._decoded, sample) for sample in samples]
        done = 0
        for _, group in itertools.groupby(items, lambda item: [np.shape(leaf) for leaf in leaves(item)]):
            alike = list(group)
            try:
                item = default_collate(alike)
            except (TypeError, RuntimeError) as error:
                raise NncovError(
                    f"Cannot batch the samples of {self.name}: {describe_error(error)}. Pass a DataLoader."
                ) from error
            self._batch_axis = 0
            batch = self._batch(*split_item(item, self._options.arity), 0)
            yield replace(batch, indices=torch.tensor(rows[done : done + len(alike)]))
            done += len(alike)

    def _decoded(self, leaf: Any) -> Any:
        if isinstance(leaf, Image.Image):
            leaf = to_pixels(leaf, self._options.colours or (1 if is_grey(leaf) else 3), self._options.resize)
        return as_tensor(leaf) if _is_numeric_array(leaf) else leaf


class WholeSource(PythonSource):
    """One array, or one tuple or dict of arrays, that holds all the inputs."""

    def __init__(self, data: Any, name: str, options: ReadOptions) -> None:
        super().__init__(name, None, options)
        self._inputs, targets = split_item(data, options.arity)
        # A lone array may be a memory map, which is converted a chunk at a time.
        self._lazy = isinstance(self._inputs, np.ndarray) and self._inputs.ndim > 0 and options.batch_axis != 1
        if self._lazy and not _is_numeric_array(self._inputs):
            raise NncovError(f"{name} holds {self._inputs.dtype} values. Inputs must be numbers.")
        stand_in = torch.empty(len(self._inputs), 0, device="cpu") if self._lazy else self._inputs
        self._whole = self._batch(stand_in, targets, 0)
        self.length = self.estimate = len(self._whole)

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        total = sum(leaf.nbytes for leaf in leaves(self._inputs) if isinstance(leaf, _ARRAYS))
        for part in chunks(self.clipped(rows), size or default_chunk_size(total // max(1, len(self._whole)))):
            at = slice(part.start, part.stop, part.step)
            batch = self._whole.take(at)
            yield (replace(batch, inputs=as_tensor(self._inputs[at]), made_for_model=False) if self._lazy else batch)


class DatasetSource(PythonSource):
    def __init__(self, dataset: Any, name: str, options: ReadOptions) -> None:
        super().__init__(name, len(dataset), options)
        self._dataset = dataset

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        for part in chunks(self.clipped(rows), size or CHUNK_SAMPLES):
            yield from self._collated(list(_guarded((self._dataset[row] for row in part), self.name)), list(part))


class StreamSource(PythonSource):
    """Read once, from start to end."""

    def __init__(self, items: Iterable[Any], name: str, options: ReadOptions, samples: bool = False) -> None:
        super().__init__(name, None, options)
        self._items, self._samples = items, samples
        if isinstance(items, DataLoader) and not isinstance(items.dataset, IterableDataset):
            sampler: Any = items.sampler
            self.estimate = len(sampler) if hasattr(sampler, "__len__") else None
            self.shuffled = "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False) is True

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        seen, items = 0, _guarded(self._items, self.name)
        while seen < rows.stop:
            some = list(itertools.islice(items, min(size or CHUNK_SAMPLES, rows.stop - seen) if self._samples else 1))
            if not some:
                break
            if self._samples:
                wanted = [row for row in range(seen, seen + len(some)) if row in rows]
                yield from self._collated([some[row - seen] for row in wanted], wanted)
                seen += len(some)
                continue
            batch = self._batch(*split_item(some[0], self._options.arity), seen)
            wanted = [row for row in range(len(batch)) if seen + row in rows]
            seen += len(batch)
            if wanted:
                yield batch if len(wanted) == len(batch) else batch.take(wanted)
        self.length = seen


def _guarded(items: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        yield from items
    except NncovError:
        raise
    except Exception as error:
        raise NncovError(
            f"Reading {name} failed: {type(error).__name__}: {describe_error(error)}. Check its code."
        ) from error


def _is_texts(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and all(isinstance(item, str) for item in value)


def _is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "buif"


def _is_one_item(data: tuple[Any, ...]) -> bool:
    """(x, y) or ((a, b), y), as opposed to a tuple of batches."""
    nested = [isinstance(part, tuple | list | Mapping) and not _is_sample(part) for part in data]
    return 0 < len(data) <= 8 and not (len(data) > 1 and all(nested))


def _is_sample(item: Any) -> bool:
    """A batch has no picture and no bare number in it."""
    return any(
        isinstance(leaf, Image.Image | int | float | np.number) or getattr(leaf, "ndim", None) == 0
        for leaf in (item if isinstance(item, tuple | list) else leaves(item))
    )
