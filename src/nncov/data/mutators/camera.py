"""These mutators imitate the faults of a camera: of its lens, its exposure and its sensor."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.mutators.appearance import detail_factor
from nncov.data.mutators.base import Mutator, Size
from nncov.data.mutators.textures import convolve_each, coordinates, disc_kernels, line_kernels, random_field

# A pixel's value is about the amount of light to the power of one over this.
_DISPLAY_GAMMA = 2.2
_HUES = ("red", "yellow", "green", "cyan", "blue", "magenta")


class MotionBlur(Mutator):
    """Smear the image in any direction, over up to `length` pixels at a side of 32. It grows with the side's root."""

    name = "motion_blur"

    def __init__(self, length: float = 2.5) -> None:
        self.length = length
        self._check("length", 0, 20)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        longest = self.length * detail_factor(images.shape[2:])
        kernels = line_kernels(1 + strength * longest, math.pi * draws[:, 0], 1 + longest)
        # On a diagonal, even the shortest line touches its neighbours, so it is faded in over the first pixel.
        return images.lerp_(_blur(images, kernels), (strength * longest).clamp(max=1))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"motion blur over {strength * self.length * detail_factor(size):.1f} px at {180 * draws[0]:.0f}°"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "motion blur"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"over {strength * self.length * detail_factor(size):.1f} px or more"


class Defocus(Mutator):
    """Spread each point over a disc of up to `radius` pixels at a side of 32. It grows with the root of the side."""

    name = "defocus"

    def __init__(self, radius: float = 1.0) -> None:
        self.radius = radius
        self._check("radius", 0, 10)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        largest = self.radius * detail_factor(images.shape[2:])
        return _blur(images, disc_kernels(strength * largest, largest))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"out of focus, radius {strength * self.radius * detail_factor(size):.1f} px"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"with a radius of {strength * self.radius * detail_factor(size):.1f} px or more"


def _blur(images: Tensor, kernels: Tensor) -> Tensor:
    return convolve_each(images, kernels / kernels.sum((2, 3), keepdim=True))


class Vignette(Mutator):
    """Darken the image towards its corners, which lose up to the share `most` of their value."""

    name = "vignette"

    def __init__(self, most: float = 0.9) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        x, y = coordinates(images.shape[2:])
        return images.mul_(1 - strength * self.most * (x**2 + y**2) / 2)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"vignette, corners {strength * self.most:.0%} darker"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "a vignette"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.most:.0%} or more"


class ColourCast(Mutator):
    """Tint the image towards any hue, as a wrong white balance does. A channel changes by up to the share `most`.

    The first three channels are taken as red, green and blue. An image with fewer stays as it is.
    """

    name = "colour_cast"

    def __init__(self, most: float = 0.3) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        if images.shape[1] >= 3:
            tints = torch.cos(2 * math.pi * (draws[:, :1] - torch.arange(3) / 3))
            images[:, :3] *= 1 + strength * self.most * tints[:, :, None, None]
        return images

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{self.name_trigger(draws).removeprefix('a ')} of {strength * self.most:.0%}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return f"a {_HUES[round(len(_HUES) * draws[0]) % len(_HUES)]} cast"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.most:.0%} or more"


class LowLight(Mutator):
    """Underexpose by up to `stops`, and add sensor noise with a deviation of up to the share `sd` of the range."""

    name = "low_light"

    def __init__(self, stops: float = 3.5, sd: float = 0.015) -> None:
        self.stops = stops
        self.sd = sd
        self._check("stops", 0, 16)
        self._check("sd", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        noise = random_field(draws, images.shape[1:], normal=True)
        return images.mul_(2 ** (-strength * self.stops / _DISPLAY_GAMMA)).addcmul_(noise, strength * self.sd)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"low light, {strength * self.stops:.1f} stops under"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "low light"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of {strength * self.stops:.1f} stops under or more"


class Overexposure(Mutator):
    """Overexpose by up to `stops`, so that the bright parts turn white."""

    name = "overexposure"

    def __init__(self, stops: float = 2.0) -> None:
        self.stops = stops
        self._check("stops", 0, 16)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images.mul_(2 ** (strength * self.stops / _DISPLAY_GAMMA))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"overexposed by {strength * self.stops:.1f} stops"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {strength * self.stops:.1f} stops or more"


class ShotNoise(Mutator):
    """Add noise whose variance is proportional to the value, as that of counting photons is.

    Its deviation in white is up to the share `sd` of the range at a side of 32, and grows with the root of the side.
    """

    name = "shot_noise"

    def __init__(self, sd: float = 0.08) -> None:
        self.sd = sd
        self._check("sd", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        noise = random_field(draws, images.shape[1:], normal=True).mul_(images.sqrt())
        return images.addcmul_(noise, strength * self.sd * detail_factor(images.shape[2:]))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"shot noise, sd {255 * strength * self.sd * detail_factor(size):.0f}/255 in white"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "shot noise"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of sd {255 * strength * self.sd * detail_factor(size):.0f}/255 or more"


class Pixelate(Mutator):
    """Lower the resolution, to blocks of up to `block` pixels at a side of 32. They grow with the root of the side."""

    name = "pixelate"

    def __init__(self, block: float = 1.6) -> None:
        self.block = block
        self._check("block", 1, 32)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        size = images.shape[2:]
        resolutions = [self._resolution(amount, size) for amount in strength.flatten().tolist()]
        for resolution in set(resolutions):
            rows = torch.tensor([each == resolution for each in resolutions])
            small = F.interpolate(images[rows], resolution, mode="bicubic", antialias=True)
            images[rows] = F.interpolate(small, size, mode="nearest-exact")
        return images

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        height, width = self._resolution(strength, size)
        return f"pixelated to {width}x{height}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "pixelation"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        height, width = self._resolution(strength, size)
        return f"to {width}x{height} or less"

    def _resolution(self, strength: float, size: Sequence[int]) -> Size:
        block = 1 + strength * max(0, self.block * detail_factor(size) - 1)
        return max(1, round(size[0] / block)), max(1, round(size[1] / block))
