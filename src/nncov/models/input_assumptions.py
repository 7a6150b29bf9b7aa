"""Says what was guessed, and which of the model's preprocessing was left out, when a batch was fitted to a model."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from nncov.config.options import ModelOptions
from nncov.data.batch import Batch
from nncov.errors import ResultWarning, option
from nncov.models.input_layout import AxisChange, change_axes
from nncov.models.model import Model
from nncov.models.wrappers import unwrap
from nncov.results import Assumption


def describe_axes(batch: Batch, axis_change: AxisChange, options: ModelOptions) -> list[Assumption]:
    """Return the assumption behind a change of a batch's axes, unless the data or the user called for it."""
    if axis_change == "unchanged":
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
    if not isinstance(batch.inputs, Tensor) or batch.time_first:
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
