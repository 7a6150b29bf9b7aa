"""Splits a transformers image processor into the steps that nncov runs apart.

Attacks and the fuzzer change images after resizing and before normalisation, and attacks need gradients through the
normalisation. So a processor becomes a resize that gives 8-bit images, an order of channels, a mean and a standard
deviation. These are measured by running the processor on plain colours, because its attributes do not tell all:
EfficientNet's divides twice, MobileViT's reverses the channels, and that of a timm model has no such attributes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from nncov.errors import ResultWarning, option
from nncov.models.model import Model

_LANDSCAPE = (64, 48)
_PORTRAIT = (48, 64)


@dataclass(frozen=True, eq=False)
class ProcessorResize:
    """Runs a processor on an image, and undoes all that it did to the values, so that only the geometry remains."""

    processor: Any
    mean: np.ndarray
    std: np.ndarray
    reverses_channels: bool

    def __call__(self, image: Image.Image) -> Image.Image:
        pixels = self.restore_levels(image).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(pixels.squeeze(-1) if pixels.shape[-1] == 1 else pixels)

    def restore_levels(self, image: Image.Image) -> np.ndarray:
        """Return the processor's output as (height, width, channels) from 0 to 255, in the image's channel order."""
        levels: np.ndarray = (_process(self.processor, image) * self.std + self.mean) * 255
        return levels[..., ::-1] if self.reverses_channels else levels


def add_image_processor(model: Model, processor: Any, channels: int) -> Model:
    """Give a model the resizing and normalisation of its image processor, or a warning if they cannot be separated."""
    mode = "L" if channels == 1 else "RGB"
    resize = _measure_processor(processor, mode)
    if resize is None:
        message = (
            f"The image processor of {model.name} does more than resize and normalise, so it was not run. Pass inputs "
            f"that it has processed, or give {option('image_size')}, {option('mean')} and {option('std')}."
        )
        return replace(model, warnings=(*model.warnings, ResultWarning("processor-not-run", message)))
    # The size is fixed if a landscape and a portrait image come out alike.
    landscape = resize(Image.new(mode, _LANDSCAPE))
    portrait = resize(Image.new(mode, _PORTRAIT))
    return replace(
        model,
        mean=tuple(resize.mean.tolist()),
        std=tuple(resize.std.tolist()),
        image_size=(landscape.height, landscape.width) if landscape.size == portrait.size else None,
        resize=resize,
        reverses_channels=resize.reverses_channels,
    )


def _measure_processor(processor: Any, mode: str) -> ProcessorResize | None:
    """Find a processor's mean, standard deviation and channel order. Return None if they do not describe it."""
    black = _process(processor, Image.new(mode, _LANDSCAPE, "black"))
    white = _process(processor, Image.new(mode, _LANDSCAPE, "white"))
    if black.ndim != 3 or black.shape[-1] != len(mode) or np.any(_centre(white) <= _centre(black)):
        return None
    std = 1 / (_centre(white) - _centre(black)).astype(np.float64)
    mean = -_centre(black) * std
    # The stated values are free of rounding errors, which matters because they enter fingerprints.
    stated_mean, stated_std = _read_normalisation(processor)
    if np.allclose(mean, stated_mean, rtol=1e-4, atol=1e-5) and np.allclose(std, stated_std, rtol=1e-4, atol=0):
        mean = stated_mean
        std = stated_std
    else:
        mean = mean.round(5)
        std = np.array([float(f"{value:.5g}") for value in std])
    sample = Image.new("RGB", _LANDSCAPE, (200, 120, 40)).convert(mode)
    for reverses_channels in (False, True):
        resize = ProcessorResize(processor, mean, std, reverses_channels)
        if np.allclose(_centre(resize.restore_levels(sample)), _centre(np.asarray(sample)), atol=0.5):
            return resize
    return None


def _read_normalisation(processor: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation that a processor's attributes state, for images from 0 to 1."""
    # nncov divides by 255, whatever the processor's own factor.
    factor = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    normalises = getattr(processor, "do_normalize", False)
    mean = np.atleast_1d(processor.image_mean if normalises else 0) / factor
    std = np.atleast_1d(processor.image_std if normalises else 1) / factor
    return mean, std


def _process(processor: Any, image: Image.Image) -> np.ndarray:
    """Return the processor's pixel values for one image, with the channels last."""
    values: np.ndarray = processor(image, return_tensors="pt")["pixel_values"][0].float().movedim(0, -1).numpy()
    return values


def _centre(values: np.ndarray) -> np.ndarray:
    """Return the central pixel, which no padding reaches."""
    pixel: np.ndarray = values[len(values) // 2, values.shape[1] // 2]
    return pixel
