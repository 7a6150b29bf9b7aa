"""Summarises the reference data, which is usually the training set, for any criteria that are fitted later."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from nncov.capture.activations import FLOAT32_TOLERANCE, Activations
from nncov.criteria.numerics.reservoir import ContentPriorities, Reservoir, sampling_priorities
from nncov.criteria.numerics.statistics import (
    NeuronStatistics,
    add_statistics,
    statistics_from_state,
    statistics_to_state,
)
from nncov.data.tensors import map_leaves, to_device
from nncov.errors import CannotFit, ResultWarning, format_list, option

T = TypeVar("T")

# Traces and neuron values are sampled, with a limit on the rows and a limit on the values in all rows.
MAX_TRACES = 100_000
MAX_TRACE_VALUES = 2**28
MAX_SAMPLE_ROWS = 1000
MAX_SAMPLE_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class Reference:
    """A summary of the reference data, which `Criterion.fit` receives. Sampled rows are in a seeded random order.

    That order comes from the content of the inputs, and not from their positions.

    Args:
        count: The number of reference inputs.
        layers: For each layer, every neuron's minimum `lo`, maximum `hi`, `mean` and standard deviation `sd`.
        sample: For each layer, the neuron values of up to 1,000 inputs.
        traces: The traces of up to 100,000 inputs, or None if the model has no trace. By default an input's trace is
            what enters the model's last weighted layer.
        classes: The predicted class of each trace.
        indices: The position of each trace's input in the reference data.
        has_classes: Whether the model is a classifier. If it is not, every class is 0.
        traced: How many inputs had a trace. This exceeds `len(traces)` if the traces were sampled.
        trace_layer: The name of the layer that the traces come from.
        tolerance: The model's rounding error, relative to a neuron's largest magnitude.
        layer_tolerances: For some layers, a further rounding error, relative to the layer's largest magnitude.
        leave_one_out: Whether the default bounds of `lsc` and `mdsc` come from leave-one-out scores. A profile of
            format 1 holds out every fifth trace instead, and so keeps the bounds of its runs.

    Example:
        >>> train = nncov.Activations({"fc": torch.tensor([[0.0, 5.0], [2.0, 5.0]])})
        >>> reference = nncov.Reference.from_activations(train)
        >>> reference.layers["fc"].hi.tolist(), reference.layers["fc"].sd.tolist()
        ([2.0, 5.0], [1.0, 0.0])
    """

    count: int
    layers: Mapping[str, NeuronStatistics]
    sample: Mapping[str, Tensor]
    traces: Tensor | None
    classes: Tensor
    indices: Tensor
    has_classes: bool
    traced: int
    trace_layer: str
    tolerance: float
    layer_tolerances: Mapping[str, float] = field(default_factory=dict)
    leave_one_out: bool = True
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def from_activations(batch: Activations) -> "Reference":
        """Summarise one batch, to fit a criterion without a model, as in a test.

        Args:
            batch: The activations of all the reference inputs.

        Returns:
            Their summary, with the tolerance of float32.
        """
        builder = ReferenceBuilder()
        builder.add(batch, torch.arange(len(batch), device="cpu"), ContentPriorities(0).draw(_hash_activations(batch)))
        return builder.finish()

    @property
    def widths(self) -> dict[str, int]:
        """The number of neurons in each layer."""
        return {name: len(layer.lo) for name, layer in self.layers.items()}

    def require_traces(self) -> Tensor:
        """Return the traces, of shape (inputs, features), or raise `CannotFit` if there are none."""
        if self.traces is None:
            raise CannotFit(f"the reference data gave no traces; name a layer with {option('trace')}")
        return self.traces

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Compute something once for all the criteria that are fitted on this reference.

        Args:
            key: Identifies what is computed.
            build: Computes it. It is only called the first time that `key` is used.

        Returns:
            What `build` returned for this key.
        """
        if key not in self._cache:
            self._cache[key] = build()
        value: T = self._cache[key]
        return value

    def to_tree(self) -> dict[str, Any]:
        """Return the summary as nested dicts of tensors and JSON values. The keys are the format of profile files."""
        return {
            "count": self.count,
            "layers": statistics_to_state(self.layers),
            "sample": self.sample,
            "traces": self.traces,
            "classes": self.classes,
            "indices": self.indices,
            "has_classes": self.has_classes,
            "traced": self.traced,
            "trace_layer": self.trace_layer,
            "tolerance": self.tolerance,
            "layer_tolerances": self.layer_tolerances,
            "leave_one_out": self.leave_one_out,
        }

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any], device: torch.device) -> "Reference":
        """Rebuild a summary.

        Args:
            tree: What `to_tree` returned.
            device: Where to put the tensors.

        Returns:
            The summary, with nothing cached.
        """
        tree = map_leaves(lambda leaf: to_device(leaf, device) if isinstance(leaf, Tensor) else leaf, tree)
        return cls(
            count=tree["count"],
            layers=statistics_from_state(tree["layers"]),
            sample=tree["sample"],
            traces=tree["traces"],
            classes=tree["classes"],
            indices=tree["indices"],
            has_classes=tree["has_classes"],
            traced=tree["traced"],
            trace_layer=tree["trace_layer"],
            tolerance=tree["tolerance"],
            layer_tolerances=tree.get("layer_tolerances", {}),
            leave_one_out=tree.get("leave_one_out", False),
        )


class ReferenceBuilder:
    """Builds a `Reference` from a stream of batches, in bounded memory."""

    def __init__(self, seed: int = 0) -> None:
        self.count = 0
        self._seed = seed
        self._layers: dict[str, NeuronStatistics] = {}
        self._sample: dict[str, Reservoir] = {}
        self._traces: Reservoir | None = None
        self._traced = 0
        self._has_classes = False

    def add(self, batch: Activations, indices: Tensor, priorities: Tensor | None = None) -> None:
        """Add the finite inputs of a batch. `indices` are the inputs' positions in the reference data.

        The inputs with the lowest `priorities` are sampled. Without them, the positions decide.
        """
        if priorities is None:
            priorities = sampling_priorities(indices, self._seed)
        is_finite = batch.finite.cpu()
        indices = indices[is_finite]
        priorities = priorities[is_finite]
        batch = batch.only_finite()
        if not len(batch):
            return
        self.count += len(batch)
        self._has_classes = batch.outputs is not None
        add_statistics(self._layers, batch)

        neurons = max(1, sum(batch.widths.values()))
        sample_rows = max(2, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // neurons))
        for name, values in batch.layers.items():
            self._sample.setdefault(name, Reservoir(sample_rows)).add(priorities, values)

        if batch.trace is not None:
            if self._traces is None:
                self._traces = Reservoir(max(2, min(MAX_TRACES, MAX_TRACE_VALUES // batch.trace.shape[1])))
            self._traces.add(priorities, batch.trace, batch.predicted, indices.to(batch.device))
            self._traced += len(batch)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint stores."""
        return {
            "count": self.count,
            "layers": statistics_to_state(self._layers),
            "sample": {name: reservoir.state() for name, reservoir in self._sample.items()},
            "traces": None if self._traces is None else self._traces.state(),
            "traced": self._traced,
            "has_classes": self._has_classes,
        }

    def load_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        """Continue from a checkpoint, with the tensors on `device`."""
        self.count = state["count"]
        self._layers = {name: layer.to(device) for name, layer in statistics_from_state(state["layers"]).items()}
        self._sample = {name: Reservoir.from_state(sample, device) for name, sample in state["sample"].items()}
        self._traces = None if state["traces"] is None else Reservoir.from_state(state["traces"], device)
        self._traced = state["traced"]
        self._has_classes = state["has_classes"]

    def finish(self, trace_layer: str = "trace", tolerance: float = FLOAT32_TOLERANCE) -> Reference:
        """Return the summary of all the batches so far."""
        if self._traces is None:
            traces = None
            classes = indices = torch.zeros(0, dtype=torch.long, device="cpu")
        else:
            traces, classes, indices = self._traces.columns()
        return Reference(
            count=self.count,
            layers=self._layers,
            sample={name: reservoir.columns()[0] for name, reservoir in self._sample.items()},
            traces=traces,
            classes=classes,
            indices=indices,
            has_classes=self._has_classes,
            traced=self._traced,
            trace_layer=trace_layer,
            tolerance=tolerance,
        )


def _hash_activations(batch: Activations) -> np.ndarray:
    """Hash each input's activations to 64 bits, for a batch whose inputs are not at hand."""
    parts = [part for part in (*batch.layers.values(), batch.trace, batch.outputs) if part is not None]
    rows = torch.cat([part.detach().cpu().double().flatten(1) for part in parts], dim=1).numpy()
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in rows], dtype=np.uint64)


def warn_of_unfitted_layers(names: Collection[str]) -> tuple[ResultWarning, ...]:
    """Return the warning, if any is due, for layers that ran on the suite and never on the reference data."""
    if not names:
        return ()
    message = f"Left out, because no reference input reached them: {format_list(sorted(names))}."
    return (ResultWarning("layers-without-reference", message),)
