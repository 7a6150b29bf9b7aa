"""Runs a model on batches: preprocessing, device, evaluation mode, and retries when memory runs out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.data.image_ops import ChannelAxis
from nncov.data.tensors import leaves, tensors_in
from nncov.errors import NncovError, ResultWarning, UsageError, describe_error, format_count, option
from nncov.models.input_format import AmbiguousChannels, InputFormat, InputFormatSearch, describe_shapes
from nncov.models.input_layout import (
    MAX_CHANNELS,
    AxisChange,
    change_axes,
    forward_arity,
)
from nncov.models.model import Model
from nncov.models.module_state import WeightFormat, eval_mode, frozen_parameters, without_cudnn
from nncov.models.onnx.module import OnnxModule
from nncov.models.placement import OutOfMemory, choose_device, is_out_of_memory, raise_if_device_error
from nncov.models.preprocessor import Preprocessor, describe_axes, describe_image_preprocessing
from nncov.models.wrappers import fingerprint, unwrap
from nncov.results import Assumption

T = TypeVar("T")

_RANGE_TOLERANCE = 1e-4
# Normalised pixels stay below this, and those of most 8-bit images do not.
_LARGEST_SCALED_PIXEL = 3


class ModelRunner:
    """Runs a `Model` on batches, and hands the module back as it was.

    How the module takes its inputs is found by trying two of them, once for each type and shape of batch.

    Example:
        runner = ModelRunner(load_model(module), ModelOptions())
        with runner.running():
            output = runner.call(runner.prepare(batch), batch)
    """

    def __init__(self, model: Model, options: ModelOptions) -> None:
        if options.channels not in (None, "first", "last"):
            raise UsageError(f"{option('channels')} is 'first' or 'last', not '{options.channels}'.")
        self.model = model
        self.module = unwrap(model.module)
        """The module that runs, without any DataParallel or torch.compile around it."""
        self.preprocessor = Preprocessor(model, choose_device(model, options.device))
        self.warnings: list[ResultWarning] = []
        """Warnings on the inputs seen so far."""
        self.assumptions: list[Assumption] = []
        """What had to be guessed about the inputs seen so far."""
        self.may_move = True
        """Whether the module is moved to `device` while it runs. A recorder leaves that to the user's code."""
        self.max_batch_size: int | None = None
        """The size that batches were cut to when memory ran out, or None if it never did."""
        self.has_legacy_profile = False
        """Whether the profile in use may be of a release that divided 8-bit pixels by 255 for every graph."""
        self._options = options
        self._is_normalised = model.mean is not None
        self._takes_class_input = forward_arity(self.module).least == 2
        self._weight_format = WeightFormat(self.module)
        self._formats: dict[str, InputFormat] = {}

    @property
    def device(self) -> torch.device:
        """The device on which the model runs."""
        return self.preprocessor.device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of the model's weights."""
        return self.preprocessor.dtype

    def fingerprint(self) -> str:
        """Return a hash of the model's weights."""
        return fingerprint(self.model.module)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Put the model into evaluation mode on the device, and hand it back as it was."""
        device = self.device if self.may_move else None
        with eval_mode(self.model.module, device, self._options.seed), self._weight_format.switchable():
            yield

    @contextmanager
    def input_gradients(self) -> Iterator[None]:
        """Do what `running` does, and let gradients reach the inputs but not the parameters.

        Gradients are still off inside the block, so use `torch.enable_grad()` around the passes that need them.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.running())
            stack.enter_context(frozen_parameters(self.model.module))
            if any(isinstance(part, nn.RNNBase) for part in self.module.modules()):
                # cuDNN has no backward pass for recurrent layers in evaluation mode.
                stack.enter_context(without_cudnn())
            yield

    def encode(self, batch: Batch) -> Batch:
        """Give a batch tensors for its texts or rows, or its labels as the second input of a conditional generator."""
        if batch.inputs is None and batch.records is not None:
            inputs = self.model.encoder(batch.records)
            first = next((leaf for leaf in leaves(inputs) if hasattr(leaf, "shape")), None)
            if first is None or first.shape[:1] != (len(batch),):
                raise NncovError(
                    f"The encoder must return tensors or arrays with a row for each input. Check {option('encode')}."
                )
            return replace(batch, inputs=inputs)
        if self._takes_class_input and isinstance(batch.inputs, Tensor) and batch.labels is not None:
            return replace(batch, inputs=(batch.inputs, batch.labels), labels=None, has_other_targets=True)
        return batch

    def prepare(self, batch: Batch) -> Any:
        """Return the tensors that the model takes for this batch."""
        batch = self.encode(batch)
        return self._to_tensors(batch, self._format_of(batch))

    def call(self, inputs: Any, batch: Batch) -> Any:
        """Call the model on what `prepare` returned for this batch. Its errors become an `NncovError`."""
        output = self._call(self._format_of(batch), inputs, batch)
        if isinstance(self.module, OnnxModule):
            self.warnings += [warning for warning in self.module.warnings if warning not in self.warnings]
        return output

    def differentiable(self, batch: Batch) -> Callable[[Tensor], Any]:
        """Return the model, with its normalisation, as a function of floats that are laid out as this batch is."""
        input_format = self._format_of(batch)

        def forward(x: Tensor) -> Any:
            return self._call(input_format, self._to_tensors(replace(batch, inputs=x), input_format), batch)

        return forward

    def within_memory(self, work: Callable[[Batch], T], batch: Batch) -> list[T]:
        """Call `work` on the batch, or on consecutive parts of it if the whole does not fit into memory.

        The size that fits is remembered, so that the price of failing is paid once.
        """
        if self.model.fixed_batch:
            return [work(batch)]
        results = []
        start = 0
        while start < len(batch):
            size = min(self.max_batch_size or self.model.max_batch or len(batch), len(batch) - start)
            try:
                results.append(work(batch if size == len(batch) else batch.take(slice(start, start + size))))
                start += size
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise OutOfMemory.for_batch_size(1) from error
                # The next try comes after this block, once the error has let go of the failed pass's tensors.
                self.max_batch_size = size // 2
        return results

    def pad_to_fixed_size(self, batch: Batch) -> Batch:
        """Repeat the inputs of a batch that is shorter than the one size that the model takes."""
        size = self.model.fixed_batch or 0
        if len(batch) >= size:
            return batch
        return batch.take([row % len(batch) for row in range(size)])

    def pad_tensor_to_fixed_size(self, x: Tensor) -> Tensor:
        """Do what `pad_to_fixed_size` does for a tensor, keeping its gradient."""
        size = self.model.fixed_batch or 0
        if len(x) >= size:
            return x
        return x[torch.arange(size) % len(x)]

    def give_up_channels_last(self, batch: Batch) -> bool:
        """Stop using channels-last memory for batches like this one, and return whether it was in use."""
        input_format = self._format_of(batch)
        self._formats[_format_key(batch)] = replace(input_format, channels_last=False)
        return input_format.channels_last

    def resize_to_model(self, batch: Batch) -> Batch:
        """Resize a batch of images as the model's preprocessing would, and keep the order of their axes."""
        batch = self.encode(batch)
        if not isinstance(batch.inputs, Tensor):
            return batch
        axis_change = self._format_of(batch).axis_change
        images = change_axes(batch.inputs, axis_change)
        resized = self.preprocessor.resize(images)
        if resized is images:
            return batch
        if axis_change == "channels to front":
            resized = resized.movedim(1, -1)
        elif axis_change == "add channel":
            resized = resized[:, 0]
        # A mask is cropped as its image was, which takes the size that the image had.
        sizes = np.tile(images.shape[:1:-1], (len(batch), 1)) if batch.image_sizes is None else batch.image_sizes
        return replace(batch, inputs=resized.contiguous(), image_sizes=sizes)

    def channel_axis(self, batch: Batch) -> ChannelAxis | None:
        """Return where a batch keeps its channels, or None if it is not one tensor of images."""
        x = batch.inputs
        if not isinstance(x, Tensor) or x.ndim not in (3, 4):
            return None
        axis_change = self._format_of(batch).axis_change
        if x.ndim == 3:
            if x.dtype == torch.uint8 or axis_change == "add channel":
                return "none"
            sequence_layers = (nn.RNNBase, nn.Conv1d, nn.MultiheadAttention)
            takes_sequences = any(isinstance(part, sequence_layers) for part in self.module.modules())
            return None if takes_sequences else "none"
        first_could_be_channels = x.shape[1] <= MAX_CHANNELS or x.shape[1] == self.preprocessor.channels
        if axis_change == "channels to front" or (x.shape[-1] <= MAX_CHANNELS and not first_could_be_channels):
            return "last"
        return "first"

    def as_images(self, batch: Batch) -> Tensor | None:
        """Return the inputs as (inputs, channels, height, width), or None if they are not grey or RGB images."""
        x = batch.inputs
        if batch.records is not None:
            return None
        if not isinstance(x, Tensor):
            x = next((tensor for tensor in tensors_in(x) if tensor.ndim == 4), None)
        elif x.ndim == 3 and (x.dtype == torch.uint8 or self._format_of(batch).axis_change == "add channel"):
            x = x[:, None]
        if not isinstance(x, Tensor) or x.ndim != 4 or len(x) != len(batch):
            return None
        if x.shape[1] not in (1, 3):
            x = x.movedim(-1, 1)
        return x if x.shape[1] in (1, 3) else None

    def _to_tensors(self, batch: Batch, input_format: InputFormat) -> Any:
        self._weight_format.use_channels_last(input_format.channels_last)
        batch = self._rows_to_images(batch)
        tensors = self.preprocessor.to_tensors(batch, input_format.axis_change, input_format.channels_last)
        if not input_format.keeps_8_bit_range or not tensors.is_floating_point():
            return tensors
        pixels = tensors * 255
        return pixels if batch.inputs.is_floating_point() else pixels.round_()

    def _keeps_8_bit_range(self, x: Any) -> bool:
        """Return whether these are 8-bit pixels that the graph scales itself. A mean or std overrides the guess."""
        is_8_bit = isinstance(x, Tensor) and x.dtype == torch.uint8
        return self.model.scales_pixels and is_8_bit and self.model.mean is None and self.model.std is None

    def _rows_to_images(self, batch: Batch) -> Batch:
        """Reshape flat rows of pixels to the images that an exported graph takes."""
        x = batch.inputs
        channels = self.preprocessor.channels
        size = self.model.image_size
        if self.model.input_shape is None or not isinstance(x, Tensor) or not channels or not size:
            return batch
        if x.shape[1:] != (channels * size[0] * size[1],):
            return batch
        if self._options.channels == "last":
            return replace(batch, inputs=x.reshape(-1, *size, channels).movedim(-1, 1))
        if self._options.channels is None and channels > 1 and size != (1, 1):
            raise AmbiguousChannels(
                f"The model takes images of {channels} channels, and rows of {x.shape[1]:,} values could hold one "
                f"channel after another, or one pixel after another. Say which: {option('channels', 'first')} or "
                f"{option('channels', 'last')}."
            )
        return replace(batch, inputs=x.reshape(-1, channels, *size))

    def _call(self, input_format: InputFormat, inputs: Any, batch: Batch) -> Any:
        try:
            if batch.sampling_rate and isinstance(inputs, dict):
                return self.module(**inputs)
            processor = self.model.processor
            if processor is None or not isinstance(inputs, Mapping) or "pixel_values" not in inputs:
                return input_format.call(self.module, inputs)
            if not isinstance(batch.inputs, Tensor):  # The user has run the processor already.
                return processor.postprocess(input_format.call(self.module, inputs), inputs["pixel_values"].shape[2:])
            height, width = change_axes(batch.inputs, input_format.axis_change).shape[2:]
            return processor.postprocess(self.module(**inputs), (height, width))
        except NncovError:
            raise
        except Exception as error:
            raise_if_device_error(error, self.device, len(batch))
            message = f"The model fails on inputs of shape {describe_shapes(batch)}: {describe_error(error)}."
            if batch.sampling_rate:
                raise NncovError(
                    f"The model fails on audio of {batch.sampling_rate:,} Hz: {describe_error(error)}. It is given "
                    f"(inputs, samples) floats, so check that it takes those, and {option('sampling_rate')}."
                ) from error
            if self.preprocessor.channels:
                message += f" Its first convolution takes {format_count(self.preprocessor.channels, 'channel')}."
            raise NncovError(
                f"{message} Check the data's size and channels ({option('channels')}, {option('image_size')})."
            ) from error

    def _format_of(self, batch: Batch) -> InputFormat:
        """Return how batches like this one reach the model. The first such batch is used to find out."""
        key = _format_key(batch)
        if key not in self._formats:
            if self.has_legacy_profile and self._keeps_8_bit_range(batch.inputs):
                raise NncovError(
                    f"{self.model.name} scales its own pixels, and the profile may have been fitted on pixels that "
                    f"were scaled twice. Fit it again with {option('train')}."
                )
            is_resized = self.preprocessor.has_resized
            self._formats[key] = self._find_format(batch)
            self._note_assumptions(batch, self._formats[key].axis_change, is_resized)
            if self.model.scales_pixels:
                self._check_graph_scaling(batch, self._formats[key])
            if not self.model.scales_pixels or self._options.bounds is not None:
                self._check_range(batch.inputs)
        return self._formats[key]

    def _note_assumptions(self, batch: Batch, axis_change: AxisChange, is_resized: bool) -> None:
        """Keep what was guessed to fit batches like this one to the model."""
        warnings, assumptions = describe_image_preprocessing(self.model, batch, axis_change, self._options, is_resized)
        self.warnings += warnings
        self.assumptions += [*describe_axes(batch, axis_change, self._options), *assumptions]

    def _find_format(self, batch: Batch) -> InputFormat:
        keeps_8_bit_range = self._keeps_8_bit_range(batch.inputs)

        def run(sample: Batch, input_format: InputFormat) -> Any:
            return self._call(input_format, self._to_tensors(sample, input_format), sample)

        search = InputFormatSearch(self.model, self.preprocessor, self._options, run, keeps_8_bit_range)
        return search.find(batch)

    def _check_graph_scaling(self, batch: Batch, input_format: InputFormat) -> None:
        """State what a graph that scales its own pixels is given, and warn if that has been scaled already."""
        if input_format.keeps_8_bit_range:
            message = "The graph scales its own pixels, so it is given 8-bit values from 0 to 255, not from 0 to 1."
            self.assumptions.append(Assumption("scaling", message, "std"))
        elif isinstance(batch.inputs, Tensor) and batch.inputs.ndim > 2 and self.model.std != (1,):
            largest = float(self._to_tensors(batch, input_format).abs().max())
            if 0 < largest <= _LARGEST_SCALED_PIXEL:
                message = (
                    f"The graph scales its own pixels, and is given values up to {largest:.3g}, so they may be scaled "
                    f"twice. {option('std', round(1 / 255, 8))} gives it 0 to 255, and {option('std', 1)} 0 to 1."
                )
                self.warnings.append(ResultWarning("pixels-scaled-twice", message))

    def _check_range(self, x: Any) -> None:
        """Warn if inputs lie outside a range that the user declared, or that images are expected to have."""
        if isinstance(x, Mapping) and self._is_normalised:
            x = x.get("pixel_values")  # A transformers processor may have normalised these already.
        if not isinstance(x, Tensor) or x.dtype == torch.uint8:
            return
        if self.preprocessor.has_embedding and not x.is_floating_point():
            return
        finite = x[x.isfinite()].cpu().double()
        if not finite.numel():
            return
        low, high = self._options.bounds or (0, 1)
        minimum = float(finite.min())
        maximum = float(finite.max())
        looks_like_8_bit = minimum >= 0 and maximum > 100 and (maximum <= 255 or not x.is_floating_point())
        looks_like_images = x.ndim > 2 and (self._is_normalised or looks_like_8_bit)
        is_outside = minimum < low - _RANGE_TOLERANCE or maximum > high + _RANGE_TOLERANCE
        if is_outside and (self._options.bounds is not None or looks_like_images):
            message = (
                f"Inputs range from {minimum:.3g} to {maximum:.3g}, outside {low:g} to {high:g}. Only 8-bit arrays "
                "are scaled; check that these are not unscaled or normalised twice, or declare the range with "
                f"{option('bounds')}."
            )
            self.warnings.append(ResultWarning("input-range", message))


def _format_key(batch: Batch) -> str:
    """Describe what decides a batch's format. Long axes are left out, because they vary without changing it."""
    x = batch.inputs
    if not isinstance(x, Tensor):
        return str((type(x), list(x) if isinstance(x, dict) else len(leaves(x))))
    short_axes = [size if size <= MAX_CHANNELS else 0 for size in x.shape[1:]] if x.ndim > 3 else []
    return str((x.dtype, x.ndim, short_axes, batch.channels, batch.made_for_model, batch.sampling_rate))
