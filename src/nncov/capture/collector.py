"""Reduces each layer's output to one value for each input and neuron, while the forward pass is still running."""

from typing import Any

import torch
from torch import Tensor, nn

from nncov.capture.layer_output import LayerOutput, LayerTensor
from nncov.capture.padding import MaskSource, PaddingMask, PaddingTracker, argument_names
from nncov.capture.plan import CapturePlan
from nncov.capture.shape_probe import BatchAxis, NoBatchAxis, guess_batch_axis, to_batch_first
from nncov.errors import NncovError, option

# The spread of a feature map is taken over every so many of its rows, which is nearly as telling and much faster.
_SPREAD_ROW_STEP = 4

_TRACE = None
"""The trace is kept among the layers under this key, which no layer's name can equal."""


class ActivationCollector:
    """Listens to the tracer during one forward pass, and collects the layers that the plan selects.

    The values must not be used if the pass ends with `rows_were_mixed` or `padding.mask_came_late` set.
    """

    def __init__(
        self,
        plan: CapturePlan,
        batch_size: int,
        user_mask: Tensor | None,
        with_spreads: bool = False,
        reads_layers: bool = True,
    ) -> None:
        self.padding = PaddingTracker(batch_size)
        self.rows_were_mixed = False
        """Whether some layer's rows could not be matched with the inputs, which must then run one at a time."""
        self.spreads: dict[str, Tensor] = {}
        """With `with_spreads`, each neuron's standard deviation over positions, by layer."""
        self._plan = plan
        self._with_spreads = with_spreads and plan.reduce != "none"
        self._reads_layers = reads_layers
        self._batch_size = batch_size
        self._saw_root_call = False
        self._values: dict[str | None, Tensor] = {}
        self._waiting_for_mask: dict[str | None, tuple[Tensor, bool]] = {}
        self._unmasked_layers: set[str] = set()
        self._encoder_states: Tensor | None = None  # What a decoder attends to.
        self._encoder_mask: PaddingMask | None = None
        if user_mask is not None:
            self.padding.add_mask(user_mask, MaskSource.USER)

    def on_module_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Look for padding masks, and for the start of a decoder, in a module's arguments."""
        if self._saw_root_call and len(args) == 1 and not kwargs:
            return  # Masks and encoder states come as further arguments.
        self._saw_root_call = True
        names = argument_names(module)
        if "tgt" in names and "memory" in names:  # This is one of torch's transformer decoders.
            self._reduce_waiting()
            self.padding.start_decoder()
        arguments = dict(zip(names, args, strict=False)) | kwargs
        states = arguments.get("encoder_hidden_states")  # The decoders of transformers take this.
        if isinstance(states, Tensor) and states.ndim == 3 and states is not self._encoder_states:
            self._reduce_waiting()
            self._encoder_states = states
            self._encoder_mask = self.padding.peek_mask(states.shape[1])
            self.padding.start_decoder()
        self.padding.read_arguments(module, args, kwargs)

    def on_layer_output(self, layer: LayerOutput) -> None:
        """Reduce a layer's output, if the plan selects it or takes the trace there."""
        plan = self._plan
        key = layer.key
        layout = plan.shapes.layouts.get(key)
        if not self._reads_layers or layout is NoBatchAxis.CONSTANT or not layer.output.tensor.numel():
            return
        self._track_padding(layer, layout)
        is_selected = key in plan.selection
        is_trace = plan.is_trace(key)
        if not (is_selected or is_trace):
            return
        batch_axis = self._find_batch_axis(layer.output, layout)
        if batch_axis is None and self._batch_size > 1:
            self.rows_were_mixed = True
            plan.mixed_layers.add(layer.name)
            return
        if is_selected:
            plan.type_names[layer.name] = layer.type_name
            if layer.input is not None and layer.input.tensor is self._encoder_states:
                self._collect_with_encoder_mask(layer.name, layer.output, batch_axis)
            else:
                self._collect(layer.name, layer.output, batch_axis)
        if is_trace:
            assert plan.trace is not None
            # A weighted layer's input has the batch where its output has it.
            traced = layer.input if plan.trace.is_input and layer.input is not None else layer.output
            self._collect(_TRACE, traced, batch_axis)

    def finish(self) -> tuple[dict[str, Tensor], Tensor | None]:
        """Return the values of the layers and the trace, once the pass is over."""
        self._reduce_waiting()
        if self._unmasked_layers and not self.padding.mask_came_late:
            if self.padding.has_padding():
                self._plan.unmasked_layers |= self._unmasked_layers
            self._plan.unclear_masks |= self.padding.unclear_masks
        layers = {name: values for name, values in self._values.items() if name is not None}
        return layers, self._values.get(_TRACE)

    def _track_padding(self, layer: LayerOutput, layout: BatchAxis | NoBatchAxis | None) -> None:
        """Learn about padding from a packed sequence, a convolution along a sequence, or an embedding."""
        output = layer.output
        if output.lengths is not None and len(output.lengths) == self._batch_size:
            rows_are_in_order = self._batch_size == 1 or layout is not NoBatchAxis.MIXED
            if rows_are_in_order:
                self.padding.add_lengths(output.lengths.to(output.tensor.device), MaskSource.STANDARD)
        if layer.window is not None and layer.input is not None and output.is_sequence():
            input_steps = layer.input.tensor.shape[layer.input.feature_axis + 1]
            output_steps = output.tensor.shape[output.feature_axis + 1]
            self.padding.follow_convolution(input_steps, output_steps, layer.window)
        if layer.role == "tokens" and output.tensor.ndim == 3:
            batch_axis = self._find_batch_axis(output, layout)
            if batch_axis is not None or self._batch_size == 1:
                is_real = to_batch_first(output, batch_axis, self._batch_size).flatten(1) > 0
                self.padding.add_mask(is_real, MaskSource.PADDING_INDEX)

    def _find_batch_axis(self, output: LayerTensor, layout: BatchAxis | NoBatchAxis | None) -> BatchAxis | None:
        """Return None if the inputs cannot be told apart, and for a batch of one, which needs no axis."""
        if self._batch_size == 1 or isinstance(layout, NoBatchAxis):
            return None
        if layout is None:
            layout = guess_batch_axis(output, self._batch_size, prefer_first=not self._plan.shapes.compared)
        if layout is not None and layout.fits(output.tensor, self._batch_size):
            return layout
        return None

    def _detach_batch_first(self, source: LayerTensor, batch_axis: BatchAxis | None) -> Tensor:
        return to_batch_first(source, batch_axis, self._batch_size).detach()

    def _collect(self, name: str | None, source: LayerTensor, batch_axis: BatchAxis | None) -> None:
        values = self._detach_batch_first(source, batch_axis)
        channels_first = source.feature_axis not in (-1, source.tensor.ndim - 1)
        if not source.is_sequence():
            is_real = self._mask_token_pairs(values)
            self._reduce(name, values, is_real, channels_first, is_feature_map=channels_first and is_real is None)
        elif self._plan.wait_for_masks and not any(map(self.padding.has_certain_mask, values.shape[1:-1])):
            self._values[name] = values  # This holds the layer's place in the running order.
            self._waiting_for_mask[name] = (values.clone(), channels_first)
        else:
            self._reduce_sequence(name, values, channels_first)

    def _mask_token_pairs(self, values: Tensor) -> Tensor | None:
        """Return the real positions of (inputs, steps, steps, heads) attention scores, or None for a feature map."""
        if values.ndim != 4 or values.shape[1] != values.shape[2] or self.padding.has_images:
            return None
        mask = self.padding.peek_mask(values.shape[1])
        if mask is None or not mask.is_certain or not mask.has_padding:
            return None
        is_real = mask.is_real.to(values.device)
        return is_real[:, :, None] & is_real[:, None, :]

    def _collect_with_encoder_mask(self, name: str, source: LayerTensor, batch_axis: BatchAxis | None) -> None:
        """Reduce the keys or values of cross-attention, which have the encoder's padding and not the decoder's."""
        values = self._detach_batch_first(source, batch_axis)
        is_real = None
        if self._encoder_mask is not None:
            is_real = self._encoder_mask.is_real.to(values.device).reshape(values.shape[:-1])
        self._reduce(name, values, is_real, channels_first=False)

    def _reduce_waiting(self) -> None:
        for name, (values, channels_first) in self._waiting_for_mask.items():
            self._reduce_sequence(name, values, channels_first)
        self._waiting_for_mask.clear()

    def _reduce_sequence(self, name: str | None, values: Tensor, channels_first: bool) -> None:
        """Reduce a sequence under the mask of its length. If several axes have a mask, the last is the steps."""
        position_axes = [axis for axis in range(1, values.ndim - 1) if values.shape[axis] > 1]
        masks = {axis: self.padding.use_mask(values.shape[axis]) for axis in position_axes}
        masked_axes = [(axis, mask) for axis, mask in masks.items() if mask is not None]
        is_real = None
        if masked_axes:
            step_axis, mask = masked_axes[-1]
            if mask.has_padding:
                shape = [size if axis in (0, step_axis) else 1 for axis, size in enumerate(values.shape[:-1])]
                is_real = mask.is_real.to(values.device).reshape(shape)
        elif position_axes and name is not None:
            self._unmasked_layers.add(name)
        self._reduce(name, values, is_real, channels_first)

    def _reduce(
        self,
        name: str | None,
        values: Tensor,
        is_real: Tensor | None,
        channels_first: bool,
        is_feature_map: bool = False,
    ) -> None:
        self._values[name] = reduce_positions(values, self._plan.reduce, is_real, channels_first)
        if self._with_spreads and name is not None:
            if is_feature_map and values.shape[-3] >= 2 * _SPREAD_ROW_STEP:
                values = values[..., 1::_SPREAD_ROW_STEP, :, :]
            self.spreads[name] = spread_over_positions(values, is_real)


def spread_over_positions(values: Tensor, is_real: Tensor | None) -> Tensor:
    """Return the standard deviation of (inputs, positions..., neurons) over the positions that `is_real` marks."""
    # Tensor.std takes several times as long, and knows no mask.
    deviations = values - _average(values, is_real).reshape(len(values), *[1] * (values.ndim - 2), -1)
    return _average(deviations.square_(), is_real).sqrt_()


def _average(values: Tensor, is_real: Tensor | None) -> Tensor:
    if is_real is None and values.ndim == 4 and values.dtype == torch.float32:
        # On a few rows of a feature map, summing one axis at a time is about twice as fast.
        return values.sum(1).sum(1).div_(values.shape[1] * values.shape[2])
    return reduce_positions(values, "mean", is_real, channels_first=False)


def reduce_positions(values: Tensor, reduction: str, is_real: Tensor | None, channels_first: bool) -> Tensor:
    """Reduce (inputs, positions..., neurons) to (inputs, neurons), in at least single precision.

    `is_real` marks the positions that count, and broadcasts. `channels_first` says how the model laid the values out,
    which decides the order of the neurons if every position is one. The result never shares memory with `values`,
    which the model may go on to change in place.
    """
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    positions = tuple(range(1, values.ndim - 1))
    if not positions:
        return values.to(dtype, copy=True)
    if is_real is not None:
        return _reduce_real_positions(values, reduction, is_real.expand(values.shape[:-1]), dtype)
    if reduction == "mean":
        return values.mean(positions, dtype=dtype)
    if reduction == "max":
        return values.amax(positions).to(dtype)
    if reduction == "last":
        return values.flatten(1, -2)[:, -1].to(dtype, copy=True)
    if channels_first:
        values = values.movedim(-1, 1)
    return values.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(1)


def _reduce_real_positions(values: Tensor, reduction: str, is_real: Tensor, dtype: torch.dtype) -> Tensor:
    if reduction == "none":
        raise NncovError(f"{option('reduce', 'none')} would make neurons of padding. Use mean, max or last.")
    if reduction == "last":
        flat_mask = is_real.flatten(1)
        last_real = flat_mask.shape[1] - 1 - flat_mask.flip(1).int().argmax(1)
        return values.flatten(1, -2)[torch.arange(len(values), device=values.device), last_real].to(dtype)
    positions = tuple(range(1, values.ndim - 1))
    # Padding is replaced, not multiplied by zero, because a model may leave NaN there.
    if reduction == "max":
        return torch.where(is_real[..., None], values, -torch.inf).amax(positions).to(dtype)
    if values.ndim == 3 and values.dtype == dtype and values.is_cpu:
        # A product reads the values once and writes no copy. It serves unless something is not finite.
        sums = torch.bmm(is_real[:, None].to(dtype), values)[:, 0]
        if sums.dtype == dtype and sums.sum().isfinite():
            return sums.div_(is_real.sum(1, keepdim=True))
    sums = torch.where(is_real[..., None], values, 0).sum(positions, dtype=dtype)
    return sums / is_real.sum(positions)[:, None]
