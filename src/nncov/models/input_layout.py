"""Lists the ways in which a batch may map onto a model's inputs, which `ModelRunner` tries in turn.

A tensor may need its axes moved (`AxisChange`). A tuple or a dict may need to be unpacked (`CallStyle`).
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nncov.data.batch import Arguments
from nncov.data.items import Arity

AxisChange = Literal["unchanged", "channels to front", "add channel", "flatten"]

CallStyle = Callable[[nn.Module, Any], Any]
"""Calls a module with a batch's inputs, and returns its output."""

MAX_CHANNELS = 4
"""An axis up to this size may be an image's channels."""

_UNLIMITED_ARGUMENTS = 99


def input_channels(module: nn.Module) -> int | None:
    """Return the channels that a graph declares, or else those of the first convolution that the module defines."""
    if "input_channels" in vars(module):
        channels: int | None = vars(module)["input_channels"]
        return channels
    convolutions = (part for part in module.modules() if isinstance(part, nn.Conv2d) and part.in_channels)
    return next((convolution.in_channels for convolution in convolutions), None)


def change_axes(x: Tensor, change: AxisChange) -> Tensor:
    """Return a batch with its axes changed."""
    if change == "channels to front":
        return x.movedim(-1, 1)
    if change == "add channel":
        return x[:, None]
    if change == "flatten":
        return x.flatten(1)
    return x


def list_axis_changes(x: Tensor, model_channels: int | None, stated_channels: str | None) -> list[list[AxisChange]]:
    """Return groups of changes to try, likeliest first. If two of one group both run, the data is ambiguous.

    `stated_channels` is "first" or "last" if the user or the file format says where the data has its channels.
    """
    is_8_bit = x.dtype == torch.uint8
    if x.ndim == 3:
        if stated_channels == "last":
            return [["channels to front"]]
        if is_8_bit:
            return [["add channel"], ["unchanged"], ["flatten"]]
        return [["unchanged"], ["add channel"], ["flatten"]]
    if x.ndim not in (4, 5):
        return [["unchanged"]]
    if stated_channels is not None:
        return [["unchanged" if stated_channels == "first" else "channels to front"], ["flatten"]]
    may_be_first = x.shape[1] <= MAX_CHANNELS or x.shape[1] == model_channels
    may_be_last = x.shape[-1] <= MAX_CHANNELS or x.shape[-1] == model_channels
    if not may_be_last:
        return [["unchanged"], ["channels to front"], ["flatten"]]
    if not may_be_first and (is_8_bit or x.shape[-1] == 1):
        return [["channels to front"], ["unchanged"], ["flatten"]]
    return [["unchanged", "channels to front"], ["flatten"]]


def forward_arity(module: nn.Module) -> Arity:
    """Return the least and the most positional arguments that a module's `forward` takes."""
    parameters = _forward_parameters(module).values()
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    positional = [parameter for parameter in parameters if parameter.kind in positional_kinds]
    required = max(1, sum(parameter.default is parameter.empty for parameter in positional))
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return Arity(required, _UNLIMITED_ARGUMENTS)
    return Arity(required, max(1, len(positional)))


def list_call_styles(module: nn.Module, inputs: Any) -> list[CallStyle]:
    """Return the ways to pass these inputs that the module's signature allows, likeliest first."""
    if isinstance(inputs, Arguments):
        return [lambda model, x: model(*x.args, **x.kwargs)]
    if isinstance(inputs, Mapping):
        return _call_styles_for_dict(module, inputs)
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence) and forward_arity(module).most > 1:
        return [lambda model, x: model(*x), _call_with_one_argument]
    return [_call_with_one_argument]


def _call_styles_for_dict(module: nn.Module, inputs: Mapping[Any, Any]) -> list[CallStyle]:
    parameters = _forward_parameters(module)
    styles: list[CallStyle] = []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        styles.append(lambda model, x: model(**x))
    if parameters.keys() & inputs.keys():
        styles.append(lambda model, x: model(**{key: x[key] for key in x if key in parameters}))
    styles.append(_call_with_one_argument)
    # The dict may hold a single input, perhaps beside ids or paths.
    input_keys = [key for key, value in inputs.items() if len(inputs) == 1 or getattr(value, "ndim", 0) > 1]
    if len(input_keys) == 1:
        styles.append(lambda model, x: model(x[input_keys[0]]))
    return styles


def _call_with_one_argument(model: nn.Module, inputs: Any) -> Any:
    return model(inputs)


def _forward_parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return {}
