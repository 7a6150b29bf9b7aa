"""These are the mutators of the NLC authors' fuzzer. Their ranges neither start at no change nor follow the size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.image_ops import apply_kernels, gaussian_kernels
from nncov.data.mutators.appearance import Style
from nncov.data.mutators.base import Mutator, Size
from nncov.data.mutators.geometry import Rotate, Scale, Shift
from nncov.data.tensors import upload

_DIRECTIONS = [(right, down) for right in (-5, 0, 5) for down in (-5, 0, 5) if right or down]
_FILTERS = ("box", "Gaussian", "median")


class PaperShift(Shift):
    """Shift by 5 pixels in one of eight directions."""

    def offset(self, strength: float, draws: Sequence[float], size: Size) -> tuple[int, int]:
        return _DIRECTIONS[int(draws[0] * len(_DIRECTIONS))]


class PaperScale(Scale):
    """Shrink to between 95% and 80%."""

    def factor(self, strength: float, draws: Sequence[float]) -> float:
        return 0.95 - 0.15 * strength


class PaperStyle(Style):
    """Take on 40%, 60% or 80% of another seed's style."""

    def share(self, strength: Tensor) -> Tensor:
        return 0.4 + 0.2 * (3 * strength).floor().clamp(max=2)


class PaperContrast(Mutator):
    """Multiply the values by 0.8 to 2."""

    name = "contrast"
    takes_device_images = True

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        factors = 1 + strength * torch.where(draws[:, 0] < 1 / 6, -0.2, 1).view_as(strength)
        return images * upload(factors, images.device)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"contrast {strength * (-0.2 if draws[0] < 1 / 6 else 1):+.0%}"


class PaperBrightness(Mutator):
    """Add 10 to 70 levels of 255."""

    name = "brightness"
    takes_device_images = True

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images + upload((10 + 60 * strength) / 255, images.device)

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"brightness +{10 + 60 * strength:.0f}/255"


class PaperBlur(Mutator):
    """Apply a box, Gaussian or median filter of 3 or 5 pixels."""

    name = "blur"
    takes_device_images = True

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        filter_indices = (len(_FILTERS) * draws[:, 0]).long()
        widths = torch.where(strength.flatten() >= 0.5, 5, 3)
        for index, width in set(zip(filter_indices.tolist(), widths.tolist(), strict=True)):
            rows = upload(((filter_indices == index) & (widths == width)).nonzero()[:, 0], images.device)
            images[rows] = _smooth(images[rows], _FILTERS[index], width)
        return images

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{_FILTERS[int(len(_FILTERS) * draws[0])]} blur of {5 if strength >= 0.5 else 3} px"


def paper_mutators() -> list[Mutator]:
    """Make the paper's mutators, in the order in which they are applied."""
    return [PaperShift(), PaperScale(), Rotate(30), PaperStyle(), PaperBlur(), PaperContrast(), PaperBrightness()]


def _smooth(images: Tensor, filter_name: str, width: int) -> Tensor:
    if filter_name == "median":
        padded = F.pad(images, (width // 2,) * 4, mode="replicate")
        return padded.unfold(2, width, 1).unfold(3, width, 1).flatten(4).median(4).values
    if filter_name == "box":
        return apply_kernels(images, torch.ones(len(images), width))
    sigma = torch.full((len(images),), 0.35 + 0.15 * width)
    # Kernels reach three times `largest`, rounded up, so this gives them `width` entries.
    return apply_kernels(images, gaussian_kernels(sigma, largest=(width // 2 - 0.5) / 3))
