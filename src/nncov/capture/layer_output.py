"""Describes the output of one layer in one forward pass, as the tracer reports it to a listener."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from nncov.capture import layer_types
from nncov.data.tensors import leaves

LayerRole = Literal["weighted", "activation", "module", "tokens", "output"]
"""Why an output is reported. Profiles store these words.

- "weighted": it comes from a convolution, a linear map, or a recurrent or attention module.
- "activation": it comes from a non-linearity.
- "module": it comes from a module that the user named.
- "tokens": it marks the tokens of an embedding's input that are not padding, and is never measured.
- "output": the model returns it. Only a trace is taken there.
"""

LayerKey = tuple[LayerRole, str]
"""A role and a name identify a layer, because one module can be reported in several roles."""


@dataclass(frozen=True, eq=False)
class LayerTensor:
    """Holds a layer's input or output, with what is known of its axes."""

    tensor: Tensor
    feature_axis: int
    """The axis of the channels or units."""
    batch_axis: int | None = None
    """The axis of the batch, if the module declares it through `batch_first`."""
    lengths: Tensor | None = None
    """The number of real steps of each input, if the tensor came as a packed sequence."""

    @staticmethod
    def find(module: nn.Module, value: Any) -> "LayerTensor | None":
        """Return the first floating-point tensor or packed sequence in a module's input or output."""
        for leaf in leaves(value):
            if isinstance(leaf, PackedSequence):
                padded, lengths = pad_packed_sequence(leaf, batch_first=True)
                return LayerTensor(padded, feature_axis=-1, batch_axis=0, lengths=lengths)
            if not isinstance(leaf, Tensor) or not (leaf.is_floating_point() or leaf.is_quantized):
                continue
            tensor = leaf.dequantize() if leaf.is_quantized else leaf
            if hasattr(module, "kernel_size") and layer_types.is_measured_as_module(module):
                # This is a quantised or conditional convolution.
                return LayerTensor(tensor, feature_axis=1)
            batch_first = getattr(module, "batch_first", None)
            if batch_first is None or tensor.ndim != 3:
                return LayerTensor(tensor, feature_axis=-1)
            return LayerTensor(tensor, feature_axis=-1, batch_axis=0 if batch_first else 1)
        return None

    def is_sequence(self) -> bool:
        """Return False for a feature map, whose height may equal some text's length by chance."""
        trailing_sizes = self.tensor.shape[self.feature_axis % self.tensor.ndim + 1 :]
        return all(size == 1 for size in trailing_sizes[1:])

    def non_feature_axes(self) -> list[int]:
        """Return the axes that can hold the batch or the positions."""
        return [axis for axis in range(self.tensor.ndim) if axis != self.feature_axis % self.tensor.ndim]


class FeatureShape(NamedTuple):
    """Records where a weighted layer keeps its neurons. Unweighted operations after it usually keep them there."""

    ndim: int
    feature_axis: int
    width: int

    def apply_to(self, tensor: Tensor, known_axis: int | None = None) -> LayerTensor:
        """Guess the feature axis of a later, unweighted output, unless its module's type gave `known_axis`."""
        if tensor.ndim < 2:
            return LayerTensor(tensor if tensor.numel() == self.width else tensor.reshape(-1, 1), -1)
        if known_axis is not None:
            return LayerTensor(tensor, known_axis)
        candidates = [1, -1] if tensor.ndim > 3 else [-1, 1]
        if tensor.ndim == self.ndim:
            candidates.insert(0, self.feature_axis)
        matching = (axis for axis in candidates if tensor.shape[axis] == self.width)
        return LayerTensor(tensor, next(matching, candidates[0]))


class ConvolutionWindow(NamedTuple):
    """Says how a convolution changes a sequence's length: it becomes `(length + offset) // stride + 1`."""

    stride: int
    offset: int

    @staticmethod
    def from_arguments(arguments: Mapping[str, Any]) -> "ConvolutionWindow":
        """Read the window along the first spatial axis from the arguments of `F.conv1d` or `F.conv2d`."""
        stride = _along_first_axis(arguments.get("stride", 1))
        padding = _along_first_axis(arguments.get("padding", 0))
        dilation = _along_first_axis(arguments.get("dilation", 1))
        if padding == "same":
            return ConvolutionWindow(stride, -1)
        if padding == "valid":
            padding = 0
        kernel_span = dilation * (arguments["weight"].shape[2] - 1) + 1
        return ConvolutionWindow(stride, 2 * padding - kernel_span)


def _along_first_axis(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) else value


@dataclass(frozen=True, eq=False)
class LayerOutput:
    """Describes one call of a layer. Its tensors belong to the model, which may go on to change them in place."""

    role: LayerRole
    name: str
    type_name: str
    """The module's class or the function, for people to read."""
    output: LayerTensor
    input: LayerTensor | None = None
    """The input of a weighted layer."""
    window: ConvolutionWindow | None = None

    @property
    def key(self) -> LayerKey:
        return self.role, self.name


class LayerListener(Protocol):
    """Receives the events of one forward pass from the tracer."""

    def on_module_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Take note of a module's arguments, just before it runs."""

    def on_layer_output(self, layer: LayerOutput) -> None:
        """Take note of a layer's output, before the model uses it."""
