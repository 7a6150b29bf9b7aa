"""CPU kernels that do less than torch's usual ones for the same values."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A first layer's filter can cancel nearly all of a sum. So few input channels are cheap to add up in float64.
FEW_CHANNELS = 4
# In float32 the last bits of a mean change with the batch size. Beyond so many weights, float64 costs too much.
FEW_WEIGHTS = 2**18
# A dead channel's weights, once scaled, can be denormal, and those are very slow.
NEGLIGIBLE = 2.0**-100

Pair = tuple[int, int]


def available() -> bool:
    """torch has these kernels for its compiler, where it was built with oneDNN."""
    names = "_convolution_pointwise", "_reorder_convolution_weight"
    return bool(torch.backends.mkldnn.enabled) and all(hasattr(torch.ops.mkldnn, name) for name in names)


class Norm(NamedTuple):
    """A batch norm in evaluation mode."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.scale, self.shift, eps=self.eps)


class Geometry(NamedTuple):
    """In the order of oneDNN's arguments."""

    padding: Pair
    stride: Pair
    dilation: Pair
    groups: int


class Folded(NamedTuple):
    """A convolution with any batch norm folded in, and its weights laid out as oneDNN wants them."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    finite: bool

    def __call__(self, x: Tensor, added: Tensor | None, relu: bool) -> Tensor:
        """One kernel for convolution, sum and ReLU. Unlike torch's ReLU, it turns NaN into 0."""
        kernel, given = torch.ops.mkldnn._convolution_pointwise, (self.weight, self.bias, *self.geometry)
        if added is None:
            output: Tensor = kernel.default(x, *given, "relu" if relu else "none", [], "")
        else:
            output = kernel.binary(x, added, *given, "add", None, "relu" if relu else None, [], "")
        return output


class Convolution:
    """A 2-d convolution, for float32 inputs in channels-last memory."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
        self.weight, self.bias, self._geometry = weight, bias, geometry
        self._axes = list(zip(weight.shape[2:], *geometry[:3], strict=True))

    def output_shape(self, x: Tensor) -> tuple[int, int, int, int]:
        height, width = (
            (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for size, (taps, padding, stride, dilation) in zip(x.shape[2:], self._axes, strict=True)
        )
        return len(x), len(self.weight), height, width

    def means(self, x: Tensor) -> Tensor:
        """Each output channel's mean, without the output: a convolution is linear, so it is that of the mean window."""
        (inputs, channels, height, width), groups = x.shape, self._geometry.groups
        summing = torch.float64 if channels <= FEW_CHANNELS else torch.float32
        down, across = _shares(height, *self._axes[0], summing), _shares(width, *self._axes[1], summing)
        rows = torch.bmm(down.expand(inputs, -1, -1), x.permute(0, 2, 3, 1).reshape(inputs, height, -1).to(summing))
        windows = torch.bmm(across.expand(inputs * len(down), -1, -1), rows.view(-1, width, channels))
        matrix, bias = self._linear
        windows = windows.view(inputs, -1, channels).mT.to(matrix.dtype, memory_format=torch.contiguous_format)
        if groups == 1:
            return F.linear(windows.flatten(1), matrix, bias).float()
        by_group = torch.bmm(windows.reshape(inputs, groups, -1).transpose(0, 1), matrix.unflatten(0, (groups, -1)).mT)
        means = by_group.transpose(0, 1).flatten(1)
        return (means if bias is None else means + bias).float().contiguous()

    def folded(self, norm: Norm | None, x: Tensor) -> Folded:
        """Laid out for inputs like `x`. It serves others too."""
        weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach()
        if norm is not None:
            factor = (norm.variance.double() + norm.eps).rsqrt() * (1 if norm.scale is None else norm.scale.detach())
            shift = ((0 if bias is None else bias.double()) - norm.mean.double()) * factor
            bias = (shift if norm.shift is None else shift + norm.shift.detach()).float()
            weight = weight * factor.float().view(-1, 1, 1, 1)
        finite = all(bool(each.sum().isfinite()) for each in (weight, bias) if each is not None)
        weight = torch.ops.mkldnn._reorder_convolution_weight(
            F.hardshrink(weight, NEGLIGIBLE), *self._geometry, x.shape
        )
        return Folded(weight, bias, self._geometry, finite)

    @cached_property
    def _linear(self) -> tuple[Tensor, Tensor | None]:
        dtype = torch.float64 if self.weight.numel() <= FEW_WEIGHTS else torch.float32
        return self.weight.detach().to(dtype).flatten(1), None if self.bias is None else self.bias.detach().to(dtype)


@lru_cache(maxsize=256)
def _shares(size: int, taps: int, padding: int, stride: int, dilation: int, dtype: torch.dtype) -> Tensor:
    """Along one axis, (taps, input positions): the part that each position has in the mean of what a tap reads."""
    padded = torch.arange(-padding, size + padding, device="cpu")
    read = padded.unfold(0, dilation * (taps - 1) + 1, stride)[:, ::dilation].T
    shares = padded.new_zeros(taps, len(padded), dtype=dtype).scatter_(1, read + padding, 1 / read.shape[1])
    return shares[:, padding : padding + size].contiguous()


def halved(x: Tensor) -> Tensor:
    """Max pooling by 2x2, without the indices that torch always works out."""
    rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])
