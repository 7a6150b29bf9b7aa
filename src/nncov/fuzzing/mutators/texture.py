"""Mutators of detail and texture."""

import io
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from nncov.fuzzing.mutators.base import Mutator, Size

SMALL_SIDE = 32


def growth(size: Sequence[int]) -> float:
    """How much more detail a picture of this size can spare than one of 32 pixels."""
    return math.sqrt(min(size) / SMALL_SIDE)


def filtered(images: Tensor, kernels: Tensor) -> Tensor:
    """Each picture convolved along both axes with its own row of `kernels`, which has an odd length."""
    count, colours, reach = *images.shape[:2], kernels.shape[1] // 2
    weights = (kernels / kernels.sum(1, keepdim=True)).repeat_interleave(colours, dim=0)
    planes = F.pad(images, (reach,) * 4, mode="replicate").flatten(0, 1)[None]
    for shape in ((-1, 1), (1, -1)):
        planes = F.conv2d(planes, weights.view(count * colours, 1, *shape), groups=count * colours)
    return planes.view_as(images)


def gaussians(sigma: Tensor, largest: float) -> Tensor:
    """The width follows `largest`, so that a picture's result does not depend on the rest of its batch."""
    reach = math.ceil(3 * largest)
    return torch.exp(-((torch.arange(-reach, reach + 1) / sigma.view(-1, 1).clamp(min=1e-3)) ** 2) / 2)


class Blur(Mutator):
    """Gaussian, up to `sigma` pixels at a side of 32, growing with the root of the side."""

    name = "blur"

    def __init__(self, sigma: float = 0.5) -> None:
        self.sigma = sigma
        self._check("sigma", 0, 10)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        largest = self.sigma * growth(images.shape[2:])
        return filtered(images, gaussians(strength * largest, largest))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"blurred, sigma {strength * self.sigma * growth(size):.2f} px"


class Noise(Mutator):
    """Gaussian, with a standard deviation of up to the share `sd` of the range."""

    name = "noise"

    def __init__(self, sd: float = 0.03) -> None:
        self.sd = sd
        self._check("sd", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        generators = (np.random.default_rng(key) for key in (draws[:, :2] * 10_000).round().long().tolist())
        noise = np.stack([generator.standard_normal(images.shape[1:], np.float32) for generator in generators])
        return images.addcmul(torch.from_numpy(noise), strength * self.sd)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"noise, sd {255 * strength * self.sd:.1f}/255"


class Jpeg(Mutator):
    """Saved and read again, down to `quality` at a side of 32 and less on larger pictures."""

    name = "jpeg"

    def __init__(self, quality: int = 70) -> None:
        self.quality = quality
        self._check("quality", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        pixels = (images * 255).round().to(torch.uint8).movedim(1, -1).contiguous().numpy()
        for picture, amount in zip(pixels, strength.flatten().tolist(), strict=True):
            for plane in [picture] if picture.shape[2] == 3 else np.moveaxis(picture, 2, 0):
                file = io.BytesIO()
                Image.fromarray(plane).save(file, "JPEG", quality=self._quality(amount, plane.shape[:2]), subsampling=0)
                plane[...] = np.asarray(Image.open(file, formats=["JPEG"]))
        return torch.from_numpy(pixels).movedim(-1, 1) / 255

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"JPEG quality {self._quality(strength, size)}"

    def _quality(self, strength: float, size: Sequence[int]) -> int:
        lowest = min(self.quality / growth(size), 95) if min(size) < SMALL_SIDE else self.quality / min(2, growth(size))
        return max(1, round(100 - strength * (100 - lowest)))


class Occlusion(Mutator):
    """A square of one grey, up to the share `side` of the shorter side."""

    name = "occlusion"

    def __init__(self, side: float = 0.125) -> None:
        self.side = side
        self._check("side", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        for image, amount, own in zip(images, strength.flatten().tolist(), draws.tolist(), strict=True):
            side, top, left = self._square(amount, own, images.shape[2:])
            image[:, top : top + side, left : left + side] = own[2]
        return images

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        side, top, left = self._square(strength, draws, size)
        return f"{side} px square at x={left}, y={top}"

    def _square(self, strength: float, draws: Sequence[float], size: Sequence[int]) -> tuple[int, int, int]:
        side = round(strength * self.side * min(size))
        top, left = (int(draw * (length - side + 1)) for draw, length in zip(draws, size, strict=False))
        return side, top, left


class Style(Mutator):
    """Moves each colour's mean, and its spread in coarse and in fine detail, towards another seed's."""

    name = "style"

    def __init__(self, most: float = 0.4) -> None:
        self.most = most
        self._check("most", 0, 1)

    def prepare(self, seeds: Callable[[Tensor], Tensor], count: int) -> None:
        self._seeds, self._count = seeds, count

    def share(self, strength: Tensor) -> Tensor:
        return strength * self.most

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        donors = self._seeds((draws[:, 0].double() * self._count).long().clamp(max=self._count - 1))
        (_, *bands), (styled, *wanted) = _bands(images), _bands(donors)
        for own, theirs in zip(bands, wanted, strict=True):
            # A nearly flat band holds only noise, which must not be blown up.
            styled = styled + own * (_spread(theirs) / _spread(own)).clamp(0.5, 2)
        return images.lerp(styled, self.share(strength))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{float(self.share(torch.tensor(strength))):.0%} of another seed's colours and texture"


def _bands(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the coarse detail and the fine detail, which add up to the picture."""
    sigma = growth(images.shape[2:])
    mean = images.mean((2, 3), keepdim=True)
    smooth = filtered(images, gaussians(torch.full((len(images),), sigma), sigma))
    return mean, smooth - mean, images - smooth


def _spread(band: Tensor) -> Tensor:
    return band.square().mean((2, 3), keepdim=True).sqrt() + 1e-4
