"""The mutators of the NLC authors' fuzzer. Their ranges do not start at "no change", nor follow the size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.image_ops import apply_kernels, gaussian_kernels
from nncov.data.mutators.base import Mutator, Size
from nncov.data.mutators.geometry import Rotate, Scale, Shift
from nncov.data.mutators.texture import Style

_DIRECTIONS = [(right, down) for right in (-5, 0, 5) for down in (-5, 0, 5) if right or down]


class PaperShift(Shift):
    def offset(self, strength: float, draws: Sequence[float], size: Size) -> tuple[int, int]:
        return _DIRECTIONS[int(draws[0] * len(_DIRECTIONS))]


class PaperScale(Scale):
    def factor(self, strength: float, draws: Sequence[float]) -> float:
        return 0.95 - 0.15 * strength


class PaperStyle(Style):
    def share(self, strength: Tensor) -> Tensor:
        return 0.4 + 0.2 * (3 * strength).floor().clamp(max=2)


class PaperContrast(Mutator):
    """Values are multiplied by 0.8 to 2."""

    name = "contrast"

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images * (1 + strength * torch.where(draws[:, 0] < 1 / 6, -0.2, 1).view_as(strength))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"contrast {strength * (-0.2 if draws[0] < 1 / 6 else 1):+.0%}"


class PaperBrightness(Mutator):
    name = "brightness"

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images + (10 + 60 * strength) / 255

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"brightness +{10 + 60 * strength:.0f}/255"


class PaperBlur(Mutator):
    """A box, Gaussian or median filter of 3 or 5 pixels."""

    name = "blur"

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        kinds, wide = (3 * draws[:, 0]).long(), strength.flatten() >= 0.5
        for kind, width in {(int(k), 5 if w else 3) for k, w in zip(kinds, wide, strict=True)}:
            rows = (kinds == kind) & (wide == (width == 5))
            images[rows] = _smoothed(images[rows], kind, width)
        return images

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"{('box', 'Gaussian', 'median')[int(3 * draws[0])]} blur of {5 if strength >= 0.5 else 3} px"


def paper_mutators() -> list[Mutator]:
    return [PaperShift(), PaperScale(), Rotate(30), PaperStyle(), PaperBlur(), PaperContrast(), PaperBrightness()]


def _smoothed(images: Tensor, kind: int, width: int) -> Tensor:
    if kind == 2:
        padded = F.pad(images, (width // 2,) * 4, mode="replicate")
        return padded.unfold(2, width, 1).unfold(3, width, 1).flatten(4).median(4).values
    sigma = torch.full((len(images),), 0.35 + 0.15 * width)
    return apply_kernels(
        images, gaussian_kernels(sigma, (width // 2 - 0.5) / 3) if kind else torch.ones(len(images), width)
    )
