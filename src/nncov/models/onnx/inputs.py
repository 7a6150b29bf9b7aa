"""Describes the inputs of an ONNX graph, and fits a batch to the type and shape that each declares."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Feed(NamedTuple):
    """Holds the values of a batch for one input of a graph."""

    values: np.ndarray
    needs_single_runs: bool = False
    """Whether the graph has no batch axis here, so that each row of `values` needs a run of its own."""


@dataclass(frozen=True)
class GraphInput:
    """Describes one input of a graph. A size of None is dynamic."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]
    """It is empty for a scalar, and for an input that declares no shape."""
    is_scalar: bool = False

    @property
    def channels_last(self) -> bool:
        """Whether it takes images as (batch, height, width, channels), as Keras models do."""
        return len(self.shape) == 4 and self.shape[3] in (1, 3, 4) and self.shape[1] not in (1, 3, 4)

    @property
    def channels(self) -> int | None:
        """The number of channels, if it takes images with a fixed number."""
        if len(self.shape) != 4:
            return None
        return self.shape[3] if self.channels_last else self.shape[1]

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The height and width, if it takes images of a fixed size."""
        if len(self.shape) != 4:
            return None
        height, width = self.shape[1:3] if self.channels_last else self.shape[2:]
        return (height, width) if height and width else None

    def make_feed(self, batch: Any) -> Feed:
        """Convert a batch to this input's type and shape. A shape that does not fit is left for onnxruntime to name."""
        if isinstance(batch, Tensor):
            batch = self._to_array(batch)
        values = np.asarray(batch, self.dtype, order="C")
        if not values.ndim:  # One number serves the whole batch.
            return Feed(values.reshape([1] * len(self.shape)))
        if self.is_scalar and values.size == len(values):
            return Feed(values.reshape(-1), needs_single_runs=True)
        if not self.shape or _fits(values.shape[1:], self.shape[1:]):
            return Feed(values)
        if self.shape[0] not in (None, 1) and _fits(values.shape[1:], self.shape):
            return Feed(values, needs_single_runs=True)
        return self._reshape(values)

    def _to_array(self, x: Tensor) -> np.ndarray:
        x = x.detach().cpu()
        if x.dtype == torch.bfloat16:  # NumPy has no such type.
            x = x.float()
        if self.channels_last and x.ndim == 4:
            x = x.movedim(1, -1)
        if self.dtype == np.uint8 and x.is_floating_point():
            x = (x * 255).round().clamp(0, 255)
        return x.numpy()

    def _reshape(self, values: np.ndarray) -> Feed:
        """Split or merge neighbouring axes of each input, which leaves every value beside the same neighbours."""
        shape = values.shape[1:]
        # The runner finds an image's channels by trying each order of the axes, so a wrong order has to fail.
        if values.ndim >= 4 and (values.ndim == len(self.shape) or (shape[0] > 1 and values.ndim > len(self.shape))):
            return Feed(values)
        boundaries = _axis_boundaries(shape)
        sizes = [size or 1 for size in self.shape]
        if None not in self.shape[1:] and math.prod(sizes[1:]) == math.prod(shape):
            declared = _axis_boundaries(sizes[1:])
            if declared <= boundaries or boundaries <= declared:
                return Feed(values.reshape(len(values), *sizes[1:]))
        elif None not in self.shape and math.prod(sizes) == math.prod(shape) and _axis_boundaries(sizes) <= boundaries:
            return Feed(values.reshape(len(values), *sizes), needs_single_runs=True)
        return Feed(values)


def describe_input(onnx: Any, entry: Any) -> GraphInput:
    """Describe an entry of `graph.input`."""
    tensor = entry.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return GraphInput(entry.name, dtype, shape, is_scalar=tensor.HasField("shape") and not shape)


def _fits(shape: Sequence[int], declared: Sequence[int | None]) -> bool:
    if len(shape) != len(declared):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, declared, strict=True))


def _axis_boundaries(shape: Sequence[int]) -> set[int]:
    """Return the running products of a shape. Merging two axes removes one of them, and axes of size 1 add none."""
    return set(itertools.accumulate(shape, operator.mul, initial=1))
