"""Reads an ONNX file into a `Model`. The file holds data, and no code."""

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
from nncov.models.onnx.module import GraphInput, OnnxModule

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
    file_hashes = [file_hash(file) for file in (path, *_find_external_files(proto, path))]
    digest = xxhash.xxh3_128_digest("".join(file_hashes).encode())
    class_names = _read_class_names(proto)
    _remove_zip_maps(proto)
    model = Model(OnnxModule(proto, path, inputs, digest), str(path), image_size=inputs[0].image_size)
    if class_names:
        rows = {index: [name] for index, name in enumerate(class_names)}
        model = replace(model, classes=Classes.from_rows(rows, str(path)))
    unmeasurable = OnnxGraph(proto).unmeasurable_nodes()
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
        weight_names = {tensor.name for tensor in proto.graph.initializer}
        inputs = [_describe_input(onnx, entry) for entry in proto.graph.input if entry.name not in weight_names]
        if not inputs:
            raise ValueError("it has no input")
    except Exception as error:
        raise NncovError(
            f"{path} is truncated, or is not an ONNX model ({describe_error(error)}). Export it again."
        ) from error
    return proto, inputs


def _describe_input(onnx: Any, entry: Any) -> GraphInput:
    tensor = entry.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    return GraphInput(entry.name, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def _find_external_files(proto: Any, path: Path) -> list[Path]:
    """Return the files that hold the model's weights. They must be complete, and lie in the model's folder."""
    needed_bytes: dict[Path, int] = {}
    for tensor in proto.graph.initializer:
        external = {entry.key: entry.value for entry in tensor.external_data}
        if not external:
            continue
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


def _read_class_names(proto: Any) -> list[str]:
    """Return the class names of an exported scikit-learn classifier, if its classes are strings."""
    names = []
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "classlabels_strings":
                names = [text.decode() for text in attribute.strings]
    return names


def _remove_zip_maps(proto: Any) -> None:
    """Make an exported scikit-learn classifier return its matrix of scores, not a list of dicts."""
    for node in proto.graph.node:
        if node.op_type != "ZipMap":
            continue
        for output in proto.graph.output:
            if output.name == node.output[0]:
                output.ClearField("type")
        node.op_type = "Identity"
        node.domain = ""
        node.ClearField("attribute")
