"""The ways in which an array's axes may map onto a model's input."""

from typing import Literal

import torch
from torch import Tensor, nn

Arrangement = Literal["as is", "channels to front", "add channel", "flatten"]
ChannelAxis = Literal["first", "last", "none"]

MAX_CHANNELS = 4


def input_channels(module: nn.Module) -> int | None:
    """The channels of the first convolution that the model defines."""
    if "input_channels" in vars(module):  # A graph, which states the shape of its input.
        channels: int | None = vars(module)["input_channels"]
        return channels
    return next((m.in_channels for m in module.modules() if isinstance(m, nn.Conv2d) and m.in_channels), None)


def rearranged(x: Tensor, arrangement: Arrangement) -> Tensor:
    if arrangement == "channels to front":
        return x.movedim(-1, 1)
    if arrangement == "add channel":
        return x[:, None]
    return x.flatten(1) if arrangement == "flatten" else x


def candidates(x: Tensor, channels: int | None, stated: str | None) -> list[list[Arrangement]]:
    """Tiers to try in order. If two of one tier both run, the data is ambiguous."""
    pixels = x.dtype == torch.uint8
    if x.ndim == 3:
        if stated == "last":
            return [["channels to front"]]
        return [["add channel"], ["as is"], ["flatten"]] if pixels else [["as is"], ["add channel"], ["flatten"]]
    if x.ndim not in (4, 5):
        return [["as is"]]
    if stated is not None:
        return [["as is" if stated == "first" else "channels to front"], ["flatten"]]
    first, last = (size <= MAX_CHANNELS or size == channels for size in (x.shape[1], x.shape[-1]))
    if not last:
        return [["as is"], ["channels to front"], ["flatten"]]
    if not first and (pixels or x.shape[-1] == 1):
        return [["channels to front"], ["as is"], ["flatten"]]
    return [["as is", "channels to front"], ["flatten"]]
