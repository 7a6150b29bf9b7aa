"""These mutators change an image's tones, detail and texture, and leave its content in place."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nncov.data.image_ops import apply_kernels, gaussian_kernels, jpeg_round_trip
from nncov.data.mutators.base import Mutator, Size, draw_sign, draw_signs
from nncov.data.tensors import upload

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
    takes_device_images = True

    def __init__(self, most: float = 1.4) -> None:
        self.most = most
        self._check("most", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        factors = upload(self.most ** (draw_signs(draws) * strength), images.device)
        return images.mean((1, 2, 3), keepdim=True).lerp(images, factors)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"contrast {self.most ** (draw_sign(draws) * strength) - 1:+.0%}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "higher contrast" if draw_sign(draws) > 0 else "lower contrast"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {abs(self.most ** (draw_sign(draws) * strength) - 1):.0%} or more"


class Brightness(Mutator):
    """Add or subtract up to the share `most` of the range."""

    name = "brightness"
    takes_device_images = True

    def __init__(self, most: float = 0.1) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images + upload(draw_signs(draws) * strength * self.most, images.device)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"brightness {255 * draw_sign(draws) * strength * self.most:+.0f}/255"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "higher brightness" if draw_sign(draws) > 0 else "lower brightness"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"by {255 * strength * self.most:.0f}/255 or more"


class Gamma(Mutator):
    """Raise the values to a power from 1 / `most` to `most`."""

    name = "gamma"
    takes_device_images = True

    def __init__(self, most: float = 1.4) -> None:
        self.most = most
        self._check("most", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        powers = upload(self.most ** (draw_signs(draws) * strength), images.device)
        return images.clamp(min=1e-12).log_().mul_(powers).exp_()

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"gamma {self.most ** (draw_sign(draws) * strength):.2f}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        return "darkening by gamma" if draw_sign(draws) > 0 else "lightening by gamma"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{self.most ** (draw_sign(draws) * strength):.2f} or {'more' if draw_sign(draws) > 0 else 'less'}"


class Blur(Mutator):
    """Blur with a Gaussian of up to `sigma` pixels at a side of 32. It grows with the root of the side."""

    name = "blur"
    takes_device_images = True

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
    takes_device_images = True
    _sequence = torch.zeros(0)

    def __init__(self, sd: float = 0.03) -> None:
        self.sd = sd
        self._check("sd", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        starts = ((draws[:, 0].double() + draws[:, 1] / 10_000) * NOISE_PATTERNS).long()
        noise = self._patterns(images[0].numel(), images.device)[upload(starts, images.device)]
        return images.addcmul_(noise.view_as(images), upload(strength * self.sd, images.device))

    def _patterns(self, size: int, device: torch.device) -> Tensor:
        """Return the stretches of one long sequence of noise. Taking one is far faster than drawing anew."""
        if len(self._sequence) < size + NOISE_PATTERNS:
            # A longer sequence starts with the same values, so the order of the images does not matter.
            sequence = np.random.default_rng(0).standard_normal(size + NOISE_PATTERNS, np.float32)
            self._sequence = torch.from_numpy(sequence)
        self._sequence = self._sequence.to(device)
        return self._sequence.unfold(0, size, 1)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"noise, sd {255 * strength * self.sd:.1f}/255"

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"of sd {255 * strength * self.sd:.1f}/255 or more"


class Jpeg(Mutator):
    """Compress as JPEG, down to `quality` at a side of 32, and further on larger images."""

    name = "jpeg"
    takes_device_images = True

    def __init__(self, quality: int = 70) -> None:
        self.quality = quality
        self._check("quality", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        size = tuple(images.shape[2:])
        return jpeg_round_trip(images, [self._quality(amount, size) for amount in strength.flatten().tolist()])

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
    takes_device_images = True

    def __init__(self, side: float = 0.125) -> None:
        self.side = side
        self._check("side", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        height, width = images.shape[2:]
        steps = zip(strength.flatten().tolist(), draws.tolist(), strict=True)
        squares = [(*self._square(amount, values, (height, width)), values[2]) for amount, values in steps]
        on_device = upload(torch.from_numpy(np.array(squares, np.float32)), images.device)
        side, top, left, grey = on_device.T.reshape(4, -1, 1, 1, 1)
        rows = torch.arange(height, device=images.device)[:, None] - top
        columns = torch.arange(width, device=images.device) - left
        is_covered = ((rows >= 0) & (rows < side)).to(images) * ((columns >= 0) & (columns < side)).to(images)
        return images.lerp_(grey.to(images), is_covered)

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
        return side, int(draws[0] * (size[0] - side + 1)), int(draws[1] * (size[1] - side + 1))


class Style(Mutator):
    """Move each channel's mean, and the spread of its coarse and fine detail, towards another seed's."""

    name = "style"
    takes_device_images = True

    def __init__(self, most: float = 0.4) -> None:
        self.most = most
        self._check("most", 0, 1)

    def prepare(self, seeds: Callable[[Tensor], Tensor], count: int) -> None:
        self._seeds = seeds
        self._count = count
        self._styles: Tensor | None = None
        self._has_style = np.zeros(count, bool)

    def share(self, strength: Tensor) -> Tensor:
        """Return how far the image moves towards the other seed's style."""
        return strength * self.most

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        donors = (draws[:, 0].double() * self._count).long().clamp(max=self._count - 1)
        styled, *donor_spreads = self._donor_styles(donors, images).unbind(1)
        for band, spread in zip(_split_bands(images)[1:], donor_spreads, strict=True):
            # A nearly flat band holds only noise, which must not be blown up.
            styled = styled.addcmul(band, (spread / _root_mean_square(band)).clamp(0.5, 2))
        return images.lerp_(styled, upload(self.share(strength), images.device))

    def _donor_styles(self, donors: Tensor, images: Tensor) -> Tensor:
        """Return the means and the two spreads of these seeds. A seed is measured when it is first needed."""
        device = images.device
        if self._styles is None:
            self._styles = images.new_empty((self._count, 3, images.shape[1], 1, 1))
        self._styles = self._styles.to(device)
        new_donors = torch.from_numpy(np.unique(donors.numpy()[~self._has_style[donors.numpy()]]))
        if len(new_donors):
            mean, coarse, fine = _split_bands(upload(self._seeds(new_donors), device))
            styles = torch.stack([mean, _root_mean_square(coarse), _root_mean_square(fine)], dim=1)
            self._styles[upload(new_donors, device)] = styles
            self._has_style[new_donors.numpy()] = True
        return self._styles[upload(donors, device)]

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
