"""Tells inputs from labels in what a Dataset or a DataLoader yields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Arity(NamedTuple):
    """How many positional arguments the model takes."""

    least: int = 1
    most: int = 1


def split_item(item: Any, arity: Arity) -> tuple[Any, Any]:
    """The inputs, and the targets or None."""
    if isinstance(item, Mapping):
        key = next((key for key in _LABEL_KEYS if key in item), None)
        return {name: value for name, value in item.items() if name != key}, item[key] if key else None
    if not isinstance(item, tuple | list) or isinstance(item, PackedSequence) or isinstance(item[0], str):
        return item, None
    count = 1
    if isinstance(item[0], Tensor | np.ndarray):
        count = min(arity.least, len(item))
        while count < min(arity.most, len(item)) and not _looks_like_labels(item[count], count == len(item) - 1):
            count += 1
    return item[0] if count == 1 else tuple(item[:count]), item[count] if count < len(item) else None


def as_tensor(array: np.ndarray) -> Tensor:
    """Also for the byte orders, strides and types that torch cannot take or compute with."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int64)
    elif dtype.type is np.longdouble:
        dtype = np.dtype(np.float64)
    return torch.from_numpy(np.require(array, dtype, requirements=["C", "W"]))


def _looks_like_labels(value: Any, last: bool) -> bool:
    if not isinstance(value, Tensor | np.ndarray):
        return last
    if value.ndim < 2 or value.shape[1:] == (1,):
        return last
    floating = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
    return last and floating and value.ndim == 2 and bool((abs(value.sum(1) - 1) < 1e-3).all())
