"""Finds out, by trial passes, in which format a model takes a kind of batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.data.tensors import tensors_in
from nncov.errors import NncovError, option
from nncov.models.input_layout import (
    AxisChange,
    CallStyle,
    change_axes,
    list_axis_changes,
    list_call_styles,
)
from nncov.models.model import Model
from nncov.models.module_state import suits_channels_last
from nncov.models.outputs import outputs_agree
from nncov.models.placement import DeviceError, OutOfMemory
from nncov.models.preprocessor import Preprocessor
from nncov.models.wrappers import unwrap


class AmbiguousChannels(NncovError):
    """The model runs whether the data has its channels first or last, so the user has to say which."""


@dataclass(frozen=True)
class InputFormat:
    """Says how batches of one type and shape are handed to the model."""

    axis_change: AxisChange
    call: CallStyle
    channels_last: bool = False
    """Whether images and convolution weights are put into channels-last memory."""
    keeps_8_bit_range: bool = False
    """Whether pixels go back to 0 to 255 for a graph that scales them itself. So do an attack's floats."""


@dataclass(frozen=True, eq=False)
class InputFormatSearch:
    """Tries the orders of axes and the ways of calling a model, the likeliest first."""

    model: Model
    preprocessor: Preprocessor
    options: ModelOptions
    run: Callable[[Batch, InputFormat], Any]
    """Calls the model on a sample in some format, and raises an `NncovError` if the model fails."""
    keeps_8_bit_range: bool

    @property
    def module(self) -> nn.Module:
        """The module that runs."""
        return unwrap(self.model.module)

    def find(self, batch: Batch) -> InputFormat:
        """Try the formats on the batch's first and last inputs, or failing that on a sample of another size."""
        if self.model.processor is not None and isinstance(batch.inputs, Tensor):
            # A processor settles how the model is called, and trial passes on large images are slow.
            changes = (change for group in self._list_axis_changes(batch) for change in group)
            fitting = [change for change in changes if _is_grey_or_rgb(change_axes(batch.inputs, change))]
            if len(fitting) == 1:
                channels_last = self.preprocessor.device.type == "cpu" and suits_channels_last(self.module)
                return InputFormat(fitting[0], list_call_styles(self.module, batch.inputs)[0], channels_last)
        if batch.sampling_rate and self.model.audio is not None and not self.model.audio.changes_nothing:
            # So does a feature extractor, and Whisper's passes are slow however short the clip is.
            return InputFormat("unchanged", list_call_styles(self.module, batch.inputs)[0])
        size = self.model.fixed_batch or 2
        rows = [len(batch) - 1 if position % 2 else 0 for position in range(size)]
        try:
            return self._try_formats(batch.take(rows))
        except NncovError as error:
            if self.model.fixed_batch or isinstance(error, AmbiguousChannels):
                raise
            # Some models take only the batch size that they were given.
            sample = batch.take([0]) if isinstance(error, OutOfMemory) else batch
        return self._try_formats(sample)

    def _try_formats(self, sample: Batch) -> InputFormat:
        """Return the likeliest format in which the model runs, or raise the error of the likeliest one."""
        errors: list[NncovError] = []
        for group in self._list_axis_changes(sample):
            successes = []
            for axis_change in group:
                try:
                    successes.append(self._try_call_styles(sample, axis_change))
                except DeviceError:
                    raise
                except NncovError as error:
                    errors.append(error)
            if len(successes) > 1:
                raise AmbiguousChannels(
                    f"Inputs of shape {describe_shapes(sample)} could have their channels first or last, and the "
                    f"model runs either way. Say where the data has them: {option('channels', 'first')} or "
                    f"{option('channels', 'last')}."
                )
            if successes:
                input_format, output = successes[0]
                return self._try_channels_last(sample, input_format, output)
        raise errors[0]

    def _list_axis_changes(self, sample: Batch) -> list[list[AxisChange]]:
        x = sample.inputs
        if not isinstance(x, Tensor) or sample.time_first:
            return [["unchanged"]]
        if sample.sampling_rate:
            return [["unchanged"], ["add channel"]]
        groups = list_axis_changes(x, self.preprocessor.channels, sample.channels or self.options.channels)
        if sum(size != 1 for size in self.model.input_shape or ()) > 1:
            # The graph would fold flattened inputs into its own shape, whatever their axes meant.
            groups = [group for group in groups if group != ["flatten"]]
        if sample.made_for_model and x.dtype != torch.uint8 and self.options.channels is None:
            # The user's code made these floats, so they are tried first as they are, and are never ambiguous.
            others: list[list[AxisChange]] = [[change] for group in groups for change in group if change != "unchanged"]
            return [["unchanged"], *others]
        return groups

    def _try_call_styles(self, sample: Batch, axis_change: AxisChange) -> tuple[InputFormat, Any]:
        """Return the first format with these axes in which the model runs, and its output."""
        errors: list[NncovError] = []
        for call in list_call_styles(self.module, sample.inputs):
            input_format = InputFormat(axis_change, call, keeps_8_bit_range=self.keeps_8_bit_range)
            try:
                return input_format, self.run(sample, input_format)
            except DeviceError:
                raise
            except NncovError as error:
                errors.append(error)
        raise errors[0]

    def _try_channels_last(self, sample: Batch, input_format: InputFormat, expected: Any) -> InputFormat:
        """Choose channels-last memory, on which CPU convolutions are faster, if the model's output stays the same."""
        if (
            self.preprocessor.device.type != "cpu"
            or not suits_channels_last(self.module)
            or not isinstance(sample.inputs, Tensor)
        ):
            return input_format
        faster = replace(input_format, channels_last=True)
        try:
            agrees = outputs_agree(self.run(sample, faster), expected)
        except (NncovError, ValueError, RuntimeError):  # A model that calls .view() may fail on this memory.
            return input_format
        return faster if agrees else input_format


def _is_grey_or_rgb(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] in (1, 3)


def describe_shapes(batch: Batch) -> str:
    """Write the shape of one input, for a message."""
    return " and ".join(str(tuple(tensor.shape[1:])) for tensor in tensors_in(batch.inputs)) or "unknown"
