"""Reads the classes of a graph that returns labels, as scikit-learn's exports do, and gets at their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.errors import ResultWarning
from nncov.models.onnx.graph import OnnxGraph

_CLASS_ATTRIBUTES = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")
_LOOKUPS = ("Gather", "ArrayFeatureExtractor")


@dataclass(frozen=True)
class LabelOutput:
    """Says which of a graph's outputs holds its labels, and which label each column of its scores stands for."""

    position: int | None
    """The place of the labels among the outputs, or None if the graph only names its classes."""
    class_names: tuple[str, ...]

    @property
    def renames_classes(self) -> bool:
        """Whether the labels are anything but 0, 1, 2 and so on, in that order."""
        return any(name != str(index) for index, name in enumerate(self.class_names))

    def compare_with_scores(self, outputs: Sequence[np.ndarray]) -> list[ResultWarning]:
        """Warn if the graph's label for some input is not the class with the highest score."""
        scores = next((output for output in outputs if output.dtype.kind == "f" and output.ndim == 2), None)
        if self.position is None or scores is None or scores.shape[1] != len(self.class_names):
            return []
        columns = {name: column for column, name in enumerate(self.class_names)}
        labels = outputs[self.position].reshape(-1).tolist()
        chosen = [columns.get(_format_label(label), -1) for label in labels]
        if len(chosen) != len(scores) or -1 in chosen:
            return []
        if not (scores[np.arange(len(scores)), chosen] < scores.max(1)).any():
            return []
        message = (
            "The graph's own label is not always the class with the highest score, as in an SVM with probabilities. "
            "Predictions and accuracy follow the scores."
        )
        return [ResultWarning("onnx-label-differs", message)]


def find_label_output(proto: Any) -> LabelOutput | None:
    """Return the graph's labels, which an operator lists or a table holds that is indexed by the top score."""
    graph = OnnxGraph(proto)
    origins = [graph.origin(output.name) for output in proto.graph.output]
    for position, node in enumerate(origins):
        labels = None if node is None or node.op_type == "ZipMap" else _read_labels(graph, node)
        if labels and proto.graph.output[position].name not in node.output[1:]:
            return LabelOutput(position, labels)
    for node in reversed(proto.graph.node):
        labels = _read_labels(graph, node)
        if labels:
            return LabelOutput(None, labels)
    return None


def expose_scores(proto: Any) -> None:
    """Make a classifier return its matrix of scores, where it returns a list of dicts or only its labels."""
    graph = OnnxGraph(proto)
    outputs = proto.graph.output
    origin = graph.origin(outputs[0].name)
    if len(outputs) == 1 and origin is not None:
        if origin.op_type in _LOOKUPS:
            origin = graph.origin(origin.input[1]) or origin
        if origin.op_type == "ArgMax" and graph.attribute(origin, "axis") in (1, -1):
            outputs.add().name = origin.input[0]
        elif origin.op_type.endswith("Classifier") and outputs[0].name != origin.output[1]:
            outputs.add().name = origin.output[1]
    for node in proto.graph.node:
        if node.op_type != "ZipMap":
            continue
        for output in outputs:
            if output.name == node.output[0]:
                output.ClearField("type")
        node.op_type = "Identity"
        node.domain = ""
        node.ClearField("attribute")


def _read_labels(graph: OnnxGraph, node: Any) -> tuple[str, ...]:
    """Return the labels among which a node chooses, or nothing if it is no such node."""
    for name in _CLASS_ATTRIBUTES:
        labels = graph.attribute(node, name)
        if labels:
            return tuple(map(_format_label, labels))
    if node.op_type in _LOOKUPS:
        index = graph.origin(node.input[1])
        table = graph.constant(node.input[0]) if index is not None and index.op_type == "ArgMax" else None
        if table is not None and table.ndim == 1:
            return tuple(map(_format_label, table.tolist()))
    return ()


def _format_label(label: Any) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)
