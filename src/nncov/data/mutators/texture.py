"""Mutators of detail and texture."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nncov.data.image_ops import apply_kernels, gaussian_kernels, jpeg_round_trip
from nncov.data.mutators.base import Mutator, Size

SMALL_SIDE = 32
NOISE_PATTERNS = 2**18


def growth(size: Sequence[int]) -> float:
    """How much more detail a picture of this size can spare than one of 32 pixels."""
    return math.sqrt(min(size) / SMALL_SIDE)


class Blur(Mutator):
    """Gaussian, up to `sigma` pixels at a side of 32, growing with the root of the side."""

    name = "blur"

    def __init__(self, sigma: float = 0.5) -> None:
        self.sigma = sigma
        self._check("sigma", 0, 10)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        largest = self.sigma * growth(images.shape[2:])
        return apply_kernels(images, gaussian_kernels(strength * largest, largest))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"blurred, sigma {strength * self.sigma * growth(size):.2f} px"


class Noise(Mutator):
    """Gaussian, with a standard deviation of up to the share `sd` of the range."""

    name = "noise"

    def __init__(self, sd: float = 0.03) -> None:
        self.sd = sd
        self._check("sd", 0, 1)

    def prepare(self, seeds: Callable[[Tensor], Tensor], count: int) -> None:
        """Each step takes a stretch of one fixed sequence, which is far faster than drawing its own."""
        size = seeds(torch.tensor([0])).numel()
        sequence = np.random.default_rng(0).standard_normal(size + NOISE_PATTERNS, np.float32)
        self._patterns = torch.from_numpy(sequence).unfold(0, size, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        starts = ((draws[:, 0].double() + draws[:, 1] / 10_000) * NOISE_PATTERNS).long()
        return images.addcmul_(self._patterns.index_select(0, starts).view_as(images), strength * self.sd)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"noise, sd {255 * strength * self.sd:.1f}/255"


class Jpeg(Mutator):
    """Saved and read again, down to `quality` at a side of 32 and less on larger pictures."""

    name = "jpeg"

    def __init__(self, quality: int = 70) -> None:
        self.quality = quality
        self._check("quality", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return jpeg_round_trip(
            images, [self._quality(amount, images.shape[2:]) for amount in strength.flatten().tolist()]
        )

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"JPEG quality {self._quality(strength, size)}"

    def _quality(self, strength: float, size: Sequence[int]) -> int:
        lowest = min(self.quality / growth(size), 95) if min(size) < SMALL_SIDE else self.quality / min(2, growth(size))
        return max(round(lowest), 1, 5 * round(20 - strength * (100 - lowest) / 5))  # Few values make few files.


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
        self._styles: dict[int, Tensor] = {}

    def share(self, strength: Tensor) -> Tensor:
        return strength * self.most

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        donors = (draws[:, 0].double() * self._count).long().clamp(max=self._count - 1).tolist()
        if new := list(set(donors) - self._styles.keys()):
            mean, coarse, fine = _bands(self._seeds(torch.tensor(new)))
            self._styles |= zip(new, torch.stack([mean, _spread(coarse), _spread(fine)], dim=1), strict=True)
        styled, *wanted = torch.stack([self._styles[donor] for donor in donors], dim=1)
        for band, spread in zip(_bands(images)[1:], wanted, strict=True):
            # A nearly flat band holds only noise, which must not be blown up.
            styled = styled.addcmul(band, (spread / _spread(band)).clamp(0.5, 2))
        return images.lerp_(styled, self.share(strength))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{float(self.share(torch.tensor(strength))):.0%} of another seed's colours and texture"


def _bands(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the coarse detail and the fine detail, which add up to the picture."""
    sigma = growth(images.shape[2:])
    mean = images.mean((2, 3), keepdim=True)
    smooth = apply_kernels(images, gaussian_kernels(torch.full((len(images),), sigma), sigma))
    return mean, smooth - mean, images - smooth


def _spread(band: Tensor) -> Tensor:
    spread: Tensor = band.norm(dim=(2, 3), keepdim=True) / band[0, 0].numel() ** 0.5
    return spread + 1e-4
