"""The keyword arguments shared by every function that runs a model."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch

from nncov.data.classes import ClassesLike
from nncov.errors import UsageError, suggest_choice
from nncov.io.files import PathLike

Progress = Callable[[str, int, int | None], None]


class Options(TypedDict, total=False):
    """Each has the meaning of the flag of the same name; docs/api.md lists them."""

    weights: PathLike | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    image_size: int | tuple[int, int] | None
    bounds: tuple[float, float] | None
    task: str
    encode: str | Callable[[Any], Any] | None
    label: str | None
    text: str | Sequence[str] | None
    columns: str | Sequence[str] | None
    layers: str | Sequence[str] | None
    activations: bool
    reduce: str
    trace: str | None
    mask: Callable[[Any], torch.Tensor] | None
    classes: ClassesLike | None
    labels: PathLike | Sequence[PathLike] | None
    train_labels: PathLike | Sequence[PathLike] | None
    limit: int | None
    train_limit: int | None
    channels: str | None
    batch_axis: int | None
    skip_unreadable: bool
    samples: bool
    batch_size: int | None
    device: str | torch.device | None
    seed: int
    progress: Progress | None


def check_options(options: Options) -> None:
    for key in options:
        if key not in Options.__annotations__:
            raise UsageError(f"Unknown argument '{key}'. {suggest_choice(key, Options.__annotations__)}")
    size, bounds = options.get("batch_size"), options.get("bounds")
    if size is not None and size < 1:
        raise UsageError(f"The batch size must be at least 1, not {size}.")
    if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
        raise UsageError("--bounds takes two numbers, the lower first, as in --bounds=-1,1.")
    if options.get("batch_axis") not in (None, 0, 1):
        raise UsageError("batch_axis is 0 or 1.")
    if not 0 <= options.get("seed", 0) < 2**63:
        raise UsageError("The seed must be from 0 to 2^63 - 1.")
