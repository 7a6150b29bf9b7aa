"""Takes a gradient through a convolution and the batch norm after it in one step, on a CPU.

In evaluation mode a batch norm only scales the gradient, so it can be folded into the weights. The forward pass is
torch's own, and its values are the same to the bit.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nncov.capture import steps
from nncov.capture.kernels import NEGLIGIBLE, Geometry, Norm


class Folding(TorchFunctionMode):
    """For one forward pass. The convolution's own output keeps its gradient, for whatever else uses it."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[Tensor, Tensor, Tensor, Geometry] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.dim:  # A norm's module asks it.
            return func(*args)
        # Any other call in between could change the output, or hook its gradient.
        latest, self._latest, kwargs = self._latest, None, kwargs or {}
        if func is F.batch_norm and latest and (step := steps.FOLLOWING[func](latest[0], *args, **kwargs)):
            output, x, weight, geometry = latest
            return _NormedConvolution.apply(x, output.detach(), weight, geometry, step.operand)
        output = func(*args, **kwargs)
        if func is torch.conv2d and args and type(x := args[0]) is Tensor and output.requires_grad:
            read = steps.convolution(x.detach(), *args[1:], **kwargs)
            # Otherwise scaling the weights costs more than scaling the gradient.
            if read and read[1].numel() < output.numel():
                self._latest = output, x, read[1], read[3]
        return output


class _NormedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor, weight: Tensor, geometry: Geometry, norm: Norm) -> Tensor:
        factor = (norm.variance + norm.eps).rsqrt() * (1 if norm.scale is None else norm.scale)
        ctx.save_for_backward(x, F.hardshrink(weight * factor.view(-1, 1, 1, 1), NEGLIGIBLE))
        ctx.geometry = geometry
        return norm(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        padding, stride, dilation, groups = ctx.geometry
        how = None, stride, padding, dilation, False, (0, 0), groups, (True, False, False)
        return torch.ops.aten.convolution_backward(gradient, *ctx.saved_tensors, *how)[0], None, None, None, None
