"""Finds the layers of an ONNX graph, and adds a graph output for each, so that onnxruntime returns its values.

In ONNX, a node is one operator, and a value is the name of a tensor that flows between nodes.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.io.user_code import import_extra
from nncov.models.pixel_scale import InputScaling

# For each weighted operator, this is the position of its weights among its inputs.
_WEIGHT_POSITION = {
    **dict.fromkeys(["Conv", "ConvTranspose", "ConvInteger", "FusedConv", "LSTM", "GRU", "RNN"], 1),
    **dict.fromkeys(["Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulInteger", "MatMulNBits"], 1),
    **dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM"], 1),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3),
}
# scikit-learn's operators keep their weights in attributes. This is the position of the scores among their outputs.
_SKLEARN_SCORE_POSITION = {"LinearClassifier": 1, "LinearRegressor": 0}
# This is the input that holds the scale of a quantised operator's output. The zero point follows it.
_OUTPUT_SCALE_POSITION = {"QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6, "QGemm": 7, "QuantizeLinear": 1}
_RECTIFIERS = ("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "HardSwish", "Softplus", "Mish", "Clip")
_ACTIVATIONS = (*_RECTIFIERS, "Sigmoid", "HardSigmoid", "Tanh", "Softsign")
_CONTROL_FLOW = ("Loop", "Scan", "If")
_UNMEASURABLE = ("Einsum", "Attention", "QAttention", *_CONTROL_FLOW)
# These multiply two matrices, and the weights may be either of them.
_PRODUCTS = ("MatMul", "Gemm")
_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_KEEPS_PIXELS = (*_RESHAPES, "Transpose", "Resize", "Pad", "Slice", "Gather", "Split", "Concat", "Expand")
RECURRENT_SUFFIXES = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class GraphLayer:
    """Says which graph outputs hold the values of one layer."""

    name: str
    operator: str
    is_weighted: bool
    """False for a non-linearity."""
    output_name: str
    input_name: str | None
    """Only the last weighted layer exposes its input, which is the default trace."""
    feature_axis: int
    transposed_names: tuple[str, ...] = ()
    """The outputs that have their last two axes swapped, as those of `W @ x` do."""


class OnnxGraph:
    """Indexes the nodes of an ONNX model by the values that they produce and consume."""

    def __init__(self, model: Any) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._graph = model.graph
        self._nodes = list(model.graph.node)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self._constants = set(self._initializers)
        self._producers: dict[str, Any] = {}
        self._consumers: dict[str, list[Any]] = defaultdict(list)
        for node in self._nodes:
            self._producers |= dict.fromkeys(node.output, node)
            for value in node.input:
                self._consumers[value].append(node)
            if all(value in self._constants for value in node.input if value) and node.op_type not in _UNMEASURABLE:
                self._constants.update(node.output)

    def unmeasurable_nodes(self) -> list[str]:
        """Return the names of the nodes that have weights in a form that is not measured."""
        return [node.name or node.op_type for node in self._nodes if self._hides_weights(node)]

    def ends_in_sigmoid(self) -> bool:
        """Return whether the first output comes from a sigmoid, apart from changes of shape or type."""
        node = self.origin(self._graph.output[0].name)
        return node is not None and node.op_type == "Sigmoid"

    def origin(self, value: str) -> Any:
        """Return the node that computes a value, apart from changes of shape or type, or None if no node does."""
        node = self._producers.get(value)
        while node is not None and node.op_type in _RESHAPES:
            node = self._producers.get(node.input[0])
        return node

    def constant(self, value: str) -> np.ndarray | None:
        """Return a value that the file itself holds, apart from changes of shape or type, or else None."""
        while value in self._producers and self._producers[value].op_type in _RESHAPES:
            value = self._producers[value].input[0]
        stored = self._initializers.get(value)
        node = self._producers.get(value)
        if node is not None and node.op_type == "Constant":
            stored = self._onnx.helper.get_attribute_value(node.attribute[0])
        if not isinstance(stored, self._onnx.TensorProto):
            return None if stored is None else np.asarray(stored)
        return None if stored.external_data else np.asarray(self._onnx.numpy_helper.to_array(stored))

    def scales_pixels(self, input_name: str) -> bool:
        """Return whether the graph begins with arithmetic on this input that only suits pixels from 0 to 255."""
        scaling = InputScaling()
        value = input_name
        while True:
            node = next((node for node in self._consumers[value] if node.op_type != "Shape"), None)
            if node is None:
                break
            steps = self._scaling_steps(node, value)
            for operation, constant in steps:
                scaling.apply(operation, float(np.mean(np.asarray(constant, np.float64))))
            if node.op_type == "QuantizeLinear" or not (steps or node.op_type in _KEEPS_PIXELS):
                break
            value = node.output[0]
        return scaling.suits_8_bit_pixels()

    def _scaling_steps(self, node: Any, value: str) -> list[tuple[str, Any]]:
        """Return the arithmetic with constants that a node does on `value`, or nothing if it does something else."""
        steps: list[tuple[str, Any]] = []
        if node.op_type in ("Add", "Mul") or (node.op_type in ("Sub", "Div") and node.input[0] == value):
            other = node.input[1] if node.input[0] == value else node.input[0]
            steps = [(node.op_type.lower(), self.constant(other))]
        elif node.op_type == "Scaler":
            steps = [("sub", self.attribute(node, "offset")), ("mul", self.attribute(node, "scale"))]
        elif node.op_type == "BatchNormalization":
            variance = self.constant(node.input[4])
            steps = [("sub", self.constant(node.input[3])), ("div", None if variance is None else np.sqrt(variance))]
        elif node.op_type == "QuantizeLinear":  # Its 255 steps span the range that calibration saw.
            step = self.constant(node.input[1])
            steps = [("div", None if step is None else 255 * step)]
        return [(operation, constant) for operation, constant in steps if constant is not None]

    def expose_layers(self, reduce: str, activations: bool) -> list[GraphLayer]:
        """Change the model so that it also returns its weighted layers and, if asked, its non-linearities.

        Feature maps are reduced inside the graph. Sequences leave it whole, because they may be padded.
        """
        layers = []
        name_counts: Counter[str] = Counter()
        last_weighted = next(filter(self._is_weighted, reversed(self._nodes)), None)
        for node in self._nodes:
            is_weighted = self._is_weighted(node)
            if not is_weighted and not (activations and node.op_type in _ACTIVATIONS):
                continue
            name = self._layer_name(node)
            name_counts[name] += 1
            if name_counts[name] > 1:
                name = f"{name}#{name_counts[name]}"
            output = self._float_output(node) if is_weighted else node.output[0]
            if node.op_type.endswith(RECURRENT_SUFFIXES) and not self.attribute(node, "layout"):
                # This gives (batch, steps, directions, units).
                output = self._add_node("Transpose", output, perm=[2, 0, 1, 3])
            is_convolution = "Conv" in node.op_type
            pooling = None
            if is_convolution and not activations and self._weight_ndim(node) >= 4:
                pooling = {"mean": "GlobalAveragePool", "max": "GlobalMaxPool"}.get(reduce)
            if self._has_weights_on_left(node):
                layers.append(self._expose_left_product(node, name, output, with_input=node is last_weighted))
                continue
            output_name = self._expose(output, pooling)
            input_name = self._expose(self._float_input(node), pooling) if node is last_weighted else None
            feature_axis = 1 if is_convolution else -1
            layers.append(GraphLayer(name, node.op_type, is_weighted, output_name, input_name, feature_axis))
        return layers

    def _expose_left_product(self, node: Any, name: str, output: str, with_input: bool) -> GraphLayer:
        """Expose a layer that computes `W @ x`. Its values get names of their own, because they are transposed."""
        output_name = self._expose(self._add_node("Identity", output), None)
        transposed_names = [output_name]
        input_name = None
        if with_input:
            input_name = self._expose(self._add_node("Identity", node.input[1]), None)
            if not self.attribute(node, "transB"):
                transposed_names.append(input_name)
        return GraphLayer(name, node.op_type, True, output_name, input_name, -1, tuple(transposed_names))

    def _has_weights_on_left(self, node: Any) -> bool:
        return node.op_type in _PRODUCTS and node.input[0] in self._constants and node.input[1] not in self._constants

    def _is_weighted(self, node: Any) -> bool:
        if node.op_type in _SKLEARN_SCORE_POSITION or self._has_weights_on_left(node):
            return True
        position = _WEIGHT_POSITION.get(node.op_type)
        return position is not None and node.input[position] in self._constants and node.input[0] not in self._constants

    def _hides_weights(self, node: Any) -> bool:
        if node.op_type in _WEIGHT_POSITION and node.op_type not in _PRODUCTS:  # A quantised `W @ x` is such a node.
            return node.input[0] in self._constants and node.output[0] not in self._constants
        if node.op_type not in _UNMEASURABLE:
            return False
        if node.op_type not in _CONTROL_FLOW and any(value in self._constants for value in node.input):
            return True
        inner_nodes = [inner for attribute in node.attribute for inner in attribute.g.node]
        return any(inner.op_type in _WEIGHT_POSITION or self._hides_weights(inner) for inner in inner_nodes)

    def _layer_name(self, node: Any) -> str:
        """Name a layer after its weights if they have a module's path, so that the name is the same as in PyTorch."""
        if node.op_type in _WEIGHT_POSITION:
            position = 0 if self._has_weights_on_left(node) else _WEIGHT_POSITION[node.op_type]
            match = re.match(r"(.+)\.weight($|_)", node.input[position])
            if match:
                return match[1]
        path: str = node.name.strip("/").removesuffix(f"/{node.op_type}").replace("/", ".")
        return path or str(node.op_type).lower()

    def _float_output(self, node: Any) -> str:
        """Return a layer's output as floats, after its bias. A quantised layer is taken after its rounding."""
        value: str = node.output[_SKLEARN_SCORE_POSITION.get(node.op_type, 0)]
        if not value:  # The model uses only the last state of this recurrent layer.
            value = f"nncov/{len(self._graph.node)}/{node.output[1]}"
            node.output[0] = value
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            for operator in ("Cast", "Mul"):  # These turn the integer sums back into floats.
                value = (self._only_consumer(value, operator) or node).output[0]
        input_count = len([name for name in node.input if name])
        has_bias = input_count > 2 and node.op_type in ("Conv", "ConvTranspose", "Gemm")
        producer, value = self._follow_rounding(node, value)
        addition = None if has_bias else self._only_consumer(value, "Add", "QLinearAdd")
        if addition is not None:
            terms = addition.input[:2] if addition.op_type == "Add" else (addition.input[0], addition.input[3])
            if any(term in self._constants for term in terms):
                producer, value = self._follow_rounding(addition, addition.output[0])
        position = _OUTPUT_SCALE_POSITION.get(producer.op_type)
        if position is None or len(producer.input) <= position:
            return value
        return self._add_node("DequantizeLinear", value, *producer.input[position : position + 2])

    def _follow_rounding(self, node: Any, value: str) -> tuple[Any, str]:
        """Return the node and the value after any quantisation that directly follows them."""
        quantise = self._only_consumer(value, "QuantizeLinear")
        if quantise is None:
            return node, value
        dequantise = self._only_consumer(quantise.output[0], "DequantizeLinear")
        if dequantise is not None and self._only_consumer(dequantise.output[0], "Add"):
            return dequantise, dequantise.output[0]
        return quantise, quantise.output[0]

    def _float_input(self, node: Any) -> str:
        if node.op_type.startswith("Q"):
            return self._add_node("DequantizeLinear", *node.input[:3])
        producer = self._producers.get(node.input[0])
        if producer is not None and producer.op_type == "DynamicQuantizeLinear":
            return str(producer.input[0])
        return str(node.input[0])

    def _only_consumer(self, value: str, *operators: str) -> Any:
        """Return the node that consumes a value, if it is the only one and has one of these operators."""
        consumers = self._consumers[value]
        if len(consumers) == 1 and consumers[0].op_type in operators:
            return consumers[0]
        return None

    def _weight_ndim(self, convolution: Any) -> int:
        kernel_shape = self.attribute(convolution, "kernel_shape")
        if kernel_shape:
            return 2 + len(kernel_shape)
        weights = convolution.input[_WEIGHT_POSITION[convolution.op_type]]
        if weights in self._producers and self._producers[weights].input:  # They are dequantised or cast first.
            weights = self._producers[weights].input[0]
        return next((len(tensor.dims) for tensor in self._graph.initializer if tensor.name == weights), 0)

    def attribute(self, node: Any, name: str) -> Any:
        """Return the value of a node's attribute, or None if it has none of that name."""
        for attribute in node.attribute:
            if attribute.name == name:
                return self._onnx.helper.get_attribute_value(attribute)
        return None

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Append a node to the graph, and return its output."""
        output = f"nncov/{len(self._graph.node)}"
        self._graph.node.append(self._onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _expose(self, value: str, pooling: str | None) -> str:
        """Make a value an output of the graph, after the `pooling` operator if there is one, and return its name."""
        if pooling is not None:
            value = self._add_node(pooling, value)
        if value in {entry.name for entry in self._graph.input}:
            value = self._add_node("Identity", value)
        if value not in {entry.name for entry in self._graph.output}:
            self._graph.output.add().name = value
        return value
