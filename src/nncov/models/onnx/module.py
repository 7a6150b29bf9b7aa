"""Presents an ONNX model as a torch module, which takes images with their channels first like any other."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nncov.errors import NncovError, ResultWarning, describe_error, format_list
from nncov.io.user_code import import_extra
from nncov.models.onnx.graph import RECURRENT_SUFFIXES, GraphLayer, OnnxGraph
from nncov.models.onnx.inputs import Feed, GraphInput
from nncov.models.onnx.labels import LabelOutput

_FATAL_ERRORS_ONLY = 4


class LayerRequest(NamedTuple):
    """Holds the arguments of `OnnxGraph.expose_layers`. Each request needs a session of its own."""

    reduce: str
    activations: bool


LayerValues = tuple[GraphLayer, Tensor, Tensor | None]
"""A layer with its output and, if it is the last weighted layer, its input."""


class OnnxModule(nn.Module):
    """Runs an ONNX model on the CPU through onnxruntime. It has no gradients."""

    def __init__(
        self,
        proto: Any,
        path: Path,
        inputs: list[GraphInput],
        digest: bytes,
        weights_folder: Path,
        label_output: LabelOutput | None,
    ) -> None:
        super().__init__()
        # The hash of the files stands in for the weights in the model's fingerprint.
        self.register_buffer("digest", torch.frombuffer(bytearray(digest), dtype=torch.uint8))
        self.ends_in_sigmoid = OnnxGraph(proto).ends_in_sigmoid()
        self.input_channels = inputs[0].channels
        self.values_per_input = 1
        """The size of one input. It bounds the batch, because layers leave the graph reduced and hide their size.

        This allows larger batches than torch gets, which pays: each call hands the cores from one library's
        threads to the other's.
        """
        self.warnings: list[ResultWarning] = []
        """What the calls so far have shown to be wrong."""
        self._proto = proto
        self._weights_folder = weights_folder
        self._label_output = label_output
        self._path = path
        self._inputs = inputs
        self._output_names = [output.name for output in proto.graph.output]
        self._threads = torch.get_num_threads()
        self._sessions: dict[LayerRequest | None, tuple[Any, list[GraphLayer]]] = {}
        self._request: LayerRequest | None = None
        self._layer_values: list[LayerValues] = []

    def request_layers(self, reduce: str, activations: bool) -> None:
        """Make the next call keep the values of its layers, for `take_layer_values`."""
        self._request = LayerRequest(reduce, activations)

    def take_layer_values(self) -> list[LayerValues]:
        """Return the layers' values from the latest call, and let go of them."""
        values = self._layer_values
        self._layer_values = []
        return values

    @contextmanager
    def single_threaded_torch(self) -> Iterator[None]:
        """Leave the cores to onnxruntime. torch's threads spin after each operation, which would halve its speed."""
        previous_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(previous_threads)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the graph, and return its one numeric output, or a dict of several."""
        request = self._request
        self._request = None
        input_names = [graph_input.name for graph_input in self._inputs]
        feeds = self._make_feeds(dict(zip(input_names, args, strict=False)) | kwargs)
        session, layers = self._get_session(request)
        layer_outputs = [name for layer in layers for name in (layer.output_name, layer.input_name) if name]
        names = list(dict.fromkeys(self._output_names + layer_outputs))
        transposed = {name for layer in layers for name in layer.transposed_names}

        def run_once(values: dict[str, np.ndarray]) -> list[np.ndarray]:
            results = zip(names, map(np.asarray, session.run(names, values)), strict=True)
            return [x.swapaxes(-1, -2) if name in transposed and x.ndim > 1 else x for name, x in results]

        arrays = dict(zip(names, self._run(run_once, feeds), strict=True))
        if self._label_output is not None and not self.warnings:
            self.warnings += self._label_output.compare_with_scores([arrays[name] for name in self._output_names])
        self._layer_values += [_read_layer(layer, arrays) for layer in layers]
        numeric_names = [name for name in self._output_names if arrays[name].dtype.kind in "buif"]
        outputs = {name: torch.from_numpy(arrays[name]) for name in numeric_names}
        return outputs[numeric_names[0]] if len(outputs) == 1 else outputs

    def _make_feeds(self, arguments: dict[str, Any]) -> dict[str, Feed]:
        """Convert the arguments of a call to the arrays, types and layouts that the graph declares."""
        if "input_ids" in arguments:  # Exported transformers may require what their tokenizers leave out.
            ids = arguments["input_ids"]
            positions = torch.arange(ids.shape[1]).expand_as(ids)
            arguments = {"token_type_ids": torch.zeros_like(ids), "position_ids": positions, **arguments}
        missing = [graph_input.name for graph_input in self._inputs if graph_input.name not in arguments]
        if missing:
            raise ValueError(f"it also needs the inputs {format_list(missing)}")
        x = arguments[self._inputs[0].name]
        if isinstance(x, Tensor):
            self.values_per_input = x.shape[1:].numel()
        return {graph_input.name: graph_input.make_feed(arguments[graph_input.name]) for graph_input in self._inputs}

    def _run(
        self, run_once: Callable[[dict[str, np.ndarray]], list[np.ndarray]], feeds: dict[str, Feed]
    ) -> list[np.ndarray]:
        """Return the outputs for a batch. A graph with a fixed batch size gets the inputs that many at a time."""
        count = next((len(feed.values) for feed in feeds.values() if feed.values.ndim), 1)
        has_single_runs = any(feed.needs_single_runs for feed in feeds.values())
        first_shape = self._inputs[0].shape
        fixed_size = first_shape[0] if first_shape else None
        if has_single_runs:
            fixed_size = 1
        elif fixed_size is None or fixed_size == count:
            return run_once({name: feed.values for name, feed in feeds.items()})
        results = []
        for start in range(0, count, fixed_size):
            rows = np.arange(start, start + fixed_size) % count
            results.append(run_once({name: _take_rows(feed, rows) for name, feed in feeds.items()}))
        return [_join_fixed_batches(parts, fixed_size, count) for parts in zip(*results, strict=True)]

    def _get_session(self, request: LayerRequest | None) -> tuple[Any, list[GraphLayer]]:
        """Return a session that exposes the requested layers, and those layers."""
        if request not in self._sessions:
            proto = self._proto
            layers = []
            if request is not None:
                proto = copy.deepcopy(proto)
                layers = OnnxGraph(proto).expose_layers(request.reduce, request.activations)
            session = self._start_session(proto)
            self._sessions.pop(None, None)  # Each session holds the weights, and the plain one only served trials.
            self._sessions[request] = (session, layers)
        return self._sessions[request]

    def _start_session(self, proto: Any) -> Any:
        onnxruntime = import_extra("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = _FATAL_ERRORS_ONLY
        # Waiting threads would otherwise take the cores from the criteria.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self._weights_folder)
        )
        try:
            return onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise NncovError(
                f"onnxruntime cannot run {self._path}: {describe_error(error)}. Export it again, or upgrade."
            ) from error


def _take_rows(feed: Feed, rows: np.ndarray) -> np.ndarray:
    if feed.needs_single_runs:
        return feed.values[rows[0], ...]
    return feed.values[rows % len(feed.values)] if feed.values.ndim else feed.values


def _read_layer(layer: GraphLayer, arrays: dict[str, np.ndarray]) -> LayerValues:
    output = torch.from_numpy(arrays[layer.output_name])
    layer_input = torch.from_numpy(arrays[layer.input_name]) if layer.input_name else None
    if layer.operator.endswith(RECURRENT_SUFFIXES):
        output = output.flatten(2)  # The units of both directions are neurons.
    is_pooled = all(x.shape[2:].numel() == 1 for x in (output, layer_input) if x is not None)
    if layer.feature_axis == 1 and is_pooled:
        output = output.flatten(1)
        if layer_input is not None:
            layer_input = layer_input.flatten(1)
    return layer, output, layer_input


def _join_fixed_batches(parts: tuple[Any, ...], fixed_size: int, count: int) -> np.ndarray:
    """Join one output of several runs along its batch axis, and keep the first `count` inputs."""
    shape = np.shape(parts[0])
    if fixed_size == 1 and (len(shape) < 2 or shape[0] != 1):
        return np.stack(parts)
    if fixed_size not in shape:
        raise ValueError(f"its batch is fixed at {fixed_size}, and a layer of shape {shape} hides the inputs in it")
    axis = shape.index(fixed_size)
    return np.concatenate(parts, axis).take(range(count), axis)
