"""Reads an ONNX file into a `Model`. The file holds data, and no code."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from nncov.data.classes import Classes
from nncov.data.records import Records
from nncov.data.table import normalise_column_name
from nncov.errors import NncovError, ResultWarning, describe_error, format_list
from nncov.io.files import file_hash, first_bytes
from nncov.io.user_code import import_extra
from nncov.models.encoders import Encoder
from nncov.models.model import Model
from nncov.models.onnx.graph import OnnxGraph
from nncov.models.onnx.inputs import GraphInput, describe_input
from nncov.models.onnx.labels import expose_scores, find_label_output
from nncov.models.onnx.module import OnnxModule

OLDEST_OPSET = 7
"""onnxruntime runs nothing older, so older files are converted to this."""


class NamedColumnEncoder(Encoder):
    """Feeds each input of a graph from the column of its name, as an exported scikit-learn pipeline expects."""

    def __init__(self, inputs: list[GraphInput]) -> None:
        self._inputs = inputs
        self.takes_text = len(inputs) == 1

    def __call__(self, records: Records) -> Any:
        column_indices = {normalise_column_name(title): index for index, title in enumerate(records.columns)}
        encoded = {}
        for graph_input in self._inputs:
            index = 0 if records.is_text else column_indices.get(normalise_column_name(graph_input.name))
            if index is None:
                raise NncovError(
                    f"The graph takes '{graph_input.name}', and the data has the columns "
                    f"{format_list(records.columns, 30)}. Give one of them that name."
                )
            cells = records.column(index)
            values: np.ndarray | torch.Tensor
            if graph_input.dtype == object:
                values = np.array([str(cell) for cell in cells], object)
            else:
                values = torch.tensor(cells, dtype=torch.float64)
            further_axes = [1 for _ in graph_input.shape[1:]]
            encoded[graph_input.name] = values.reshape(-1, *further_axes)
        return encoded


def load_onnx_model(path: Path) -> Model:
    """Load an ONNX file, with the image size, class names and encoder that its graph implies."""
    proto, inputs = _read_graph(path)
    external_files = _find_external_files(proto, path)
    file_hashes = [file_hash(file) for file in (path, *external_files)]
    digest = xxhash.xxh3_128_digest("".join(file_hashes).encode())
    weights_folder = _resolve_links(proto, path, external_files)
    label_output = find_label_output(proto)
    expose_scores(proto)
    graph = OnnxGraph(proto)
    first = inputs[0]
    # `GraphInput` itself restores the range for an input of type uint8. Wider integers cannot hold fractions either.
    takes_integers = first.dtype.kind in "iu"
    model = Model(
        OnnxModule(proto, path, inputs, digest, weights_folder, label_output),
        str(path),
        image_size=first.image_size,
        input_shape=first.shape[1:],
        scales_pixels=first.dtype != np.uint8 and (takes_integers or graph.scales_pixels(first.name)),
    )
    if label_output is not None and label_output.renames_classes:
        classes = Classes.from_names(label_output.class_names, str(path))
        model = replace(model, classes=replace(classes, are_values=bool(classes.indices_by_number())))
    unmeasurable = graph.unmeasurable_nodes()
    if unmeasurable:
        message = f"Not measured: {format_list(unmeasurable)} (weights inside a loop, a branch or a fused operator)."
        model = replace(model, warnings=(ResultWarning("onnx-nodes-not-measured", message),))
    takes_columns = len(inputs) > 1 or inputs[0].dtype == object
    if takes_columns and all(graph_input.name != "input_ids" for graph_input in inputs):
        model = replace(model, encoder=NamedColumnEncoder(inputs))
    return model


def _read_graph(path: Path) -> tuple[Any, list[GraphInput]]:
    """Return the file's model without its external weights, in a form that onnxruntime runs, and its inputs."""
    first_bytes(path)  # This explains a file that is missing or unreadable.
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not (proto.graph.node and proto.graph.output):
            raise ValueError("it has no graph")
        if proto.functions:
            proto = import_extra("onnx.inliner", "onnx").inline_local_functions(proto)
        if any(opset.version < OLDEST_OPSET for opset in proto.opset_import if opset.domain in ("", "ai.onnx")):
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
        _cast_bfloat16(onnx, proto.graph)
        weight_names = {tensor.name for tensor in proto.graph.initializer}
        inputs = [describe_input(onnx, entry) for entry in proto.graph.input if entry.name not in weight_names]
        if not inputs:
            raise ValueError("it has no input")
    except Exception as error:
        raise NncovError(
            f"{path} is truncated, or is not an ONNX model ({describe_error(error)}). Export it again."
        ) from error
    return proto, inputs


def _cast_bfloat16(onnx: Any, graph: Any) -> None:
    """Make the graph take and return float32 in place of bfloat16, which onnxruntime cannot exchange with NumPy."""
    types = onnx.TensorProto
    weight_names = {tensor.name for tensor in graph.initializer}
    for entry in graph.input:
        if entry.type.tensor_type.elem_type == types.BFLOAT16 and entry.name not in weight_names:
            rounded = f"nncov/bfloat16/{entry.name}"
            for node in _all_nodes(graph):
                node.input[:] = [rounded if value == entry.name else value for value in node.input]
            graph.node.insert(0, onnx.helper.make_node("Cast", [entry.name], [rounded], to=types.BFLOAT16))
            entry.type.tensor_type.elem_type = types.FLOAT
    for entry in graph.output:
        if entry.type.tensor_type.elem_type == types.BFLOAT16:
            rounded = f"nncov/bfloat16/{entry.name}"
            for node in _all_nodes(graph):
                node.input[:] = [rounded if value == entry.name else value for value in node.input]
                node.output[:] = [rounded if value == entry.name else value for value in node.output]
            graph.node.append(onnx.helper.make_node("Cast", [rounded], [entry.name], to=types.FLOAT))
            entry.type.tensor_type.elem_type = types.FLOAT


def _all_nodes(graph: Any) -> Iterator[Any]:
    """Yield the nodes of a graph, with those inside its loops and branches."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _external_tensors(graph: Any) -> list[Any]:
    """Return the tensors whose values lie in another file."""
    tensors = list(graph.initializer)
    for node in _all_nodes(graph):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    return [tensor for tensor in tensors if tensor.external_data]


def _find_external_files(proto: Any, path: Path) -> list[Path]:
    """Return the files that hold the model's weights. They must be complete, and lie in the model's folder."""
    needed_bytes: dict[Path, int] = {}
    for tensor in _external_tensors(proto.graph):
        external = {entry.key: entry.value for entry in tensor.external_data}
        location = Path(external.get("location", ""))
        file = path.parent / location
        if location.is_absolute() or ".." in location.parts:
            raise NncovError(f"{path} keeps weights outside its own folder, in {file}. Export it again.")
        end = int(external.get("offset", 0)) + int(external.get("length", 0))
        needed_bytes[file] = max(needed_bytes.get(file, 0), end)
    for file, size in needed_bytes.items():
        if not file.is_file() or file.stat().st_size < size:
            problem = "is truncated" if file.is_file() else "is missing"
            raise NncovError(f"{path} keeps its weights in {file}, which {problem}. Copy the two files together.")
    return sorted(needed_bytes)


def _resolve_links(proto: Any, path: Path, files: list[Path]) -> Path:
    """Point the model at the real files of its weights, and return their folder. onnxruntime follows no link out.

    In the Hugging Face cache, the model and its weights are both links into one other folder.
    """
    targets = {file: file.resolve() for file in files}
    for folder in (path.parent.resolve(), path.resolve().parent):
        if all(target.is_relative_to(folder) for target in targets.values()):
            break
    else:
        raise NncovError(
            f"{path} keeps its weights in {format_list(files)}, behind a link that leaves the model's folder. "
            "Copy the files together."
        )
    for tensor in _external_tensors(proto.graph):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = targets[path.parent / entry.value].relative_to(folder).as_posix()
    return folder
