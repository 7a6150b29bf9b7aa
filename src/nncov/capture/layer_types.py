"""Says which torch modules and functions count as layers, and which axis of their output holds the channels.

That axis is followed through a forward pass, from each weighted layer to the operations after it. Shapes alone cannot
tell: a ConvNeXt block of 8 channels on an 8x8 image has the same shape before and after it moves its channels back to
the front.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
WEIGHTED_FUNCTIONS = frozenset([*_CONVOLUTIONS, "convolution", "linear", "bilinear"])
"""Every call of one of these functions is a layer."""

MATRIX_PRODUCTS = {"matmul": 0, "__matmul__": 0, "mm": 0, "addmm": 1}
"""These are layers if the right factor is a parameter. The value is the position of the left factor."""

UNMEASURED_PRODUCTS = frozenset(["einsum", "bmm", "baddbmm", "tensordot", "_grouped_mm", "grouped_mm"])
"""These are never layers, but a module that uses a parameter in one is listed as skipped."""

ADDITIONS = frozenset(["add", "add_", "__add__", "__radd__", "__iadd__"])

_NON_LINEARITY_NAMES = (
    "relu relu6 leaky_relu rrelu prelu elu celu selu gelu silu mish glu sigmoid logsigmoid log_sigmoid tanh "
    "hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink softplus softsign threshold _threshold"
)
NON_LINEARITIES = frozenset(name + suffix for name in _NON_LINEARITY_NAMES.split() for suffix in ("", "_"))
"""The activation functions, and their in-place forms."""

_LINEAR_OR_CONVOLUTION = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd)
_WITHOUT_HOOKS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.MaxPool2d)
_ACTIVATION_NAME = re.compile(r"(Activation|GELU|GELUTanh|ReLU|SiLU|Swish|Mish|Sigmoid)$")
_FEATURES_SECOND = re.compile(r"BatchNorm|InstanceNorm|GroupNorm|Pool\dd|Norm2d|Conv|Upsample|Dropout\dd")
_FEATURES_LAST = re.compile(r"LayerNorm$|RMSNorm$|Embedding")

_AXIS_BY_FUNCTION = {"batch_norm": 1, "group_norm": 1, "instance_norm": 1, "embedding": -1}
# `__get__` is what torch reports for the attributes T and mT.
_TRANSPOSITIONS = frozenset(["permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "__get__"])
_CONCATENATIONS = frozenset(["cat", "concat", "concatenate"])
_PRODUCTS = frozenset(["matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "tensordot"])


def is_linear_or_convolution(module: nn.Module) -> bool:
    """Return whether this is a linear map or a convolution.

    Such a module is measured at its function call, which is also right for a subclass that does more afterwards.
    """
    return isinstance(module, _LINEAR_OR_CONVOLUTION)


def is_measured_as_module(module: nn.Module) -> bool:
    """Return whether this is a recurrent, attention or quantised layer, which is measured only at its output."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return True
    module_type = type(module)
    if module_type.__name__ == "CondConv2d":
        return True  # timm mixes a kernel for each input, and convolves the whole batch as the channels of one image.
    quantised = module_type.__module__.startswith("torch.ao.") and ".quantized." in module_type.__module__
    return quantised and bool(re.search(r"Linear(?!Packed)|Conv|LSTM|GRU|RNN", module_type.__name__))


def is_activation(module: nn.Module) -> bool:
    """Return whether this is a non-linearity. Modules from outside torch are recognised by their class name."""
    module_type = type(module)
    if module_type.__module__ == nn.ReLU.__module__:
        return not re.search("Softm|Attention", module_type.__name__)
    return bool(_ACTIVATION_NAME.search(module_type.__name__)) and _is_leaf(module)


def needs_hooks(module: nn.Module) -> bool:
    """Return False for common modules that hold no layer and take no mask, where hooks would only cost time."""
    return type(module) not in _WITHOUT_HOOKS or "forward" in vars(module)


def known_feature_axis(module: nn.Module) -> int | None:
    """Return the axis on which a module keeps its neurons, if its class name tells."""
    class_name = type(module).__name__
    if _FEATURES_LAST.search(class_name):
        return -1
    if _FEATURES_SECOND.search(class_name) and _is_leaf(module):
        return 1
    return None


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


class FeatureAxisTracker:
    """Remembers the feature axis of each living tensor for which it is known."""

    def __init__(self) -> None:
        self._axes: Any = WeakTensorKeyDictionary()

    def get(self, tensor: Tensor) -> int | None:
        """Return a tensor's feature axis, counted from the front, or None if it is not known."""
        axis: int | None = self._axes.get(tensor)
        return axis

    def set(self, tensor: Tensor, axis: int) -> None:
        """Record a tensor's feature axis. A tensor of two axes needs none, because its features are last."""
        if tensor.ndim > 2 and tensor.layout == torch.strided and not tensor.is_nested:
            self._axes[tensor] = axis % tensor.ndim

    def follow(self, function: str, args: Any, output: Tensor) -> None:
        """Work out the feature axis of a function's output from those of its arguments, if they agree on it."""
        if output.ndim <= 2 or output.is_nested or function in _PRODUCTS:
            return
        if function in _AXIS_BY_FUNCTION:
            self.set(output, _AXIS_BY_FUNCTION[function])
            return
        if function in _CONCATENATIONS and args:
            args = args[0]
        sources = [(value, self._axes[value]) for value in args if isinstance(value, Tensor) and value in self._axes]
        axes = {_find_output_axis(function, source, axis, output) for source, axis in sources}
        if len(axes) == 1 and (axis := axes.pop()) is not None:
            self.set(output, axis)


def _find_output_axis(function: str, source: Tensor, axis: int, output: Tensor) -> int | None:
    """Return where the feature axis of one argument of a function is in its output, or None if that is unclear."""
    width = source.shape[axis]
    if function in _TRANSPOSITIONS:
        # The output is a view, in which the axis keeps its size and its stride.
        layouts = list(zip(output.shape, output.stride(), strict=True))
        layout = (width, source.stride(axis))
        return layouts.index(layout) if layouts.count(layout) == 1 else None
    if output.ndim == source.ndim:
        return axis if output.shape[axis] == width or function in _CONCATENATIONS else None
    # The positions on one side of the features were flattened, split or pooled.
    trailing_shape = source.shape[axis:]
    if axis == source.ndim - 1 and output.shape[-1] == width:
        return output.ndim - 1
    if output.shape[: axis + 1] == source.shape[: axis + 1] and output.ndim > axis + 1:
        # One more leading axis of the same size, as from unsqueeze(0), would make this a guess.
        return None if output.shape[1:] == source.shape else axis
    if output.shape[-len(trailing_shape) :] == trailing_shape:
        return output.ndim - len(trailing_shape)
    return None
