"""These mutators lay weather and light over a scene. They are drawn flat, since an image has no depth."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.mutators.base import Mutator, Size
from nncov.data.mutators.textures import (
    convolve_each,
    coordinates,
    disc_kernels,
    line_kernels,
    per_image,
    random_field,
    smooth_field,
)

# Drops and flakes are drawn with at most this many pixels to the shorter side, so they stay visible in a large photo.
_LAYER_SIDE = 192
_MAX_RAIN_SLANT = math.radians(25)


class Shadow(Mutator):
    """Darken what lies beyond a soft, uneven edge, by up to the share `most`."""

    name = "shadow"

    def __init__(self, most: float = 0.7) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        x, y = coordinates(images.shape[2:])
        angle = per_image(2 * math.pi * draws[:, 0])
        edge = 0.8 * (per_image(draws[:, 1]) - 0.5) + 0.6 * (smooth_field(draws, images.shape[2:], 4) - 0.5)
        shade = torch.sigmoid(25 * (x * angle.cos() + y * angle.sin() - edge))
        return images.mul_(1 - strength * self.most * shade)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"shadow, {strength * self.most:.0%} darker"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a shadow"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.most:.0%} or more"


class Fog(Mutator):
    """Replace up to the share `most` of the image with light grey, in patches of which the thinnest have 60% of it."""

    name = "fog"

    def __init__(self, most: float = 0.75) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        density = 0.6 + 0.4 * smooth_field(draws, images.shape[2:], 4)
        return images.lerp_(per_image(0.7 + 0.2 * draws[:, 0]), strength * self.most * density)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"fog, up to {strength * self.most:.0%} opaque"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.most:.0%} or more"


class Rain(Mutator):
    """Draw light, slanting streaks over up to about the share `cover` of the image, and dull it a little."""

    name = "rain"

    def __init__(self, cover: float = 0.25) -> None:
        self.cover = cover
        self._check("cover", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        size = _layer_size(images.shape[2:])
        length = 1.2 * math.sqrt(min(size))
        angle = math.pi / 2 + _MAX_RAIN_SLANT * (2 * draws[:, 0] - 1)
        kernels = line_kernels(torch.full_like(angle, length), angle, length)
        streaks = _scatter(kernels, strength * self.cover, draws, size)
        images = images.lerp_(images.new_tensor(0.4), 0.2 * strength)
        return images.lerp_(images.new_tensor(0.9), 0.45 * _resize(streaks, images.shape[2:]))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"rain over {strength * self.cover:.0%} of the image"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"over {strength * self.cover:.0%} of the image or more"


class Snow(Mutator):
    """Draw white flakes over up to about the share `cover` of the image, and whiten it a little."""

    name = "snow"

    def __init__(self, cover: float = 0.08) -> None:
        self.cover = cover
        self._check("cover", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        size = _layer_size(images.shape[2:])
        radius = min(size) / 160
        flakes = _scatter(disc_kernels(torch.full_like(strength, radius), radius), strength * self.cover, draws, size)
        images = images.lerp_(images.new_tensor(0.9), 0.25 * strength)
        return images.lerp_(images.new_tensor(1.0), 0.85 * _resize(flakes, images.shape[2:]))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"snow over {strength * self.cover:.0%} of the image"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"over {strength * self.cover:.0%} of the image or more"


class Glare(Mutator):
    """Add a light in the upper half that whitens its centre by up to the share `most`, and veils the rest."""

    name = "glare"

    def __init__(self, most: float = 1.0) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        x, y = coordinates(images.shape[2:])
        squared_distance = (x - per_image(1.8 * draws[:, 0] - 0.9)) ** 2 + (y + per_image(0.3 + 0.6 * draws[:, 1])) ** 2
        glow = 1 - torch.exp(-0.45 / (squared_distance + 0.03))
        return images.lerp_(images.new_tensor(1.0), strength * self.most * glow)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"glare of {strength * self.most:.0%} from the upper {'left' if draws[0] < 0.5 else 'right'}"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.most:.0%} or more"


def _layer_size(size: Sequence[int]) -> Size:
    scale = min(1, _LAYER_SIDE / min(size))
    return round(size[0] * scale), round(size[1] * scale)


def _scatter(kernels: Tensor, cover: Tensor, draws: Tensor, size: Size) -> Tensor:
    """Return opacities with each image's kernel at random places. A larger `cover` only adds places."""
    values = random_field(draws, (2, *size))
    is_place = values[:, :1] < cover / kernels.sum((2, 3), keepdim=True)
    opacities = is_place * (0.5 + 0.5 * values[:, 1:])
    return convolve_each(opacities, kernels, "constant").clamp_(0, 1)


def _resize(layer: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(layer, tuple(size), mode="bilinear")
