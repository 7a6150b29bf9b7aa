"""What criteria may know of the reference data, whichever of them are asked for later."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from nncov.capture.activations import FLOAT32_TOLERANCE, Activations
from nncov.criteria.sampling import Reservoir, sampling_priorities
from nncov.criteria.statistics import NeuronStatistics, add_statistics, statistics_from
from nncov.data.tensors import map_leaves, to_device
from nncov.errors import CannotFit

T = TypeVar("T")

MAX_TRACES = 100_000
MAX_TRACE_VALUES = 2**28
SAMPLE_ROWS = 1000
MAX_SAMPLE_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class Reference:
    """A summary of the reference data. Sampled rows are in a seeded random order."""

    count: int
    layers: Mapping[str, NeuronStatistics]
    sample: Mapping[str, Tensor]
    """Per layer, the neuron values of up to 1,000 inputs."""
    traces: Tensor | None
    classes: Tensor
    """The predicted class of each trace."""
    indices: Tensor
    """The position of each trace's input in the reference data."""
    has_classes: bool
    traced: int
    """How many inputs had a trace; more than there are traces if those were sampled."""
    trace_layer: str
    tolerance: float
    """Rounding error, relative to a neuron's largest magnitude."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def widths(self) -> dict[str, int]:
        return {name: len(layer.lo) for name, layer in self.layers.items()}

    def require_traces(self) -> Tensor:
        if self.traces is None:
            raise CannotFit("the reference data gave no traces; name a layer with --trace")
        return self.traces

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """A fit that several criteria share is made once."""
        if key not in self._cache:
            self._cache[key] = build()
        value: T = self._cache[key]
        return value

    def to_tree(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "_cache"}
        return {**fields, "layers": {name: vars(layer) for name, layer in self.layers.items()}}

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any], device: torch.device) -> "Reference":
        moved = map_leaves(lambda leaf: to_device(leaf, device) if isinstance(leaf, Tensor) else leaf, tree)
        return cls(**{**moved, "layers": statistics_from(moved["layers"])})


class ReferenceBuilder:
    """Summarises a stream of batches in bounded memory."""

    def __init__(self, seed: int = 0) -> None:
        self.count = 0
        self._seed = seed
        self._layers: dict[str, NeuronStatistics] = {}
        self._sample: dict[str, Reservoir] = {}
        self._traces: Reservoir | None = None
        self._traced = 0
        self._has_classes = False

    def add(self, batch: Activations, indices: Tensor) -> None:
        indices = indices[batch.finite.cpu()]
        batch = batch.only_finite()
        if not len(batch):
            return
        self.count += len(batch)
        self._has_classes = batch.outputs is not None
        add_statistics(self._layers, batch)
        priority = sampling_priorities(indices, self._seed)
        rows = max(2, min(SAMPLE_ROWS, MAX_SAMPLE_VALUES // max(1, sum(batch.widths.values()))))
        for name, values in batch.layers.items():
            self._sample.setdefault(name, Reservoir(rows)).add(priority, values)
        if batch.trace is not None:
            if self._traces is None:
                self._traces = Reservoir(min(MAX_TRACES, max(2, MAX_TRACE_VALUES // batch.trace.shape[1])))
            self._traces.add(priority, batch.trace, batch.predicted, indices.to(batch.device))
            self._traced += len(batch)

    def state(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "layers": {name: vars(layer) for name, layer in self._layers.items()},
            "sample": {name: kept.state() for name, kept in self._sample.items()},
            "traces": self._traces and self._traces.state(),
            "traced": self._traced,
            "has_classes": self._has_classes,
        }

    def load_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        self.count, self._traced, self._has_classes = state["count"], state["traced"], state["has_classes"]
        self._layers = {name: layer.to(device) for name, layer in statistics_from(state["layers"]).items()}
        self._sample = {name: Reservoir.from_state(kept, device) for name, kept in state["sample"].items()}
        self._traces = state["traces"] and Reservoir.from_state(state["traces"], device)

    def finish(self, trace_layer: str = "trace", tolerance: float = FLOAT32_TOLERANCE) -> Reference:
        nothing = torch.zeros(0, dtype=torch.long, device="cpu")
        traces, classes, indices = self._traces.columns() if self._traces else (None, nothing, nothing)
        return Reference(
            count=self.count,
            layers=self._layers,
            sample={name: kept.columns()[0] for name, kept in self._sample.items()},
            traces=traces,
            classes=classes,
            indices=indices,
            has_classes=self._has_classes,
            traced=self._traced,
            trace_layer=trace_layer,
            tolerance=tolerance,
        )
