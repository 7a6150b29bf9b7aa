"""The contract that every mutator keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from nncov.config.parameters import Parameterised

DRAWS = 4

Size = tuple[int, int]


class Change(Parameterised, ABC):
    """What the mutators of pictures, texts and rows share: each is a pure function of a strength and four draws.

    That lets a mutant be stored as its steps, made again at any time, and shrunk by lowering the strength.
    """

    geometric: ClassVar[bool] = False
    """It moves the content. A mutant has at most one such step, and is compared with its seed moved alike."""
    graded: ClassVar[bool] = True
    """Its strength matters."""

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        """The step in words. `size` is a picture's height and width."""
        return f"{self.name} at {strength:.0%}"


class Mutator(Change):
    """A change to pictures."""

    def prepare(self, seeds: Callable[[Tensor], Tensor], count: int) -> None:
        """Called once. `seeds(rows)` gives any of the `count` seeds as pictures."""

    @abstractmethod
    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        """Change float (inputs, colours, height, width) in [0, 1]. The result is clipped and rounded afterwards.

        `strength` is (inputs, 1, 1, 1), from 0 (no change) to 1. `draws` is (inputs, 4), uniform in [0, 1).
        """


def signs(draws: Tensor) -> Tensor:
    """-1 or 1 for each input, by its first draw."""
    return (draws[:, 0] >= 0.5).view(-1, 1, 1, 1) * 2.0 - 1


def sign(draws: Sequence[float]) -> int:
    return 1 if draws[0] >= 0.5 else -1
