"""Turns mutants and stored findings into batches that the model is fed in the same way as its data."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nncov.data.batch import Batch, index_range
from nncov.data.items import as_tensor
from nncov.data.ragged import is_ragged
from nncov.data.waveforms import pad_clips


def make_batches(template: Batch, values: Any) -> Iterator[Batch]:
    """Yield the inputs in order, in batches that are like `template`. Their indices are positions in `values`.

    `values` is a tensor, an array, an array of JSON texts, or a ragged array. Clips of a ragged array are padded.
    Images never are, so a new batch starts wherever their size changes.
    """
    if not is_ragged(values):
        yield _make_batch(template, values, 0)
        return
    if template.sampling_rate:
        yield _make_batch(template, pad_clips(list(values)), 0)
        return
    start = 0
    for _, images in itertools.groupby(values, key=np.shape):
        batch = _make_batch(template, np.stack(list(images)), start)
        yield batch
        start += len(batch)


def _make_batch(template: Batch, values: Any, start: int) -> Batch:
    indices = index_range(range(start, start + len(values)))
    batch = replace(template, indices=indices, labels=None, names=None, targets=None, image_sizes=None)
    if batch.records is not None:
        return replace(batch, inputs=None, records=batch.records.with_json_rows(values))
    return replace(batch, inputs=values if isinstance(values, torch.Tensor) else as_tensor(values))
