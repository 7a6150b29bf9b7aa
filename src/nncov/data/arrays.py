"""A stored array of inputs, with its labels, as a source."""

from collections.abc import Iterator

import numpy as np

from nncov.data.batch import Batch, index_range
from nncov.data.items import as_tensor
from nncov.data.labels import Labels, labels_from_array
from nncov.data.source import ReadOptions, Source, chunks, default_chunk_size
from nncov.data.stored import MAX_INPUT_BYTES, StoredArray
from nncov.errors import NncovError


class ArraySource(Source):
    def __init__(self, name: str, x: StoredArray, y: np.ndarray | None, options: ReadOptions, origin: str) -> None:
        """`origin` says where the labels came from."""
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
        super().__init__(name, x.shape[0])
        self._x = x
        self._labels = Labels(None)
        if y is not None:
            self._labels = labels_from_array(y, x.shape[0], origin, options.classes, options.model_classes)
            self.guessed_classes = self._labels.guessed

    def read(self, rows: range, size: int | None) -> Iterator[Batch]:
        rows, size = self.clipped(rows), size or default_chunk_size(self._x.row_bytes)
        labels, targets = self._labels.values, self._labels.targets
        for part, x in zip(chunks(rows, size), self._x.rows(chunks(rows, size)), strict=True):
            at = slice(part.start, part.stop, part.step)
            yield Batch(
                as_tensor(x),
                index_range(part),
                labels=None if labels is None else labels[at],
                has_other_targets=self._labels.other_targets,
                targets=None if targets is None else targets[at],
            )
