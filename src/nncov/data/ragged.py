"""Holds inputs of different shapes as an array of objects, which is indexed like a tensor, and stores them flat."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def ragged_array(items: Sequence[Any]) -> np.ndarray:
    """Return a one-dimensional array whose elements are the items. NumPy would stack items of one shape."""
    array = np.empty(len(items), object)
    for position, item in enumerate(items):
        array[position] = item
    return array


def is_ragged(values: Any) -> bool:
    """Return whether `ragged_array` made these values of arrays. An array of texts is not ragged."""
    return isinstance(values, np.ndarray) and values.dtype == object and isinstance(next(values.flat, None), np.ndarray)


def pack_inputs(x: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays under which an .npz file holds these inputs."""
    if not is_ragged(x):
        return {"x": x}
    values = np.concatenate([item.ravel() for item in x])
    return {"x_values": values, "x_shapes": np.array([item.shape for item in x], np.int64)}


def unpack_inputs(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Undo `pack_inputs`."""
    if "x_shapes" not in arrays:
        return arrays["x"]
    shapes = arrays["x_shapes"].tolist()
    parts = np.split(arrays["x_values"], np.cumsum([math.prod(shape) for shape in shapes], dtype=np.int64))
    return ragged_array([part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)])
