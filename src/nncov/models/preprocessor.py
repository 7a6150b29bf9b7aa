"""Turns a batch into the tensors that the model takes: axes, size, type, normalisation and device.

It also says what had to be guessed for that, and which of the model's own preprocessing was left out.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nncov.config.options import ModelOptions
from nncov.data.batch import Arguments, Batch
from nncov.data.tensors import copy_tree, map_leaves, narrow_float64
from nncov.errors import NncovError, ResultWarning, option
from nncov.models.audio_processor import prepare_clips
from nncov.models.input_layout import MAX_CHANNELS, AxisChange, change_axes, input_channels
from nncov.models.model import Model
from nncov.models.wrappers import unwrap
from nncov.results import Assumption


class Preprocessor:
    """Makes a model's input tensors from a batch. They are always copies, because a model may change its input."""

    def __init__(self, model: Model, device: torch.device) -> None:
        module = unwrap(model.module)
        self.device = device
        float_types = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self.dtype = next(float_types, torch.float32)
        """The floating-point type of the model's weights."""
        self.channels = model.channels or input_channels(module)
        """The number of image channels that the model takes, if it shows that."""
        self.has_embedding = _has_embedding(module)
        self.has_resized = False
        """Whether any image has gone through the model's resizing."""
        self.stretches_images = False
        """Whether images are stretched to the model's size. A crop would hide objects from a detector."""
        self._model = model
        self._first_rate: int | None = None
        self._is_recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())

    def takes_tokens(self, x: Tensor) -> bool:
        """Return whether a tensor holds token ids for the model's embedding, which must stay integers."""
        return self.has_embedding and not x.is_floating_point() and x.ndim < 4

    def to_tensors(self, batch: Batch, axis_change: AxisChange, channels_last: bool) -> Any:
        """Return the model's inputs for a batch, with images in channels-last memory if that is asked for."""
        if isinstance(batch.inputs, Arguments):  # These were recorded from a call, so they are ready.
            return copy_tree(batch.original_inputs())
        if not isinstance(batch.inputs, Tensor) or batch.time_first:
            return map_leaves(self._convert_leaf, batch.original_inputs())
        if batch.sampling_rate:
            return self._convert_clips(batch.inputs, batch.sampling_rate, axis_change)
        x = self.resize(change_axes(batch.inputs, axis_change))
        if self._model.processor is not None:
            return self._run_processor(x, channels_last)
        if self.takes_tokens(x):
            return x.to(self.device, torch.long, copy=True)
        memory_format = torch.channels_last if channels_last and x.ndim == 4 else torch.contiguous_format
        working_type = torch.float64 if self.dtype == torch.float64 else torch.float32
        floats = narrow_float64(x, working_type).to(self.device, working_type, copy=True, memory_format=memory_format)
        if x.dtype == torch.uint8:
            floats /= 255
        return self._normalise_in_place(floats).to(self.dtype)

    def resize(self, x: Tensor) -> Tensor:
        """Bring channels-first images to the model's size. Anything else is returned as the same object."""
        size = self._model.image_size
        resize = self._model.resize
        if size is None or x.ndim != 4 or tuple(x.shape[2:]) == size or x.shape[1] != self.channels:
            return x
        if resize is None or x.dtype != torch.uint8 or x.shape[1] not in (1, 3):
            remedy = "Resize them" if resize else f"Add {option('image_size')} to resize 8-bit images"
            raise NncovError(
                f"{self._model.name} takes {size[0]}x{size[1]} images, and these are {x.shape[2]}x{x.shape[3]}. "
                f"{remedy}, or check the data."
            )
        resized = []
        for pixels in x.cpu().movedim(1, -1).contiguous():
            image = self.resize_image(Image.fromarray(pixels.squeeze(-1).numpy()))
            resized.append(np.atleast_3d(np.asarray(image)))
        return torch.from_numpy(np.stack(resized)).movedim(-1, 1)

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Resize one image with the model's `resize`, which it must have."""
        assert self._model.resize is not None
        self.has_resized = True
        if self.stretches_images and self._model.image_size is not None:
            return image.resize(self._model.image_size[::-1], Image.Resampling.BILINEAR)
        return self._model.resize(image)

    def _run_processor(self, x: Tensor, channels_last: bool) -> dict[str, Tensor]:
        """Return the keyword arguments that the model's own processor makes of channels-first images."""
        model = self._model
        assert model.processor is not None
        if model.mean is not None or model.std is not None:
            raise NncovError(f"{model.name} has its own processor. Leave out {option('mean')} and {option('std')}.")
        if x.ndim != 4 or x.shape[1] not in (1, 3):
            raise NncovError(f"{model.name} takes grey or RGB images, not inputs of shape {tuple(x.shape[1:])}.")
        arguments = {name: tensor.to(self.device) for name, tensor in model.processor.preprocess(x).items()}
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        arguments["pixel_values"] = arguments["pixel_values"].to(self.dtype).contiguous(memory_format=memory_format)
        return arguments

    def _convert_clips(self, padded: Tensor, rate: int, axis_change: AxisChange) -> Any:
        """Return the model's inputs for clips. A model that states no rate has to get all its data at one."""
        self._first_rate = self._first_rate or rate
        if self._model.audio is None and rate != self._first_rate:
            raise NncovError(
                f"Some clips have {self._first_rate:,} Hz and others {rate:,} Hz. "
                f"Give the model's rate with {option('sampling_rate')}."
            )
        inputs = prepare_clips(padded, rate, self._model.audio)
        if not isinstance(inputs, Tensor):
            return map_leaves(self._convert_leaf, inputs)
        return self._normalise_in_place(self._convert_leaf(change_axes(inputs, axis_change)))

    def _convert_leaf(self, leaf: Any) -> Any:
        """Convert one item of a tuple or dict of inputs. Only items with four axes are taken for images."""
        if isinstance(leaf, PackedSequence):
            packed: Any = leaf.to(self.dtype) if leaf.data.is_floating_point() else leaf
            return packed.to(self.device)
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.ndim == 4 and leaf.dtype == torch.uint8:
            if leaf.shape[1] not in (1, 3):
                leaf = leaf.movedim(-1, 1).contiguous()
            leaf = leaf / 255
        if leaf.is_floating_point():
            floats = narrow_float64(leaf, self.dtype).to(self.device, self.dtype, copy=True)
            return self._normalise_in_place(floats) if leaf.ndim == 4 else floats
        if leaf.ndim == 1 and self._is_recurrent and self.device.type != "cpu":
            return leaf.clone()  # pack_padded_sequence wants its lengths on the CPU.
        return leaf.to(self.device, copy=True)

    def _normalise_in_place(self, x: Tensor) -> Tensor:
        if self._model.reverses_channels and x.ndim == 4:
            x = x.flip(1)
        if self._model.mean is not None:
            x.sub_(_align_with_channels("mean", self._model.mean, x))
        if self._model.std is not None:
            x.div_(_align_with_channels("std", self._model.std, x))
        return x


def _align_with_channels(option_name: str, values: tuple[float, ...], x: Tensor) -> Tensor:
    """Return one value for each channel as a tensor that broadcasts over `x`."""
    axes = [axis for axis in (1, x.ndim - 1) if 0 < axis < x.ndim and len(values) in (1, x.shape[axis])]
    if not axes or (axes[0] != 1 and x.ndim == 4 and x.shape[1] <= MAX_CHANNELS):
        raise NncovError(
            f"{option(option_name)} has {len(values)} values, but inputs of shape {tuple(x.shape[1:])} do not have "
            f"{len(values)} channels. Give one value per channel, or check the data."
        )
    aligned = x.new_tensor(values).view([-1 if axis == axes[0] else 1 for axis in range(x.ndim)])
    if x.ndim == 4 and not x.is_contiguous():
        # With channels innermost, torch would work three values at a time. It gets a whole row instead.
        return aligned.expand(1, x.shape[1], 1, x.shape[3]).contiguous(memory_format=torch.channels_last)
    return aligned


def _has_embedding(module: nn.Module) -> bool:
    if isinstance(module, torch.fx.GraphModule) and "aten.embedding" in module.code:
        return True
    return any("Embedding" in type(part).__name__ for part in module.modules())


def describe_axes(batch: Batch, axis_change: AxisChange, options: ModelOptions) -> list[Assumption]:
    """Return the assumption behind a change of a batch's axes, unless the data or the user called for it."""
    if axis_change == "unchanged" or batch.sampling_rate:
        return []
    shape = tuple(batch.inputs.shape[1:])
    if axis_change == "flatten":
        return [Assumption("axis", f"Inputs of shape {shape} were flattened for the model.", "channels")]
    if axis_change == "add channel":
        return [Assumption("axis", f"Inputs of shape {shape} have one channel.", "channels")]
    if batch.channels or options.channels:
        return []
    return [Assumption("axis", f"Inputs of shape {shape} have their channels last.", "channels")]


def describe_image_preprocessing(
    model: Model, batch: Batch, axis_change: AxisChange, options: ModelOptions, is_resized: bool
) -> tuple[list[ResultWarning], list[Assumption]]:
    """Say whether arrays of images were resized, and warn if a step of the model's own preprocessing was not run.

    `is_resized` says that the images have been through the model's resizing already, as those from files have.
    """
    if not isinstance(batch.inputs, Tensor) or batch.time_first or model.processor is not None:
        return [], []
    images = change_axes(batch.inputs, axis_change)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.dtype != torch.uint8:
        return [], []
    if model.mean is None and model.std is None and _comes_from_hub(unwrap(model.module)):
        message = (
            f"{model.name} was passed without its image processor, so images were only scaled to [0, 1]. Name it as "
            f"timm:NAME or hf:NAME, or give {option('mean')} and {option('std')}."
        )
        return [ResultWarning("processor-not-run", message)], []
    if model.resize is None or options.image_size is not None or is_resized:
        return [], []
    height, width = images.shape[2:]
    if model.image_size is not None and model.image_size != (height, width):
        message = f"Images of {height}x{width} were resized to {model.image_size[0]}x{model.image_size[1]}."
        return [], [Assumption("scaling", message, "image_size")]
    noise = np.random.default_rng(0).integers(0, 256, (height, width, images.shape[1]), dtype=np.uint8)
    noise_image = Image.fromarray(noise.squeeze(-1) if images.shape[1] == 1 else noise)
    if np.array_equal(np.atleast_3d(np.asarray(model.resize(noise_image))), noise):
        return [], []
    # Findings and attacked images are such arrays too, and cropping them again would change them.
    message = f"Arrays of {height}x{width} were taken as resized and cropped already."
    remedy = (
        "The model's processor only normalised them. To have it resize and crop them too, pass image files or PIL "
        f"images; to confirm the size, pass {option('image_size')}."
    )
    return [ResultWarning("processor-not-run", f"{message} {remedy}")], [Assumption("scaling", message, "image_size")]


def _comes_from_hub(module: nn.Module) -> bool:
    """Return whether a module is from timm or transformers, whose image models are trained on normalised inputs."""
    return bool(getattr(module, "pretrained_cfg", None)) or getattr(module, "main_input_name", None) == "pixel_values"
