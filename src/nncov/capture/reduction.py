"""From a layer's output to one value per neuron."""

import torch
from torch import Tensor

from nncov.errors import NncovError

REDUCTIONS = ("mean", "max", "last", "none")


def reduce(values: Tensor, how: str, real: Tensor | None, channels_first: bool) -> Tensor:
    """`values` is (inputs, positions..., neurons); `real` marks the positions that count, and broadcasts.

    The result never shares memory with `values`, which the model may go on to change in place.
    """
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    positions = tuple(range(1, values.ndim - 1))
    if not positions:
        return values.to(dtype, copy=True)
    if how == "none":
        if real is not None:
            raise NncovError("--reduce none would make neurons of padding. Use mean, max or last.")
        values = values.movedim(-1, 1) if channels_first else values
        return values.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(1)
    if real is None:
        if how == "mean":
            return values.mean(positions, dtype=dtype)
        chosen = values.amax(positions) if how == "max" else values.flatten(1, -2)[:, -1]
        return chosen.to(dtype, copy=True)
    real = real.expand(values.shape[:-1])
    if how == "last":
        flat = real.flatten(1)
        last = flat.shape[1] - 1 - flat.flip(1).int().argmax(1)
        return values.flatten(1, -2)[torch.arange(len(values), device=values.device), last].to(dtype)
    # Padding is replaced, not multiplied by zero: a model may leave NaN there.
    if how == "max":
        return torch.where(real[..., None], values, -torch.inf).amax(positions).to(dtype)
    if values.ndim == 3 and values.dtype == dtype and values.is_cpu:
        # A product reads the values once and writes no copy. It serves unless something is not finite.
        sums = torch.bmm(real[:, None].to(dtype), values)[:, 0]
        if sums.dtype == dtype and sums.sum().isfinite():
            return sums.div_(real.sum(1, keepdim=True))
    return torch.where(real[..., None], values, 0).sum(positions, dtype=dtype) / real.sum(positions)[:, None]
