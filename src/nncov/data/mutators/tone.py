"""Mutators that map each value on its own."""

from collections.abc import Sequence

from torch import Tensor

from nncov.data.mutators.base import Mutator, Size, sign, signs


class Contrast(Mutator):
    """Stretched or flattened about the picture's mean, by up to the factor `most`."""

    name = "contrast"

    def __init__(self, most: float = 1.4) -> None:
        self.most = most
        self._check("most", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images.mean((1, 2, 3), keepdim=True).lerp(images, self.most ** (signs(draws) * strength))

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"contrast {self.most ** (sign(draws) * strength) - 1:+.0%}"


class Brightness(Mutator):
    """Up to the share `most` of the range is added or taken away."""

    name = "brightness"

    def __init__(self, most: float = 0.1) -> None:
        self.most = most
        self._check("most", 0, 1)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images + signs(draws) * strength * self.most

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"brightness {255 * sign(draws) * strength * self.most:+.0f}/255"


class Gamma(Mutator):
    """Raised to a power from 1 / `most` to `most`."""

    name = "gamma"

    def __init__(self, most: float = 1.4) -> None:
        self.most = most
        self._check("most", 1, 100)

    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        return images.clamp(min=1e-12).log_().mul_(self.most ** (signs(draws) * strength)).exp_()

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        return f"gamma {self.most ** (sign(draws) * strength):.2f}"
