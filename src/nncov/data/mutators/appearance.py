"""These mutators change an image's tones, detail and texture, and leave its content in place."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nncov.data.image_ops import apply_kernels, gaussian_kernels, jpeg_round_trip
from nncov.data.mutators.base import Mutator, Size, draw_sign, draw_signs

SMALL_SIDE = 32
NOISE_PATTERNS = 2**18
_NINTHS = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the centre", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)


def detail_factor(size: Sequence[int]) -> float:
    """Return how much more detail an image of this size can lose than one of 32 pixels."""
    return math.sqrt(min(size) / SMALL_SIDE)


class Contrast(Mutator):
    """Stretch or flatten the values about the image's mean, by up to the factor `most`."""

    name = "contrast"

    def __init__(self, most: float = 1.4) -> None:
        self.most = most
        self._check("most", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images.mean((1, 2, 3), keepdim=True).lerp(images, self.most ** (draw_signs(draws) * strength))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"contrast {self.most ** (draw_sign(draws) * strength) - 1:+.0%}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "higher contrast" if draw_sign(draws) > 0 else "lower contrast"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {abs(self.most ** (draw_sign(draws) * strength) - 1):.0%} or more"


class Brightness(Mutator):
    """Add or subtract up to the share `most` of the range."""

    name = "brightness"

    def __init__(self, most: float = 0.1) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images + draw_signs(draws) * strength * self.most

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"brightness {255 * draw_sign(draws) * strength * self.most:+.0f}/255"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "higher brightness" if draw_sign(draws) > 0 else "lower brightness"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {255 * strength * self.most:.0f}/255 or more"


class Gamma(Mutator):
    """Raise the values to a power from 1 / `most` to `most`."""

    name = "gamma"

    def __init__(self, most: float = 1.4) -> None:
        self.most = most
        self._check("most", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images.clamp(min=1e-12).log_().mul_(self.most ** (draw_signs(draws) * strength)).exp_()

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"gamma {self.most ** (draw_sign(draws) * strength):.2f}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "darkening by gamma" if draw_sign(draws) > 0 else "lightening by gamma"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{self.most ** (draw_sign(draws) * strength):.2f} or {'more' if draw_sign(draws) > 0 else 'less'}"


class Blur(Mutator):
    """Blur with a Gaussian of up to `sigma` pixels at a side of 32. It grows with the root of the side."""

    name = "blur"

    def __init__(self, sigma: float = 0.5) -> None:
        self.sigma = sigma
        self._check("sigma", 0, 10)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        largest = self.sigma * detail_factor(images.shape[2:])
        return apply_kernels(images, gaussian_kernels(strength * largest, largest))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"blurred, sigma {strength * self.sigma * detail_factor(size):.2f} px"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of sigma {strength * self.sigma * detail_factor(size):.2f} px or more"


class Noise(Mutator):
    """Add Gaussian noise, with a standard deviation of up to the share `sd` of the range."""

    name = "noise"
    _sequence = torch.zeros(0)

    def __init__(self, sd: float = 0.03) -> None:
        self.sd = sd
        self._check("sd", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        starts = ((draws[:, 0].double() + draws[:, 1] / 10_000) * NOISE_PATTERNS).long()
        noise = self._patterns(images[0].numel()).index_select(0, starts)
        return images.addcmul_(noise.view_as(images), strength * self.sd)

    def _patterns(self, size: int) -> Tensor:
        """Return the stretches of one long sequence of noise. Taking one is far faster than drawing anew."""
        if len(self._sequence) < size + NOISE_PATTERNS:
            # A longer sequence starts with the same values, so the order of the images does not matter.
            sequence = np.random.default_rng(0).standard_normal(size + NOISE_PATTERNS, np.float32)
            self._sequence = torch.from_numpy(sequence)
        return self._sequence.unfold(0, size, 1)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"noise, sd {255 * strength * self.sd:.1f}/255"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of sd {255 * strength * self.sd:.1f}/255 or more"


class Jpeg(Mutator):
    """Compress as JPEG, down to `quality` at a side of 32, and further on larger images."""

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

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "JPEG compression"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"at quality {self._quality(strength, size)} or less"

    def _quality(self, strength: float, size: Sequence[int]) -> int:
        lowest = (
            min(self.quality / detail_factor(size), 95)
            if min(size) < SMALL_SIDE
            else self.quality / min(2, detail_factor(size))
        )
        # Qualities are multiples of 5, because images of one quality are encoded together.
        return max(round(lowest), 1, 5 * round(20 - strength * (100 - lowest) / 5))


class Occlusion(Mutator):
    """Cover the image with a grey square of up to the share `side` of the shorter side."""

    name = "occlusion"

    def __init__(self, side: float = 0.125) -> None:
        self.side = side
        self._check("side", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        for image, amount, image_draws in zip(images, strength.flatten().tolist(), draws.tolist(), strict=True):
            side, top, left = self._square(amount, image_draws, images.shape[2:])
            image[:, top : top + side, left : left + side] = image_draws[2]
        return images

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        side, top, left = self._square(strength, draws, size)
        return f"{side} px square at x={left}, y={top}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return f"an occlusion {_NINTHS[int(3 * draws[0])][int(3 * draws[1])]}"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"with a side of {self._square(strength, draws, size)[0]} px or more"

    def _square(self, strength: float, draws: Sequence[float], size: Sequence[int]) -> tuple[int, int, int]:
        """Return the square's side, and the row and column of its top left corner."""
        side = round(strength * self.side * min(size))
        top, left = (int(draw * (length - side + 1)) for draw, length in zip(draws, size, strict=False))
        return side, top, left


class Style(Mutator):
    """Move each channel's mean, and the spread of its coarse and fine detail, towards another seed's."""

    name = "style"

    def __init__(self, most: float = 0.4) -> None:
        self.most = most
        self._check("most", 0, 1)

    def prepare(self, seeds: Callable[[Tensor], Tensor], count: int) -> None:
        self._seeds = seeds
        self._count = count
        self._styles: dict[int, Tensor] = {}

    def share(self, strength: Tensor) -> Tensor:
        """Return how far the image moves towards the other seed's style."""
        return strength * self.most

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        donors = (draws[:, 0].double() * self._count).long().clamp(max=self._count - 1).tolist()
        new_donors = list(set(donors) - self._styles.keys())
        if new_donors:
            mean, coarse, fine = _split_bands(self._seeds(torch.tensor(new_donors)))
            self._styles |= zip(
                new_donors, torch.stack([mean, _root_mean_square(coarse), _root_mean_square(fine)], dim=1), strict=True
            )
        styled, *donor_spreads = torch.stack([self._styles[donor] for donor in donors], dim=1)
        for band, spread in zip(_split_bands(images)[1:], donor_spreads, strict=True):
            # A nearly flat band holds only noise, which must not be blown up.
            styled = styled.addcmul(band, (spread / _root_mean_square(band)).clamp(0.5, 2))
        return images.lerp_(styled, self.share(strength))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{float(self.share(torch.tensor(strength))):.0%} of another seed's colours and texture"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "another seed's style"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"at {float(self.share(torch.tensor(strength))):.0%} or more"


def _split_bands(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split images into their mean, their coarse detail and their fine detail, which add up to the images."""
    sigma = detail_factor(images.shape[2:])
    mean = images.mean((2, 3), keepdim=True)
    smooth = apply_kernels(images, gaussian_kernels(torch.full((len(images),), sigma), sigma))
    return mean, smooth - mean, images - smooth


def _root_mean_square(band: Tensor) -> Tensor:
    """Return the spread of each channel of a band, kept above zero so that it can divide."""
    spread: Tensor = band.norm(dim=(2, 3), keepdim=True) / band[0, 0].numel() ** 0.5
    return spread + 1e-4
