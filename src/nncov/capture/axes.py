"""Finds where a layer keeps the inputs of a batch.

Shapes alone cannot tell: a batch of 8 sequences of 8 steps looks the same either way round. So the
same three inputs are run twice, once in another order with one repeated, and each site's two outputs
are compared.
"""

from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from nncov.capture.sites import SiteView

REORDER = [2, 0, 1, 0]


@dataclass(frozen=True)
class Layout:
    axis: int
    folded: bool = False
    """The axis holds several rows per input, as in (batch * steps, features)."""
    batch_inner: bool = False
    """A folded axis is (steps * batch)."""
    unsteady: bool = False
    """Values changed with the order of the batch, or at random."""

    def fits(self, tensor: Tensor, inputs: int) -> bool:
        size = tensor.shape[self.axis] if self.axis < tensor.ndim else 0
        return size > 0 and (size % inputs == 0 if self.folded else size == inputs)


class Unplaced(Enum):
    CONSTANT = "The site has no batch axis, because it does not depend on the input."
    MIXED = "Rows are routed or reordered, so only a batch of one tells whose they are."


def arrange(view: SiteView, layout: Layout | None, inputs: int) -> Tensor:
    """As (inputs, positions..., neurons). A batch of one needs no layout: all other axes are positions."""
    tensor = view.tensor
    feature = view.feature_axis % tensor.ndim
    moved = tensor.movedim(feature, -1)
    if layout is None:
        return moved[None]
    axis = layout.axis - (layout.axis > feature)
    if layout.folded:
        moved = moved.unflatten(axis, (-1, inputs) if layout.batch_inner else (inputs, -1))
        axis += layout.batch_inner
    return moved.movedim(axis, 0)


def by_shape(view: SiteView, inputs: int, first_wins: bool) -> Layout | None:
    """For a site that the comparison did not reach."""
    if view.batch_axis is not None and view.tensor.shape[view.batch_axis] == inputs:
        return Layout(view.batch_axis)
    axes = [axis for axis in _position_axes(view) if view.tensor.shape[axis] == inputs]
    if first_wins and not axes:
        return Layout(0, folded=True) if 0 in _position_axes(view) else None
    return Layout(axes[0]) if len(axes) == 1 or (axes and first_wins) else None


def by_comparison(three: SiteView, four: SiteView) -> Layout | Unplaced:
    """From a site's output for inputs (a, b, c) and for (c, a, b, a)."""
    first, second = three.tensor, four.tensor
    if first.ndim != second.ndim or not first.numel():
        return Unplaced.MIXED
    differing = [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]
    if not differing:
        return Unplaced.CONSTANT if close(first, second) else Unplaced.MIXED
    axis = differing[0]
    if len(differing) > 1 or axis not in _position_axes(three) or first.shape[axis] * 4 != second.shape[axis] * 3:
        return Unplaced.MIXED
    folded = first.shape[axis] > 3
    for layout in [Layout(axis, True), Layout(axis, True, True)] if folded else [Layout(axis)]:
        before, after = arrange(three, layout, 3), arrange(four, layout, 4)
        if close(before[REORDER], after):
            return layout
    if folded or all(any(close(row, other) for other in before) for row in after):
        return Unplaced.MIXED
    return Layout(axis, unsteady=True)


def close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.numel():
        return False
    tolerance = max(1e-3, 16 * torch.finfo(first.dtype).eps)
    if not (difference := largest(first.float() - second.float())).isfinite():
        first, second = (x.float().nan_to_num(0, 0, 0) for x in (first, second))
        difference = largest(first - second)
    return bool(difference <= tolerance * largest(first.float()))


def largest(x: Tensor) -> Tensor:
    """The largest magnitude, found without a copy."""
    return torch.maximum(x.amax(), -x.amin())


def _position_axes(view: SiteView) -> list[int]:
    return [axis for axis in range(view.tensor.ndim) if axis != view.feature_axis % view.tensor.ndim]
