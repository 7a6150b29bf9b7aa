"""Follows the axis of the channels through a forward pass, from each weighted layer to the operations after it.

Shapes alone cannot tell: a ConvNeXt block of 8 channels on an 8x8 image has the same shape before and after it moves
its channels back to the front.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_AXIS_BY_FUNCTION = {"batch_norm": 1, "group_norm": 1, "instance_norm": 1, "embedding": -1}
# `__get__` is what torch reports for the attributes T and mT.
_TRANSPOSITIONS = frozenset(["permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "__get__"])
_CONCATENATIONS = frozenset(["cat", "concat", "concatenate"])
_PRODUCTS = frozenset(["matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "tensordot"])


class FeatureAxisTracker:
    """Remembers the feature axis of each living tensor for which it is known."""

    def __init__(self) -> None:
        self._axes: Any = WeakTensorKeyDictionary()

    def get(self, tensor: Tensor) -> int | None:
        """Return a tensor's feature axis, counted from the front, or None if it is not known."""
        axis: int | None = self._axes.get(tensor)
        return axis

    def set(self, tensor: Tensor, axis: int) -> None:
        """Record a tensor's feature axis. A tensor of two axes needs none, because its features are last."""
        if tensor.ndim > 2 and tensor.layout == torch.strided and not tensor.is_nested:
            self._axes[tensor] = axis % tensor.ndim

    def follow(self, function: str, args: Any, output: Tensor) -> None:
        """Work out the feature axis of a function's output from those of its arguments, if they agree on it."""
        if output.ndim <= 2 or output.is_nested or function in _PRODUCTS:
            return
        if function in _AXIS_BY_FUNCTION:
            self.set(output, _AXIS_BY_FUNCTION[function])
            return
        if function in _CONCATENATIONS and args:
            args = args[0]
        sources = [(value, self._axes[value]) for value in args if isinstance(value, Tensor) and value in self._axes]
        axes = {_find_output_axis(function, source, axis, output) for source, axis in sources}
        if len(axes) == 1 and (axis := axes.pop()) is not None:
            self.set(output, axis)


def _find_output_axis(function: str, source: Tensor, axis: int, output: Tensor) -> int | None:
    """Return where the feature axis of one argument of a function is in its output, or None if that is unclear."""
    width = source.shape[axis]
    if function in _TRANSPOSITIONS:
        # The output is a view, in which the axis keeps its size and its stride.
        layouts = list(zip(output.shape, output.stride(), strict=True))
        layout = (width, source.stride(axis))
        return layouts.index(layout) if layouts.count(layout) == 1 else None
    if output.ndim == source.ndim:
        return axis if output.shape[axis] == width or function in _CONCATENATIONS else None
    # The positions on one side of the features were flattened, split or pooled.
    trailing_shape = source.shape[axis:]
    if axis == source.ndim - 1 and output.shape[-1] == width:
        return output.ndim - 1
    if output.shape[: axis + 1] == source.shape[: axis + 1] and output.ndim > axis + 1:
        # One more leading axis of the same size, as from unsqueeze(0), would make this a guess.
        return None if output.shape[1:] == source.shape else axis
    if output.shape[-len(trailing_shape) :] == trailing_shape:
        return output.ndim - len(trailing_shape)
    return None
