"""What a module or a call shows of its tensors' axes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from nncov.capture import kinds
from nncov.capture.sites import SiteView
from nncov.data.tensors import leaves


def guess_axes(tensor: Tensor, usual: int | None, last: tuple[int, int, int]) -> SiteView:
    """An unweighted step keeps its neurons where the weighted layer before it had them.

    `last` is that layer's rank, feature axis and width.
    """
    rank, axis, width = last
    if tensor.ndim < 2:
        return SiteView(tensor if tensor.numel() == width else tensor.reshape(-1, 1), -1)
    if usual is None:
        order = [axis] * (tensor.ndim == rank) + ([1, -1] if tensor.ndim > 3 else [-1, 1])
        usual = next((option for option in order if tensor.shape[option] == width), order[0])
    return SiteView(tensor, usual)


def window_of(arguments: Mapping[str, Any]) -> tuple[int, int]:
    """A convolution's `Site.window`."""
    defaults = {"stride": 1, "padding": 0, "dilation": 1}
    stride, padding, dilation = (_first(arguments.get(key, default)) for key, default in defaults.items())
    reach = dilation * (arguments["weight"].shape[2] - 1) + 1
    return stride, (-1 if padding == "same" else 2 * (0 if padding == "valid" else padding) - reach)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) else value


def module_view(module: nn.Module, value: Any) -> SiteView | None:
    """The first floating-point tensor or sequence in what a module took or gave."""
    for leaf in leaves(value):
        if isinstance(leaf, PackedSequence):
            padded, lengths = pad_packed_sequence(leaf, batch_first=True)
            return SiteView(padded, -1, 0, lengths)
        if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_quantized):
            tensor = leaf.dequantize() if leaf.is_quantized else leaf
            if hasattr(module, "kernel_size") and kinds.is_opaque(module):
                return SiteView(tensor, 1)
            batch_first = getattr(module, "batch_first", None) if tensor.ndim == 3 else None
            return SiteView(tensor, -1, None if batch_first is None else int(not batch_first))
    return None
