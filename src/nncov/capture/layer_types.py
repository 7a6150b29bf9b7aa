"""Says which torch modules and functions count as layers."""

import re

from torch import nn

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
