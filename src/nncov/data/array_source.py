"""Serve an array in a file as inputs, with its labels."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nncov.data.batch import Batch, index_range
from nncov.data.formats.registry import ArrayFormat
from nncov.data.items import as_tensor
from nncov.data.label_files import read_label_array
from nncov.data.labels import Labels, labels_from_array
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.stored_array import MAX_INPUT_BYTES, StoredArray
from nncov.errors import NncovError, ResultWarning, format_list

# nncov writes these beside the inputs of findings and subsets, so they are no labels under another name.
_OWN_ARRAYS = ("source", "predicted")


class ArraySource(Source):
    """This source streams the rows of a stored array. `label_origin` names the labels `y` in messages."""

    def __init__(
        self, name: str, x: StoredArray, y: np.ndarray | None, options: ReadOptions, label_origin: str = ""
    ) -> None:
        _check_inputs(x)
        super().__init__(name, x.shape[0])
        self._x = x
        self._labels = Labels(None)
        if y is not None:
            self._labels = labels_from_array(y, x.shape[0], label_origin, options.classes, options.model_classes)
            self.guessed_classes = self._labels.guessed_classes

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        rows = self.clip(rows)
        size = size or default_chunk_size(self._x.row_bytes)
        for chunk, x in zip(chunks(rows, size), self._x.read_rows(chunks(rows, size)), strict=True):
            batch = Batch(as_tensor(x), index_range(chunk))
            yield self._labels.attach(batch, slice(chunk.start, chunk.stop, chunk.step))


def open_array_file(path: Path, array_format: ArrayFormat, options: ReadOptions) -> ArraySource:
    """Open a file of arrays. Its labels come from the file that the user named, from beside it, or from inside it."""
    file = array_format.read(path, options.role)
    label_file = options.labels
    if label_file is None and array_format.find_label_file is not None:
        label_file = array_format.find_label_file(path)
    if label_file is not None:
        return ArraySource(
            str(path), file.inputs, read_label_array(label_file, options.table), options, str(label_file)
        )
    if file.labels is not None:
        return ArraySource(str(path), file.inputs, file.labels.load_labels(), options, file.labels.name)
    source = ArraySource(str(path), file.inputs, None, options)
    unused = [name for name in file.other_names if name not in _OWN_ARRAYS]
    if unused and options.role == "test":
        message = f"{path} is read without labels. If one of {format_list(unused)} holds them, call it 'y'."
        source.warnings.append(ResultWarning("labels-not-found", message))
    return source


def _check_inputs(x: StoredArray) -> None:
    """Raise an error unless the array has a row of numbers, of a sane size, for each input."""
    if x.dtype.kind not in "buif":
        raise NncovError(f"{x.name} holds {x.dtype} values. Inputs must be numbers.")
    if len(x.shape) < 2 and x.shape != (0,):
        raise NncovError(f"{x.name} has shape {x.shape}. Inputs need shape (inputs, features...).")
    if 0 in x.shape:
        raise NncovError(f"{x.name} is empty: its shape is {x.shape}. Give at least one input.")
    if x.row_bytes > MAX_INPUT_BYTES:
        raise NncovError(
            f"One input of {x.name} has shape {x.shape[1:]}, over the limit of "
            f"{MAX_INPUT_BYTES // 2**20} MiB. Check that the first axis counts the inputs."
        )
