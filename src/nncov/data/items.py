"""Tell inputs from labels in the items that a Dataset or a DataLoader yields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Arity(NamedTuple):
    """This is the range of the number of positional arguments that a model takes."""

    least: int = 1
    most: int = 1


def split_item(item: Any, arity: Arity) -> tuple[Any, Any]:
    """Split an item into its inputs and its targets, which are None if it has none."""
    if isinstance(item, Mapping):
        key = next((key for key in LABEL_KEYS if key in item), None)
        return {name: value for name, value in item.items() if name != key}, item[key] if key else None
    if not isinstance(item, tuple | list) or isinstance(item, PackedSequence) or isinstance(item[0], str):
        return item, None
    # The model's required arguments come first. Optional ones follow, up to what looks like labels.
    count = 1
    if isinstance(item[0], Tensor | np.ndarray):
        count = min(arity.least, len(item))
        while count < min(arity.most, len(item)):
            if count == len(item) - 1 and _looks_like_labels(item[count]):
                break
            count += 1
    inputs = item[0] if count == 1 else tuple(item[:count])
    targets = item[count] if count < len(item) else None
    return inputs, targets


def unzip_samples(item: Any) -> list[Any] | None:
    """Return the samples of a batch that was collated with `zip(*samples)`, or None for any other batch."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        return None
    if not all(isinstance(part, tuple | list) and len(part) == len(item[0]) > 0 for part in item):
        return None
    inputs, targets = item[:2]
    if not all(isinstance(value, Tensor | np.ndarray | Image.Image) for value in inputs):
        return None
    has_dicts = all(isinstance(target, Mapping) for target in targets)
    # A list of numbers beside a tuple of tensors may be the labels of a model with several inputs.
    has_numbers = isinstance(targets, tuple) and all(is_number(target) for target in targets)
    return list(zip(*item, strict=True)) if has_dicts or has_numbers else None


def is_number(value: Any) -> bool:
    """Tell whether a value is one number, of Python, NumPy or torch."""
    return isinstance(value, int | float | np.number) or getattr(value, "ndim", None) == 0


def as_tensor(array: np.ndarray) -> Tensor:
    """Convert an array to a tensor, also if torch cannot take its byte order, strides or type as they are."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:
        dtype = np.dtype(np.int64)
    elif dtype.type is np.longdouble:
        dtype = np.dtype(np.float64)
    return torch.from_numpy(np.require(array, dtype, requirements=["C", "W"]))


def _looks_like_labels(value: Any) -> bool:
    """Tell whether the last part of an item holds one number, or one row of probabilities, for each input."""
    if not isinstance(value, Tensor | np.ndarray):
        return True
    if value.ndim < 2 or value.shape[1:] == (1,):
        return True
    is_float = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
    return is_float and value.ndim == 2 and bool((abs(value.sum(1) - 1) < 1e-3).all())
