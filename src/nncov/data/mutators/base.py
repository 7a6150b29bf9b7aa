"""These base classes state the contract that every mutator keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from nncov.config.specs import Parameterised

# The number of random values that each step of a mutation gets.
DRAWS = 4

Size = tuple[int, int]
"""An image's height and width."""


class BaseMutator(Parameterised, ABC):
    """This is the base of all mutators. Each is a pure function of an input, a strength and four random draws.

    That lets a mutant be stored as its steps, made again at any time, and shrunk by lowering the strength.
    """

    geometric: ClassVar[bool] = False
    """Whether it moves the content. A mutant has at most one such step, and is compared with its seed moved alike."""
    graded: ClassVar[bool] = True
    """Whether the strength has any effect."""

    def describe(self, strength: float, draws: Sequence[float], size: Size) -> str:
        """Put one step into words, for reports. `size` is an image's height and width."""
        return f"{self.name} at {strength:.0%}"

    def name_trigger(self, draws: Sequence[float]) -> str:
        """Name what a step does at any strength, such as "lower contrast". Causes group findings by this name."""
        return self.name

    def describe_threshold(self, strength: float, draws: Sequence[float], size: Size) -> str:
        """Put this strength and all greater ones into words that can follow the name of the trigger."""
        return f"at a strength of {strength:.0%} or more"


class Mutator(BaseMutator):
    """Subclass this to add a mutator of images. Give it a `name`, and implement `apply`.

    Example:
        >>> class Darken(nncov.Mutator):
        ...     name = "darken"
        ...
        ...     def apply(self, images, strength, draws):
        ...         return images * (1 - 0.3 * strength)
    """

    takes_device_images: ClassVar[bool] = False
    """Whether `apply` gets its images on the model's device. Its other arguments are always on the CPU."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A class with its own `apply` may have been written for the CPU, whatever it inherits from.
        if "apply" in vars(cls) and "takes_device_images" not in vars(cls):
            cls.takes_device_images = False

    def prepare(self, seeds: Callable[[Tensor], Tensor], count: int) -> None:
        """Look at the seeds once, before the first call of `apply`.

        Args:
            seeds: A function from a tensor of seed indices to those seeds, as images.
            count: The number of seeds.
        """

    @abstractmethod
    def apply(self, images: Tensor, strength: Tensor, draws: Tensor) -> Tensor:
        """Change a batch of images.

        Args:
            images: Floats in [0, 1], of shape (inputs, channels, height, width). They may be changed in place.
            strength: Values from 0 (no change) to 1, of shape (inputs, 1, 1, 1).
            draws: Random values, uniform in [0, 1), of shape (inputs, 4).

        Returns:
            The changed images. They are clipped and rounded afterwards.
        """


def draw_signs(draws: Tensor) -> Tensor:
    """Return -1 or 1 for each image of a batch, by its first draw."""
    return (draws[:, 0] >= 0.5).view(-1, 1, 1, 1) * 2.0 - 1


def draw_sign(draws: Sequence[float]) -> int:
    """Return -1 or 1 for one input, by its first draw."""
    return 1 if draws[0] >= 0.5 else -1
