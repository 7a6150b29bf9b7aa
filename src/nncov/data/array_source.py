"""Serve an array in a file as inputs, with its labels."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nncov.data.batch import Batch, index_range
from nncov.data.formats.npy import is_npy, read_npy
from nncov.data.formats.registry import ArrayFormat
from nncov.data.items import as_tensor
from nncov.data.label_files import read_separate_labels
from nncov.data.labels import LabelKind, Labels, read_labels
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.stored_array import MAX_INPUT_BYTES, StoredArray
from nncov.data.targets import keep_targets
from nncov.errors import NncovError, ResultWarning, format_list
from nncov.io.files import first_bytes

# nncov writes these beside the inputs of findings and subsets, so they are no labels under another name.
_OWN_ARRAYS = ("source", "predicted")


class ArraySource(Source):
    """This source streams the rows of a stored array."""

    def __init__(self, name: str, x: StoredArray) -> None:
        _check_inputs(x)
        super().__init__(name, x.shape[0])
        self._x = x
        self._masks: StoredArray | None = None

    def stream_masks(self, masks: StoredArray) -> None:
        """Read these targets beside the inputs, since they are as large, instead of loading them whole."""
        if masks.shape[0] != self.length:
            raise NncovError(
                f"{masks.name} has {masks.shape[0]:,} labels for {self.length:,} inputs. Give one label per input."
            )
        self._masks = masks
        self.labels = Labels(None, origin=masks.name, has_other_targets=True)

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        rows = self.clip(rows)
        size = size or default_chunk_size(self._x.row_bytes)
        masks = None if self._masks is None else self._masks.read_rows(chunks(rows, size))
        for chunk, x in zip(chunks(rows, size), self._x.read_rows(chunks(rows, size)), strict=True):
            batch = Batch(as_tensor(x), index_range(chunk))
            batch = self.labels.attach(batch, slice(chunk.start, chunk.stop, chunk.step))
            yield batch if masks is None else replace(batch, targets=next(masks))


def open_array_file(path: Path, array_format: ArrayFormat, options: ReadOptions) -> ArraySource:
    """Open a file of arrays. Its labels come from the file that the user named, from beside it, or from inside it."""
    file = array_format.read(path, "train" if options.role == "train" else "test")
    source = ArraySource(str(path), file.inputs)
    inputs = file.inputs.shape[0]
    if options.labels is None and array_format.find_label_file is not None:
        options = replace(options, labels=array_format.find_label_file(path))
    masks = _find_masks(file.labels, options.labels)
    if masks is not None:
        source.stream_masks(masks)
        return source
    if options.labels is not None:
        source.labels = read_separate_labels(options, inputs, str(path))
        return source
    if file.labels is not None and options.keeps_targets:
        source.labels = keep_targets(file.labels.load_labels(), inputs, file.labels.name)
        return source
    if file.labels is not None:
        source.labels = read_labels(file.labels.load_labels(), inputs, file.labels.name, options.is_classifier)
        if "source" in file.other_names and source.labels.kind is LabelKind.NUMBERS:
            source.labels.kind = LabelKind.INDICES  # nncov wrote this file.
        return source
    unused = [name for name in file.other_names if name not in _OWN_ARRAYS]
    if unused and options.role == "test":
        message = f"{path} is read without labels. If one of {format_list(unused)} holds them, call it 'y'."
        source.warnings.append(ResultWarning("labels-not-found", message))
    return source


def _find_masks(inside: StoredArray | None, separate: object) -> StoredArray | None:
    """Return the labels in the data's own file, or in the separate .npy file, if they have a map for each input."""
    labels = inside if separate is None else None
    if isinstance(separate, Path) and is_npy(first_bytes(separate)):
        labels = read_npy(separate, "test").inputs
    is_maps = labels is not None and labels.dtype.kind in "buif" and sum(side > 1 for side in labels.shape[1:]) > 1
    return labels if is_maps else None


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
