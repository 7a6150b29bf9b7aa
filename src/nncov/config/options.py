"""The keyword arguments shared by every function that runs a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nncov.data.classes import ClassesLike
from nncov.errors import UsageError, suggest_choice
from nncov.io.files import PathLike

Progress = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class ModelOptions:
    """Each has the meaning of the flag of the same name; docs/api.md lists them."""

    weights: PathLike | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    image_size: int | tuple[int, int] | None = None
    bounds: tuple[float, float] | None = None
    task: str = "auto"
    encode: str | Callable[[Any], Any] | None = None
    label: str | None = None
    text: str | Sequence[str] | None = None
    columns: str | Sequence[str] | None = None
    layers: str | Sequence[str] | None = None
    activations: bool = False
    reduce: str = "mean"
    trace: str | None = None
    mask: Callable[[Any], torch.Tensor] | None = None
    classes: ClassesLike | None = None
    labels: PathLike | Sequence[PathLike] | None = None
    train_labels: PathLike | Sequence[PathLike] | None = None
    limit: int | None = None
    train_limit: int | None = None
    channels: str | None = None
    batch_axis: int | None = None
    skip_unreadable: bool = False
    samples: bool = True
    batch_size: int | None = None
    device: str | torch.device | None = None
    seed: int = 0
    progress: Progress | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "ModelOptions":
        for key in given:
            if key not in cls.__annotations__:
                raise UsageError(f"Unknown argument '{key}'. {suggest_choice(key, cls.__annotations__)}")
        options = cls(**given)
        size, bounds = options.batch_size, options.bounds
        if size is not None and size < 1:
            raise UsageError(f"The batch size must be at least 1, not {size}.")
        if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
            raise UsageError("--bounds takes two numbers, the lower first, as in --bounds=-1,1.")
        if options.batch_axis not in (None, 0, 1):
            raise UsageError("batch_axis is 0 or 1.")
        if not 0 <= options.seed < 2**63:
            raise UsageError("The seed must be from 0 to 2^63 - 1.")
        return options
