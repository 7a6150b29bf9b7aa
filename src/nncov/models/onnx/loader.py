"""Reads an ONNX file. It holds data, and no code."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from nncov.data.classes import Classes
from nncov.data.records import Records
from nncov.data.table import normalise_column_name
from nncov.errors import NncovError, describe_error, format_list
from nncov.io.files import file_hash, first_bytes
from nncov.io.user_code import import_extra
from nncov.models.encoders import Encoder, NumericEncoder
from nncov.models.model import Model
from nncov.models.onnx.graph import Graph
from nncov.models.onnx.module import OnnxModule, Port

OLDEST_OPSET = 7


class ByName(Encoder):
    """For a graph that encodes rows itself, as scikit-learn's pipelines do: an input for each column."""

    def __init__(self, ports: list[Port]) -> None:
        self._ports, self.takes_text = ports, len(ports) == 1

    def __call__(self, records: Records) -> Any:
        columns = {normalise_column_name(title): at for at, title in enumerate(records.columns)}
        inputs = {}
        for port in self._ports:
            at = 0 if records.is_text else columns.get(normalise_column_name(port.name))
            if at is None:
                raise NncovError(
                    f"The graph takes '{port.name}', and the data has: {format_list(records.columns, 30)}. Rename one."
                )
            cells = records.column(at)
            values = (
                np.array(list(map(str, cells)), object)
                if port.dtype == object
                else torch.tensor(cells, dtype=torch.float64)
            )
            inputs[port.name] = values.reshape(-1, *[1] * (len(port.shape) - 1))
        return inputs


def onnx_model(path: Path) -> Model:
    first_bytes(path)
    onnx = import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not (model.graph.node and model.graph.output):
            raise ValueError("it has no graph")
        if model.functions:
            model = import_extra("onnx.inliner", "onnx").inline_local_functions(model)
        if (
            min((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=OLDEST_OPSET)
            < OLDEST_OPSET
        ):
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        stored = {tensor.name for tensor in model.graph.initializer}
        ports = [_port(onnx, entry) for entry in model.graph.input if entry.name not in stored]
        first = ports[0]
    except Exception as error:
        raise NncovError(
            f"{path} is truncated, or is not an ONNX model ({describe_error(error)}). Export it again."
        ) from error
    digest = xxhash.xxh3_128_digest("".join(map(file_hash, [path, *_external_files(model, path)])).encode())
    names, unseen = _unzip(model), Graph(model).unseen()
    size = first.shape[1:3] if first.colours_last else first.shape[2:]
    by_name = len(ports) > 1 or first.dtype == object
    return Model(
        OnnxModule(model, path, ports, digest),
        str(path),
        image_size=(size[0], size[1]) if len(first.shape) == 4 and size[0] and size[1] else None,
        classes=Classes.from_rows({at: [name] for at, name in enumerate(names)}, str(path)) if names else None,
        warnings=(f"Not measured: {format_list(unseen)} (weights inside a loop, a branch or a fused operator).",)
        * bool(unseen),
        encoder=ByName(ports) if by_name and "input_ids" not in {port.name for port in ports} else NumericEncoder(),
    )


def _port(onnx: Any, entry: Any) -> Port:
    tensor = entry.type.tensor_type
    shape = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    return Port(entry.name, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def _external_files(model: Any, path: Path) -> list[Path]:
    needed: dict[Path, int] = {}
    for tensor in model.graph.initializer:
        if about := {entry.key: entry.value for entry in tensor.external_data}:
            file = path.parent / about.get("location", "")
            needed[file] = max(needed.get(file, 0), int(about.get("offset", 0)) + int(about.get("length", 0)))
            if Path(about.get("location", "")).is_absolute() or ".." in Path(about.get("location", "")).parts:
                raise NncovError(f"{path} keeps weights outside its own folder, in {file}. Export it again.")
    for file, size in needed.items():
        if not file.is_file() or file.stat().st_size < size:
            problem = "is truncated" if file.is_file() else "is missing"
            raise NncovError(f"{path} keeps its weights in {file}, which {problem}. Copy the two files together.")
    return sorted(needed)


def _unzip(model: Any) -> list[str]:
    """scikit-learn's classifiers end in a list of dicts. Takes their matrix instead, and returns the class names."""
    names: list[str] = []
    for node in list(model.graph.node):
        for attribute in node.attribute:
            names = [text.decode() for text in attribute.strings] if attribute.name == "classlabels_strings" else names
        if node.op_type == "ZipMap":
            for output in model.graph.output:
                if output.name == node.output[0]:
                    output.ClearField("type")
            node.op_type, node.domain = "Identity", ""
            node.ClearField("attribute")
    return names
