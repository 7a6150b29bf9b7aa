"""Follows the tensors of one trial pass, to tell the outputs of a model's heads from the features before them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nncov.capture import layer_types
from nncov.capture.layer_output import LayerListener, LayerOutput

_PRODUCTS = {*layer_types.MATRIX_PRODUCTS, *layer_types.UNMEASURED_PRODUCTS}
_RECURRENT_FUNCTIONS = frozenset(["lstm", "gru", "rnn_tanh", "rnn_relu"])


@dataclass(frozen=True)
class Lineage:
    """Says where a tensor comes from."""

    layers: frozenset[int]
    """The numbers of the layers that it was computed from, with no other layer in between."""
    after_sigmoid: bool = False
    """Whether the last non-linearity on the way from each of them was a sigmoid."""


class DataFlow(TorchFunctionMode):
    """Notes which layers each tensor comes from, and passes all events on to another listener, if there is one.

    Example:
        flow = DataFlow(listener)
        with flow, tracer.listening(flow):
            features, logits = model(x)
        flow.is_head(logits)
    """

    def __init__(self, listener: LayerListener | None) -> None:
        super().__init__()
        self._listener = listener
        self._lineages = WeakIdKeyDictionary()
        self._layer_count = 0
        self._inner_layers: set[int] = set()
        self._last_output: Tensor | None = None
        self._last_width = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function unchanged, and give its results the lineage of its arguments."""
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        sources = [self._lineages[x] for x in _tensors_among([*args, *kwargs.values()]) if x in self._lineages]
        if not sources:
            return output
        function = getattr(func, "__name__", "").partition(".")[0]
        lineage = Lineage(
            frozenset().union(*(source.layers for source in sources)), all(source.after_sigmoid for source in sources)
        )
        if function in _PRODUCTS:  # The tracer does not report a cosine head, whose weights are normalised first.
            lineage = self._start_layer(lineage)
        elif function in _RECURRENT_FUNCTIONS:  # The tracer reports the sequence, and the states are features.
            self._inner_layers |= lineage.layers
        elif function in layer_types.NON_LINEARITIES or function == "special_expit":
            lineage = Lineage(lineage.layers, function.startswith(("sigmoid", "special_expit")))
        for tensor in _tensors_among([output]):
            self._lineages[tensor] = lineage
        return output

    def on_module_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listener is not None:
            self._listener.on_module_call(module, args, kwargs)

    def on_layer_output(self, layer: LayerOutput) -> None:
        if layer.role == "weighted":
            tensor = layer.output.tensor
            self._lineages[tensor] = self._start_layer(self.lineage(layer.input.tensor) if layer.input else None)
            self._last_width = tensor.shape[layer.output.feature_axis]
            has_positions = sum(size != 1 for size in tensor.shape) > 2
            # The model may go on to change the tensor in place.
            self._last_output = None if has_positions else tensor.detach().clone()
        if self._listener is not None:
            self._listener.on_layer_output(layer)

    def lineage(self, tensor: Tensor) -> Lineage | None:
        """Return where a tensor comes from, or None if that was out of sight, as it is in an ONNX graph."""
        lineage: Lineage | None = self._lineages.get(tensor)
        return lineage

    def source_layers(self, tensor: Tensor) -> frozenset[int]:
        """Return the numbers of the layers that a tensor is known to come from."""
        lineage = self.lineage(tensor)
        return frozenset() if lineage is None else lineage.layers

    def is_head(self, tensor: Tensor) -> bool:
        """Return whether a tensor comes from a layer that feeds no other layer."""
        return not self.source_layers(tensor) <= self._inner_layers

    def is_from_last_layer(self, tensor: Tensor, width: int) -> bool:
        """Return whether a tensor with `width` values for each input holds all that the last layer gave."""
        lineage = self.lineage(tensor)
        return width == self._last_width and (lineage is None or self._layer_count in lineage.layers)

    def is_unchanged_from_last_layer(self, tensor: Tensor) -> bool:
        """Return whether a tensor has the very values that the last layer gave."""
        last = self._last_output
        if last is None or (last.numel(), last.dtype, last.device) != (tensor.numel(), tensor.dtype, tensor.device):
            return False
        return torch.equal(last.flatten(), tensor.flatten())

    def _start_layer(self, source: Lineage | None) -> Lineage:
        if source is not None:
            self._inner_layers |= source.layers
        self._layer_count += 1
        return Lineage(frozenset([self._layer_count]))


def _tensors_among(values: list[Any]) -> list[Tensor]:
    """Return the tensors among some values, including those directly inside a list or a tuple."""
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in items if isinstance(item, Tensor)]
