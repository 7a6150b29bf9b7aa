"""Reads torch calls as the steps that a fused pass has kernels for. Each function takes the call's own arguments."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nncov.capture.kernels import Geometry, Norm, Pair


class Kind(IntEnum):
    """In the order in which the kernel applies them."""

    NORM = 0
    SUM = 1
    RELU = 2


class Step(NamedTuple):
    kind: Kind
    operand: Any
    in_place: bool

    def __call__(self, x: Tensor) -> Tensor:
        """By torch's usual kernels, and never in place."""
        if self.kind is Kind.RELU:
            return x.relu()
        output: Tensor = self.operand(x) if self.kind is Kind.NORM else x + self.operand
        return output


def convolution(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[Tensor, Tensor, Tensor | None, Geometry] | None:
    # A weight that is no parameter is computed anew in each pass.
    if not _is_maps(input) or not all(
        type(x) is nn.Parameter and _is_plain(x) for x in (weight, bias) if x is not None
    ):
        return None
    if isinstance(padding, str) or weight.ndim != 4 or weight.shape[1] * groups != input.shape[1]:
        return None
    return input, weight, bias, Geometry(_pair(padding), _pair(stride), _pair(dilation), groups)


def halving(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """The input, if the call is the usual max pooling by 2x2."""
    usual = kernel_size in (2, (2, 2)) and stride in (None, 2, (2, 2)) and (padding, dilation) == (0, 1)
    fits = usual and not return_indices and _is_maps(input) and input.shape[2] % 2 == input.shape[3] % 2 == 0
    return input if fits else None


def _norm(
    latest: Tensor,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Step | None:
    given = [running_mean, running_var, *(x for x in (weight, bias) if x is not None)]
    if input is not latest or training or not all(_is_plain(x) and x.shape == latest.shape[1:2] for x in given):
        return None
    return Step(Kind.NORM, Norm(running_mean, running_var, weight, bias, eps), False)


def _sum(in_place: bool, latest: Tensor, *terms: Any, **others: Any) -> Step | None:
    if others or len(terms) != 2 or not (terms[0] is latest or (terms[1] is latest and not in_place)):
        return None
    other = terms[terms[0] is latest]
    return Step(Kind.SUM, other, in_place) if _is_maps(other) and other.shape == latest.shape else None


def _relu(in_place: bool, latest: Tensor, input: Any, inplace: bool = False) -> Step | None:
    return Step(Kind.RELU, None, in_place or inplace) if input is latest else None


FOLLOWING: dict[Any, Callable[..., Step | None]] = {
    F.batch_norm: _norm,
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__], partial(_sum, False)),
    **dict.fromkeys([Tensor.add_, Tensor.__iadd__], partial(_sum, True)),
    **dict.fromkeys([F.relu, torch.relu, Tensor.relu], partial(_relu, False)),
    **dict.fromkeys([torch.relu_, Tensor.relu_], partial(_relu, True)),
}
"""These also take the latest result of a convolution's steps, and give None unless the call is a step on it."""


def _is_plain(x: Any) -> bool:
    if type(x) not in (Tensor, nn.Parameter) or (x.requires_grad and torch.is_grad_enabled()):
        return False
    return bool(x.dtype == torch.float32 and x.is_cpu and x.layout == torch.strided and not x.is_nested)


def _is_maps(x: Any) -> bool:
    if not _is_plain(x) or x.ndim != 4 or not x.numel() or torch.is_autocast_enabled("cpu"):
        return False
    return bool(x.is_contiguous(memory_format=torch.channels_last))


def _pair(value: Any) -> Pair:
    values = [value] if isinstance(value, int) else value
    return values[0], values[-1]
