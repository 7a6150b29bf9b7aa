"""Finds, by trial passes, which layers a model runs and which axis of each holds the batch.

Shapes alone cannot tell: a batch of 8 sequences of 8 steps looks the same either way round. So three inputs are
run as (a, b, c) and again as (c, a, b, a). A layer's batch axis is the one that grows from three to four, and along
which the values move as the inputs did.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.layer_output import LayerKey, LayerListener, LayerOutput, LayerTensor
from nncov.data.batch import Batch
from nncov.errors import NncovError, option
from nncov.models.placement import OutOfMemory

PROBE_ROWS = 3
"""The probe compares this many different inputs, if there are that many."""

_FIRST_ORDER = [0, 1, 2]
_SECOND_ORDER = [2, 0, 1, 0]

TracedForward = Callable[[Batch, LayerListener], Any]
"""Runs a batch through the model, and reports its layers to the listener."""


@dataclass(frozen=True)
class BatchAxis:
    """Says where a layer's output keeps the inputs of a batch."""

    axis: int
    folded: bool = False
    """The axis holds several rows for each input, as in (batch * steps, features)."""
    steps_first: bool = False
    """The folded axis is (steps * batch), not (batch * steps)."""
    unstable: bool = False
    """The values changed with the order of the batch, or at random."""

    def fits(self, tensor: Tensor, batch_size: int) -> bool:
        """Return whether this axis of the tensor can hold a batch of this size."""
        if self.axis >= tensor.ndim or not tensor.shape[self.axis]:
            return False
        if self.folded:
            return tensor.shape[self.axis] % batch_size == 0
        return tensor.shape[self.axis] == batch_size


class NoBatchAxis(Enum):
    """Gives the reason why a layer has no batch axis."""

    CONSTANT = "The layer does not depend on the input."
    MIXED = "Rows are routed or reordered, so only a batch of one shows which input they belong to."


@dataclass
class ShapeProbe:
    """Holds what the trial passes showed."""

    sizes: dict[LayerKey, tuple[int, int]]
    """For each layer in running order, its channels or units, and the number of all its values for one input."""
    layouts: dict[LayerKey, BatchAxis | NoBatchAxis] = field(default_factory=dict)
    """For each layer that ran in both passes, its batch axis or the reason why it has none."""
    compared: bool = True
    """False for a model that refuses other batch sizes, which has no `layouts`."""

    @property
    def keys(self) -> list[LayerKey]:
        """The layers that ran, in running order."""
        return list(self.sizes)

    @property
    def largest_output(self) -> int:
        """The most values that any layer returns for one input."""
        return max([1, *(value_count for _, value_count in self.sizes.values())])


def probe_shapes(forward: TracedForward, batch: Batch, may_compare: bool = True) -> ShapeProbe:
    """Run the trial passes on inputs from `batch`. Without `may_compare`, the batch is only run as it is."""
    if not may_compare:
        return _probe_sizes_only(forward, batch)
    rows = [0, len(batch) // 2, len(batch) - 1]

    def record(order: list[int]) -> _TrialPass:
        trial = _TrialPass(len(order), keep_outputs=True)
        forward(batch.take([rows[position] for position in order]), trial)
        return trial

    trials = []
    try:
        trials = [record(_FIRST_ORDER), record(_SECOND_ORDER)]
    except OutOfMemory:
        batch = batch.take([0])
    except NncovError:
        pass  # The model may take only one batch size. Any other error comes back in the pass below.
    if not trials:  # This runs outside the handlers, whose errors hold on to the failed pass's tensors.
        return _probe_sizes_only(forward, batch)

    first, second = trials
    layouts = {
        key: _compare_passes(output, second.outputs[key])
        for key, output in first.outputs.items()
        if key in second.outputs
    }
    constant_layers = [key for key, layout in layouts.items() if layout is NoBatchAxis.CONSTANT]
    if constant_layers:
        # A layer that only b or c is routed to looks constant too, until they are absent.
        only_a = record([0, 0]).outputs
        for key in constant_layers:
            if key not in only_a or not _are_close(first.outputs[key].tensor, only_a[key].tensor):
                layouts[key] = NoBatchAxis.MIXED
    for key, layout in layouts.items():
        _check_declared_axis(key[1], first.outputs[key], layout)
    return ShapeProbe(first.sizes, layouts)


def to_batch_first(values: LayerTensor, batch_axis: BatchAxis | None, batch_size: int) -> Tensor:
    """Return a view as (inputs, positions..., neurons). A batch of one needs no axis: all others are positions."""
    feature_axis = values.feature_axis % values.tensor.ndim
    tensor = values.tensor.movedim(feature_axis, -1)
    if batch_axis is None:
        return tensor[None]
    axis = batch_axis.axis
    if axis > feature_axis:
        axis -= 1
    if batch_axis.steps_first:
        tensor = tensor.unflatten(axis, (-1, batch_size))
        axis += 1
    elif batch_axis.folded:
        tensor = tensor.unflatten(axis, (batch_size, -1))
    return tensor.movedim(axis, 0)


def guess_batch_axis(values: LayerTensor, batch_size: int, prefer_first: bool) -> BatchAxis | None:
    """Guess from its shape the batch axis of a layer that the trial passes did not compare.

    If no single axis has the batch's size, the answer is None, unless `prefer_first` allows the first that could fit.
    """
    shape = values.tensor.shape
    if values.batch_axis is not None and shape[values.batch_axis] == batch_size:
        return BatchAxis(values.batch_axis)
    candidates = values.non_feature_axes()
    matching = [axis for axis in candidates if shape[axis] == batch_size]
    if len(matching) == 1 or (matching and prefer_first):
        return BatchAxis(matching[0])
    if prefer_first and 0 in candidates:
        return BatchAxis(0, folded=True)
    return None


class _TrialPass:
    """Listens to one pass, and keeps each layer's size and, if asked, a copy of its output."""

    def __init__(self, batch_size: int, keep_outputs: bool) -> None:
        self.outputs: dict[LayerKey, LayerTensor] = {}
        self.sizes: dict[LayerKey, tuple[int, int]] = {}
        self._batch_size = batch_size
        self._keep_outputs = keep_outputs

    def on_module_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pass

    def on_layer_output(self, layer: LayerOutput) -> None:
        tensor = layer.output.tensor
        self.sizes[layer.key] = (tensor.shape[layer.output.feature_axis], tensor.numel() // self._batch_size)
        if self._keep_outputs:
            self.outputs[layer.key] = replace(layer.output, tensor=tensor.detach().clone())


def _probe_sizes_only(forward: TracedForward, batch: Batch) -> ShapeProbe:
    trial = _TrialPass(len(batch), keep_outputs=False)
    forward(batch, trial)
    return ShapeProbe(trial.sizes, compared=False)


def _compare_passes(of_three: LayerTensor, of_four: LayerTensor) -> BatchAxis | NoBatchAxis:
    """Find a layer's batch axis from its outputs for the inputs (a, b, c) and (c, a, b, a)."""
    first = of_three.tensor
    second = of_four.tensor
    if first.ndim != second.ndim or not first.numel():
        return NoBatchAxis.MIXED
    changed_axes = [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]
    if not changed_axes:
        return NoBatchAxis.CONSTANT if _are_close(first, second) else NoBatchAxis.MIXED
    axis = changed_axes[0]
    grew_with_batch = first.shape[axis] * 4 == second.shape[axis] * 3
    if len(changed_axes) > 1 or axis not in of_three.non_feature_axes() or not grew_with_batch:
        return NoBatchAxis.MIXED

    if first.shape[axis] > 3:
        for folding in (BatchAxis(axis, folded=True), BatchAxis(axis, folded=True, steps_first=True)):
            if _are_close(to_batch_first(of_three, folding, 3)[_SECOND_ORDER], to_batch_first(of_four, folding, 4)):
                return folding
        return NoBatchAxis.MIXED

    first_rows = to_batch_first(of_three, BatchAxis(axis), 3)
    second_rows = to_batch_first(of_four, BatchAxis(axis), 4)
    if _are_close(first_rows[_SECOND_ORDER], second_rows):
        return BatchAxis(axis)
    only_reordered = all(any(_are_close(row, other) for other in first_rows) for row in second_rows)
    return NoBatchAxis.MIXED if only_reordered else BatchAxis(axis, unstable=True)


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors differ only by rounding. Values that are not finite count as zero."""
    if first.shape != second.shape or not first.numel():
        return False
    tolerance = max(1e-3, 16 * torch.finfo(first.dtype).eps)
    difference = _largest_magnitude(first.float() - second.float())
    if not difference.isfinite():
        first = first.float().nan_to_num(0, 0, 0)
        difference = _largest_magnitude(first - second.float().nan_to_num(0, 0, 0))
    return bool(difference <= tolerance * _largest_magnitude(first.float()))


def _largest_magnitude(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(), -x.amin())  # abs() would make a copy.


def _check_declared_axis(name: str, output: LayerTensor, layout: BatchAxis | NoBatchAxis) -> None:
    """Raise an error if a module's `batch_first` contradicts the axis on which it really got the batch."""
    if isinstance(layout, BatchAxis) and layout.unstable and output.batch_axis not in (None, layout.axis):
        raise NncovError(
            f"{name} reads the inputs of a batch as the steps of one sequence. If your data is laid out as "
            f"(steps, batch, ...), pass {option('batch_axis', 1)}; if not, the model needs batch_first=True."
        )
