"""Finds the layers of an ONNX graph, and adds outputs that show them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from nncov.io.user_code import import_extra

# For each weighted operator, the position of its weights.
_WEIGHTED = dict.fromkeys(["Conv", "ConvTranspose", "ConvInteger", "FusedConv", "LSTM", "GRU", "RNN"], 1)
_WEIGHTED |= dict.fromkeys(["Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulInteger", "MatMulNBits"], 1)
_WEIGHTED |= dict.fromkeys(["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM"], 1)
_WEIGHTED |= dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], 3)
# scikit-learn's, which keep their weights in attributes, with the position of their scores.
_CLASSICAL = {"LinearClassifier": 1, "LinearRegressor": 0}
# Where a quantised operator has the scale of its output; the zero point follows.
_OUTPUT_SCALE = {"QLinearConv": 6, "QLinearMatMul": 6, "QLinearAdd": 6, "QGemm": 7, "QuantizeLinear": 1}
_ACTIVATIONS = "Relu LeakyRelu PRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign Mish Clip"
_UNSEEN = ("Einsum", "Attention", "QAttention", "Loop", "Scan", "If")


@dataclass(frozen=True)
class GraphLayer:
    role: str
    name: str
    kind: str
    value: str
    """The graph output that shows it."""
    source: str | None
    axis: int
    """Of its neurons, in both."""


class Graph:
    def __init__(self, model: Any) -> None:
        self._onnx, self.model, self._graph = import_extra("onnx", "onnx"), model, model.graph
        self._constants = {tensor.name for tensor in model.graph.initializer}
        self._makers: dict[str, Any] = {}
        self._users: dict[str, list[Any]] = defaultdict(list)
        self._nodes = list(model.graph.node)
        for node in self._nodes:
            self._makers |= dict.fromkeys(node.output, node)
            for name in node.input:
                self._users[name].append(node)
            if all(name in self._constants for name in node.input if name) and node.op_type not in _UNSEEN:
                self._constants.update(node.output)

    def unseen(self) -> list[str]:
        """Operators that have weights, in a form that is not measured."""

        def weighted(node: Any) -> bool:
            inner = [child for attribute in node.attribute for child in attribute.g.node]
            own = node.op_type not in ("Loop", "Scan", "If") and any(name in self._constants for name in node.input)
            return own or any(
                child.op_type in _WEIGHTED or weighted(child)
                for child in inner
                if child.op_type in (*_WEIGHTED, *_UNSEEN)
            )

        return [node.name or node.op_type for node in self._nodes if node.op_type in _UNSEEN and weighted(node)]

    def ends_in_sigmoid(self) -> bool:
        node = self._makers.get(self._graph.output[0].name)
        while node is not None and node.op_type in ("Identity", "Reshape", "Squeeze", "Flatten", "Cast"):
            node = self._makers.get(node.input[0])
        return node is not None and node.op_type == "Sigmoid"

    def show_layers(self, reduce: str, activations: bool) -> list[GraphLayer]:
        """Changes the model. Feature maps leave the graph reduced; sequences whole, since they may be padded."""
        layers, names = [], Counter[str]()
        weighted = [node for node in self._nodes if self._is_weighted(node)]
        chosen = {id(node) for node in weighted}
        for node in self._nodes:
            if id(node) not in chosen and not (activations and node.op_type in _ACTIVATIONS.split()):
                continue
            name, convolves = self._name(node, id(node) in chosen), "Conv" in node.op_type
            names[name] += 1
            values = [self._output_of(node) if id(node) in chosen else node.output[0]]
            values += [self._input_of(node)] if weighted and node is weighted[-1] else []
            if convolves and reduce in ("mean", "max") and self._rank_of_weights(node) >= 4 and not activations:
                values = [self._added("GlobalAveragePool" if reduce == "mean" else "GlobalMaxPool", v) for v in values]
            elif node.op_type.endswith(("LSTM", "GRU", "RNN")) and not self._attribute(node, "layout"):
                values[0] = self._added("Transpose", values[0], perm=[2, 0, 1, 3])  # To (batch, steps, ways, units).
            shown = [self._shown(value) for value in values]
            layers.append(
                GraphLayer(
                    "weighted" if id(node) in chosen else "activation",
                    name + f"#{names[name]}" * (names[name] > 1),
                    node.op_type,
                    shown[0],
                    shown[1] if len(shown) > 1 else None,
                    1 if convolves else -1,
                )
            )
        return layers

    def _is_weighted(self, node: Any) -> bool:
        if node.op_type in _CLASSICAL:
            return True
        at = _WEIGHTED.get(node.op_type)
        return at is not None and node.input[at] in self._constants and node.input[0] not in self._constants

    def _name(self, node: Any, weighted: bool) -> str:
        """That of the weights where they have a module's path, so that it is the same as in PyTorch."""
        weights = node.input[_WEIGHTED[node.op_type]] if weighted and node.op_type in _WEIGHTED else ""
        if found := re.match(r"(.+)\.weight($|_)", weights):
            return found[1]
        return str(node.name.strip("/").removesuffix(f"/{node.op_type}").replace("/", ".") or node.op_type.lower())

    def _output_of(self, node: Any) -> str:
        """The layer as floats, after its bias. A quantised one is taken after its rounding, as it really runs."""
        value = node.output[_CLASSICAL.get(node.op_type, 0)]
        if not value:  # A recurrent layer of which only the last state is used.
            node.output[0] = value = f"nncov/{len(self._graph.node)}/{node.output[1]}"
        if node.op_type in ("ConvInteger", "MatMulInteger"):
            for step in ("Cast", "Mul"):
                value = (self._only_user(value, step) or node).output[0]
        biased = len([name for name in node.input if name]) > 2 and node.op_type in ("Conv", "ConvTranspose", "Gemm")
        last, value = self._after_rounding(node, value)
        if not biased and (add := self._only_user(value, "Add", "QLinearAdd")):
            terms = add.input[:2] if add.op_type == "Add" else add.input[0:4:3]
            if any(term in self._constants for term in terms):
                last, value = self._after_rounding(add, add.output[0])
        at = _OUTPUT_SCALE.get(last.op_type)
        return (
            self._added("DequantizeLinear", value, *last.input[at : at + 2]) if at and len(last.input) > at else value
        )

    def _after_rounding(self, node: Any, value: str) -> tuple[Any, str]:
        rounding = self._only_user(value, "QuantizeLinear")
        if rounding is None:
            return node, value
        restoring = self._only_user(rounding.output[0], "DequantizeLinear")
        if restoring is not None and self._only_user(restoring.output[0], "Add"):
            return restoring, restoring.output[0]
        return rounding, rounding.output[0]

    def _input_of(self, node: Any) -> str:
        maker = self._makers.get(node.input[0])
        if node.op_type.startswith("Q"):
            return self._added("DequantizeLinear", *node.input[:3])
        return str(maker.input[0] if maker is not None and maker.op_type == "DynamicQuantizeLinear" else node.input[0])

    def _only_user(self, value: str, *kinds: str) -> Any:
        users = self._users[value]
        return users[0] if len(users) == 1 and users[0].op_type in kinds else None

    def _rank_of_weights(self, node: Any) -> int:
        if shape := self._attribute(node, "kernel_shape"):
            return 2 + len(shape)
        name = node.input[_WEIGHTED[node.op_type]]
        name = self._makers[name].input[0] if name in self._makers and self._makers[name].input else name
        return next((len(tensor.dims) for tensor in self._graph.initializer if tensor.name == name), 0)

    def _attribute(self, node: Any, name: str) -> Any:
        return next((self._onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), None)

    def _added(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"nncov/{len(self._graph.node)}"
        self._graph.node.append(self._onnx.helper.make_node(kind, inputs, [output], **attributes))
        return output

    def _shown(self, value: str) -> str:
        if value in {entry.name for entry in self._graph.input}:
            value = self._added("Identity", value)
        if value not in {entry.name for entry in self._graph.output}:
            self._graph.output.add().name = value
        return value
