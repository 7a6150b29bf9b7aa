"""A place in one forward pass where values can be measured."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Role = Literal["weighted", "activation", "module", "tokens"]
Key = tuple[Role, str]


@dataclass(frozen=True, eq=False)
class SiteView:
    """A tensor, and what is known of its axes."""

    tensor: Tensor
    feature_axis: int
    batch_axis: int | None = None
    lengths: Tensor | None = None
    """For an unpacked sequence, the number of real steps of each input."""


@dataclass(frozen=True, eq=False)
class Site:
    role: Role
    name: str
    kind: str
    """The module type or the function, for people to read."""
    output: SiteView
    source: SiteView | None = None
    """The input of a weighted layer."""
    window: tuple[int, int] | None = None
    """A convolution's stride, and twice its padding minus its reach, along its first axis."""

    @property
    def key(self) -> Key:
        return self.role, self.name
