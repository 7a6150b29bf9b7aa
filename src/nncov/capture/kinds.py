"""Which modules and functions are layers."""

import re

from torch import nn

_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_NON_LINEARITIES = (
    "relu relu6 leaky_relu rrelu prelu elu celu selu gelu silu mish glu sigmoid logsigmoid log_sigmoid tanh "
    "hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink softplus softsign threshold _threshold"
)

WEIGHTED_FUNCTIONS = frozenset([*_CONVOLUTIONS, "convolution", "linear", "bilinear"])
PRODUCTS = {"matmul": 0, "__matmul__": 0, "mm": 0, "addmm": 1}
"""Layers if the right factor is a parameter. The value is the left factor's position."""
OTHER_PRODUCTS = frozenset(["einsum", "bmm", "baddbmm", "tensordot", "_grouped_mm", "grouped_mm"])
"""Not measured, but a module that uses a parameter in one is named."""
ADDITIONS = frozenset(["add", "add_", "__add__", "__radd__", "__iadd__"])
NON_LINEARITIES = frozenset(name + in_place for name in _NON_LINEARITIES.split() for in_place in ("", "_"))

_PLAIN = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd)
_INERT = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.MaxPool2d)
_ACTIVATION_NAME = re.compile(r"(Activation|GELU|GELUTanh|ReLU|SiLU|Swish|Mish|Sigmoid)$")
_CHANNELS_SECOND = re.compile(r"BatchNorm|InstanceNorm|GroupNorm|Pool\dd|Norm2d|Conv|Upsample|Dropout\dd")
_CHANNELS_LAST = re.compile(r"LayerNorm$|RMSNorm$|Embedding")


def is_plain(module: nn.Module) -> bool:
    """A linear map or convolution. Its function call is measured, which is right for subclasses too."""
    return isinstance(module, _PLAIN)


def is_inert(module: nn.Module) -> bool:
    """A common module that holds no layer and takes no mask, so that a pass need not know of it."""
    return type(module) in _INERT and "forward" not in vars(module)


def is_opaque(module: nn.Module) -> bool:
    """A weighted module that is measured at its output, and never inside."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        return True
    kind = type(module)
    quantised = kind.__module__.startswith("torch.ao.") and ".quantized." in kind.__module__
    return quantised and bool(re.search(r"Linear(?!Packed)|Conv|LSTM|GRU|RNN", kind.__name__))


def is_activation(module: nn.Module) -> bool:
    kind = type(module)
    if kind.__module__ == nn.ReLU.__module__:
        return not re.search("Softm|Attention", kind.__name__)
    return bool(_ACTIVATION_NAME.search(kind.__name__)) and next(module.children(), None) is None


def usual_feature_axis(module: nn.Module) -> int | None:
    """Where a module of this type keeps its neurons, if its type tells."""
    name = type(module).__name__
    if _CHANNELS_LAST.search(name):
        return -1
    return 1 if _CHANNELS_SECOND.search(name) and next(module.children(), None) is None else None
