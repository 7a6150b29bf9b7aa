"""An ONNX file as a module, which takes pictures with their colours first like any other."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nncov.errors import NncovError, describe_error, format_list
from nncov.io.user_code import import_extra
from nncov.models.onnx.graph import Graph, GraphLayer

# The first feature maps are several times as large as the picture.
MAP_GROWTH = 8


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]

    @property
    def colours_last(self) -> bool:
        return len(self.shape) == 4 and self.shape[3] in (1, 3, 4) and self.shape[1] not in (1, 3, 4)


class OnnxModule(nn.Module):
    def __init__(self, model: Any, path: Path, ports: list[Port], digest: bytes) -> None:
        super().__init__()
        self.register_buffer("digest", torch.frombuffer(bytearray(digest), dtype=torch.uint8))  # For fingerprints.
        self.ports, self.ends_in_sigmoid = ports, Graph(model).ends_in_sigmoid()
        first = ports[0]
        self.input_channels = first.shape[3 if first.colours_last else 1] if len(first.shape) == 4 else None
        self.largest = 1
        """The values that one input takes up. Layers leave the graph reduced, so they do not show it."""
        self._threads = torch.get_num_threads()
        self._model, self._path = model, path
        self._outputs = [output.name for output in model.graph.output]
        self._sessions: dict[tuple[str, bool] | None, tuple[Any, list[GraphLayer]]] = {}
        self._watched: tuple[str, bool] | None = None
        self._seen: list[tuple[GraphLayer, Tensor, Tensor | None]] = []

    def watch(self, reduce: str, activations: bool) -> None:
        """The next call also gives its layers, to `seen`."""
        self._watched = reduce, activations

    @contextmanager
    def having_the_cores(self) -> Iterator[None]:
        """torch's threads spin for a while after each operation, which halves onnxruntime's speed."""
        before = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def seen(self) -> list[tuple[GraphLayer, Tensor, Tensor | None]]:
        """Each layer with its output and, for the last weighted one, its input."""
        seen, self._seen = self._seen, []
        return seen

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        watched, self._watched = self._watched, None
        feeds = self._feeds({**dict(zip((port.name for port in self.ports), args, strict=False)), **kwargs})
        session, layers = self._session(watched)
        names = list(
            dict.fromkeys([*self._outputs, *(v for layer in layers for v in (layer.value, layer.source) if v)])
        )
        found = dict(zip(names, self._run(session, names, feeds), strict=True))
        for layer in layers:
            values = _tensor(found[layer.value])
            values = values.flatten(2) if layer.kind.endswith(("LSTM", "GRU", "RNN")) else values
            pair = values, _tensor(found[layer.source]) if layer.source else None
            if (
                layer.axis == 1
                and values.shape[2:].numel() == 1
                and (pair[1] is None or pair[1].shape[2:].numel() == 1)
            ):
                pair = values.flatten(1), None if pair[1] is None else pair[1].flatten(1)
            self._seen.append((layer, *pair))
        outputs = {name: _tensor(found[name]) for name in self._outputs if np.asarray(found[name]).dtype.kind in "buif"}
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _feeds(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        if "input_ids" in given:
            ids = given["input_ids"]
            positions = torch.arange(ids.shape[1]).expand_as(ids)
            given = {"token_type_ids": torch.zeros_like(ids), "position_ids": positions, **given}
        if missing := [port.name for port in self.ports if port.name not in given]:
            raise ValueError(f"it also needs the inputs {format_list(missing)}")
        feeds = {}
        for port in self.ports:
            x = given[port.name]
            if isinstance(x, Tensor):
                self.largest = x[0].numel() * (MAP_GROWTH if x.ndim == 4 else 1)
                x = x.movedim(1, -1) if port.colours_last and x.ndim == 4 else x
                x = (x * 255).round().clamp(0, 255) if port.dtype == np.uint8 and x.is_floating_point() else x
                x = x.detach().cpu().numpy()
            feeds[port.name] = np.ascontiguousarray(x, port.dtype)
        return feeds

    def _run(self, session: Any, names: list[str], feeds: dict[str, np.ndarray]) -> list[Any]:
        """A graph with a fixed batch gets the inputs so many at a time."""
        count, size = len(feeds[self.ports[0].name]), (*self.ports[0].shape, None)[0]
        if size in (None, count):
            return list(session.run(names, feeds))
        assert size is not None
        starts = range(0, count, size)
        parts = [
            session.run(names, {k: x[np.arange(at, at + size) % count] for k, x in feeds.items()}) for at in starts
        ]
        return [_joined(values, size, count) for values in zip(*parts, strict=True)]

    def _session(self, watched: tuple[str, bool] | None) -> tuple[Any, list[GraphLayer]]:
        if watched not in self._sessions:
            runtime, model = import_extra("onnxruntime", "onnx"), copy.deepcopy(self._model) if watched else self._model
            layers = Graph(model).show_layers(*watched) if watched else []
            options = runtime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = self._threads, 4
            # Waiting threads would otherwise take the cores from the criteria.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(self._path.absolute().parent)
            )
            try:
                session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            except Exception as error:
                raise NncovError(
                    f"onnxruntime cannot run {self._path}: {describe_error(error)}. Export it again, or upgrade."
                ) from error
            self._sessions = {key: value for key, value in self._sessions.items() if key is not None}
            self._sessions[watched] = session, layers
        return self._sessions[watched]


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.asarray(values))


def _joined(parts: tuple[Any, ...], size: int, count: int) -> np.ndarray:
    shape = np.shape(parts[0])
    if size == 1 and shape[:1] != (1,):
        return np.stack(parts)
    if size not in shape:
        raise ValueError(f"its batch is fixed at {size}, and a layer of shape {shape} hides the inputs in it")
    axis = shape.index(size)
    return np.concatenate(parts, axis).take(range(count), axis)
