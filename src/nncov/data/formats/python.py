"""Read data that is given as Python objects: tensors, arrays, DataFrames, texts, Datasets and loaders."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset

from nncov.data.annotations import has_boxes, pair_with_objects
from nncov.data.batch import Batch
from nncov.data.items import as_tensor, is_number, split_item, unzip_samples
from nncov.data.labels import Labels
from nncov.data.prompts import table_of_prompts
from nncov.data.python_source import PythonSource, is_numeric_array, is_texts, make_placeholder
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.table import DataTable, table_from_frame, table_from_texts
from nncov.data.table_source import TableSource
from nncov.data.tagged_table import table_of_sentences
from nncov.data.tensors import leaves
from nncov.errors import NncovError, describe_error

CHUNK_SAMPLES = 64
# A longer tuple is taken for a sequence of samples or batches, not for the arguments of one call.
_MAX_ITEM_PARTS = 8


def open_python_data(data: Any, name: str, options: ReadOptions) -> Source:
    """Choose the source for a Python object. `name` is what messages call it."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str)
    x, y = data if is_pair else (data, None)
    table = _to_table(x, name)
    if table is None and options.task == "generation":
        table = table_of_prompts(x, name)
    if table is None and options.task == "tokens":
        table = table_of_sentences(x, name)
    if table is not None:
        if options.labels is None and y is not None:
            options = replace(options, labels=list(y) if isinstance(y, Iterator) else y)
        return TableSource(table, options)
    samples = pair_with_objects(x, y if options.labels is None else options.labels, name)
    if samples is not None:
        return DatasetSource(samples, name, replace(options, labels=None))
    if options.takes_audio and _is_clip_list(x):
        if options.labels is None and y is not None:
            options = replace(options, labels=y)
        source: PythonSource = DatasetSource(x, name, options)
    else:
        source = _choose_source(data, name, options)
    if options.labels is not None:
        source.use_separate_labels()
    return source


def _choose_source(data: Any, name: str, options: ReadOptions) -> PythonSource:
    """Choose the source for an object that is no table."""
    if isinstance(data, Tensor | np.ndarray | Mapping | PackedSequence) or _is_one_item(data):
        return InMemorySource(data, name, options)
    if isinstance(data, IterableDataset):
        return IterableSource(data, name, options, yields_samples=True)
    if isinstance(data, list | tuple):
        is_one_image = bool(data) and options.task == "detection" and getattr(data[0], "ndim", None) == 3
        if is_one_image or (data and _is_sample(data[0])):
            return DatasetSource(data, name, options)
        return IterableSource(data, name, options)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return DatasetSource(data, name, options)
    if isinstance(data, Iterable):
        return IterableSource(data, name, options)
    raise NncovError(f"{name} is a {type(data).__name__}. Give a path, an array, a Dataset or an iterable of batches.")


class InMemorySource(PythonSource):
    """This source slices one array, or one tuple or dict of arrays, that holds all the inputs."""

    def __init__(self, data: Any, name: str, options: ReadOptions) -> None:
        super().__init__(name, None, options)
        self._inputs, targets = split_item(self._name_mask(data), options.arity)
        # A single array may be a memory map, so it is converted one chunk at a time.
        self._is_lazy = isinstance(self._inputs, np.ndarray) and self._inputs.ndim > 0 and options.batch_axis != 1
        if self._is_lazy and not is_numeric_array(self._inputs):
            raise NncovError(f"{name} holds {self._inputs.dtype} values. Inputs must be numbers.")
        inputs = make_placeholder(len(self._inputs)) if self._is_lazy else self._inputs
        self._full_batch = self._make_batch(inputs, targets, 0)
        self.length = len(self._full_batch)
        self.estimate = self.length

    def _note_labels(self, labels: Labels) -> Labels:
        self.labels = labels
        return labels

    def _read(self, rows: range, size: int | None) -> Iterator[Batch]:
        total_bytes = sum(leaf.nbytes for leaf in leaves(self._inputs) if isinstance(leaf, Tensor | np.ndarray))
        size = size or default_chunk_size(total_bytes // max(1, len(self._full_batch)))
        for chunk in chunks(self.clip(rows), size):
            selection = slice(chunk.start, chunk.stop, chunk.step)
            batch = self._full_batch.take(selection)
            if self._is_lazy:
                batch = replace(batch, inputs=as_tensor(self._inputs[selection]), made_for_model=False)
            yield batch


class DatasetSource(PythonSource):
    """This source fetches samples by index, from a Dataset or a list."""

    def __init__(self, dataset: Any, name: str, options: ReadOptions) -> None:
        super().__init__(name, len(dataset), options)
        self._dataset = dataset
        self._inspect(dataset)

    def _read(self, rows: range, size: int | None) -> Iterator[Batch]:
        for chunk in chunks(self.clip(rows), size or CHUNK_SAMPLES):
            samples = _report_user_errors((self._dataset[row] for row in chunk), self.name)
            yield from self._collate(list(samples), list(chunk))


class IterableSource(PythonSource):
    """This source reads batches, or single samples, from start to end. Its length is known only afterwards."""

    def __init__(self, items: Iterable[Any], name: str, options: ReadOptions, yields_samples: bool = False) -> None:
        super().__init__(name, None, options)
        self._items = items
        self._yields_samples = yields_samples
        if isinstance(items, DataLoader) and not isinstance(items.dataset, IterableDataset):
            sampler: Any = items.sampler
            self.estimate = len(sampler) if hasattr(sampler, "__len__") else None
            self.shuffled = "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False) is True
            self._inspect(items)

    def _read(self, rows: range, size: int | None) -> Iterator[Batch]:
        items = _report_user_errors(self._items, self.name)
        if self._yields_samples:
            return self._read_samples(items, rows, size or CHUNK_SAMPLES)
        return self._read_batches(items, rows)

    def _read_samples(self, items: Iterator[Any], rows: range, size: int) -> Iterator[Batch]:
        seen = 0
        while samples := list(itertools.islice(items, min(size, rows.stop - seen))):
            wanted = [row for row in range(seen, seen + len(samples)) if row in rows]
            yield from self._collate([samples[row - seen] for row in wanted], wanted)
            seen += len(samples)
        self.length = seen

    def _read_batches(self, items: Iterator[Any], rows: range) -> Iterator[Batch]:
        seen = 0
        for item in items:
            samples = unzip_samples(item)
            if samples is None and isinstance(item, tuple | list) and len(item) == 2:
                samples = pair_with_objects(item[0], item[1], self.name)
            if samples is None:
                inputs, targets = split_item(self._name_mask(item), self._options.arity)
                batch = self._make_batch(inputs, targets, seen)
                wanted = [position for position in range(len(batch)) if seen + position in rows]
                seen += len(batch)
                if wanted:
                    yield batch if len(wanted) == len(batch) else batch.take(wanted)
            else:
                wanted = [row for row in range(seen, seen + len(samples)) if row in rows]
                yield from self._collate([samples[row - seen] for row in wanted], wanted)
                seen += len(samples)
            if seen >= rows.stop:
                break
        self.length = seen


def _to_table(x: Any, name: str) -> DataTable | None:
    """Make a table of a DataFrame, or of a Series or list of texts. Return None for anything else."""
    if hasattr(x, "iloc"):
        if x.ndim == 2:
            return table_from_frame(x, name)
        x = list(x)
    return table_from_texts(x, name, range(1, len(x) + 1)) if is_texts(x) else None


def _report_user_errors(items: Iterable[Any], name: str) -> Iterator[Any]:
    """Yield the items, and turn an error in the user's code into one that names the data."""
    try:
        yield from items
    except NncovError:
        raise
    except Exception as error:
        raise NncovError(
            f"Reading {name} failed: {type(error).__name__}: {describe_error(error)}. Check its code."
        ) from error


def _is_one_item(data: Any) -> bool:
    """Tell a tuple such as (x, y) or ((a, b), y) from a tuple of batches."""
    if not isinstance(data, tuple) or not 0 < len(data) <= _MAX_ITEM_PARTS:
        return False
    all_are_batches = all(isinstance(part, tuple | list | Mapping) and not _is_sample(part) for part in data)
    return len(data) == 1 or not all_are_batches


def _is_clip_list(data: Any) -> bool:
    """Tell whether this is a list of waveforms, each perhaps with its label. A batch of them would have two axes."""
    if not isinstance(data, list) or not data:
        return False
    first = data[0][0] if isinstance(data[0], tuple | list) and data[0] else data[0]
    return isinstance(first, Tensor | np.ndarray) and first.ndim == 1


def _is_sample(item: Any) -> bool:
    """Tell a sample from a batch. Only a sample holds a PIL image, a single number, or one image's boxes or mask."""
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], str):
        return True  # A batch has a list of texts for its labels.
    parts = item if isinstance(item, tuple | list) else list(leaves(item))
    shapes = [tuple(getattr(part, "shape", ())) for part in parts]
    if (
        len(shapes) == 2
        and len(shapes[1]) == 2
        and shapes[1][0] > 3
        and shapes[0] in ((1, *shapes[1]), (3, *shapes[1]))
    ):
        return True
    return any(isinstance(part, Image.Image) or is_number(part) or has_boxes(part) for part in parts)
