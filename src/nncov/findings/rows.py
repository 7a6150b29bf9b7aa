"""Selects and joins values that have a row for each input: a tensor, a NumPy array or a list."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.data.tensors import leaves

Rows = Any
"""A tensor or an array with a row for each input, or a list with an item for each."""


def take_rows(values: Rows, rows: Sequence[int]) -> Rows:
    """Return the values at these positions, which may repeat."""
    if isinstance(values, Tensor | np.ndarray):
        return values[list(rows)]
    return [values[row] for row in rows]


def join_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenate at least one part. All are of one type."""
    if isinstance(parts[0], Tensor):
        return torch.cat(list(parts))
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return [item for part in parts for item in part]


def is_matrix(outputs: Rows) -> bool:
    """Return whether the outputs are one row of numbers for each input."""
    return isinstance(outputs, Tensor) and outputs.ndim == 2


def are_finite(outputs: Rows) -> Tensor:
    """Return, for each input, whether its output is free of NaN and infinity."""
    if isinstance(outputs, Tensor):
        return outputs.isfinite().unsqueeze(-1).flatten(1).all(1)
    return torch.tensor([all(map(_is_finite, _values_in(output))) for output in outputs], dtype=torch.bool)


def count_bytes(values: Rows) -> int:
    """Return the size of all the tensors and arrays among the values."""
    return sum(getattr(value, "nbytes", 0) for value in _values_in(values))


def _values_in(tree: Any) -> Iterator[Any]:
    for leaf in leaves(tree):
        if dataclasses.is_dataclass(leaf):
            yield from _values_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        else:
            yield leaf


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "f" or bool(np.isfinite(value).all())
    return not isinstance(value, float | np.floating) or math.isfinite(value)
