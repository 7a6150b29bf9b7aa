"""Whether a mutant is still near enough to its seed to keep the seed's label."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from nncov.parameters import Parameterised


class Validity(Parameterised, ABC):
    steps: int
    """The longest chain."""
    repeats: ClassVar[bool]
    """A mutator may occur in a chain more than once."""

    @abstractmethod
    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        """For pictures in [0, 1]. `seeds` have been moved as their mutants have."""


class Conservative(Validity):
    """All of: a root mean square change of at most `rms`; a change beyond `change` in at most the share `area`
    of the values; and a correlation with the seed of at least `correlation`, which protects faint pictures.
    """

    name, repeats = "validity", False

    def __init__(
        self, rms: float = 0.1, change: float = 0.25, area: float = 0.03, correlation: float = 0.93, steps: int = 4
    ) -> None:
        self.rms, self.change, self.area, self.correlation, self.steps = rms, change, area, correlation, steps
        for key in ("rms", "change", "area"):
            self._check(key, 0, 1)
        self._check("correlation", -1, 1)
        self._check("steps", 1, 16)

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        a, b = mutants.flatten(1), seeds.flatten(1)
        change = (a - b).abs_()
        near = change.norm(dim=1) <= self.rms * change.shape[1] ** 0.5
        local = change.gt_(self.change).mean(1) <= self.area
        a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
        spread = b.norm(dim=1)
        # A seed of one colour has no structure to keep.
        alike = ((a * b).sum(1) >= self.correlation * a.norm(dim=1) * spread) | (spread < 1e-4)
        valid: Tensor = near & local & alike
        return valid


class Paper(Validity):
    """Fewer than the share `alpha` of the non-zero values changed, or none changed by more than `beta`."""

    name, repeats = "validity", True

    def __init__(self, alpha: float = 0.4, beta: float = 0.8, steps: int = 16) -> None:
        self.alpha, self.beta, self.steps = alpha, beta, steps
        self._check("alpha", 0, 1)
        self._check("beta", 0, 1)
        self._check("steps", 1, 64)

    def holds(self, mutants: Tensor, seeds: Tensor) -> Tensor:
        change = (mutants - seeds).abs().flatten(1)
        few = (change > 1e-6).sum(1) < self.alpha * (seeds.flatten(1) > 0).sum(1)
        return few | (change.amax(1) <= self.beta + 1e-6)
