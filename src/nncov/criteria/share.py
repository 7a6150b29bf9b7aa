"""The base class of criteria whose value is the share of cells that the inputs have hit."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion, fewer_neurons_advice
from nncov.criteria.hits import Hits
from nncov.criteria.numerics.growth import growth_curve
from nncov.criteria.reference import Reference
from nncov.criteria.result import LayerResult, Result, ValueKind
from nncov.errors import NncovError

MAX_CELLS = 2**28
# Coverage by class is dropped when classes times cells exceeds this.
MAX_CLASS_CELLS = 2**25


class ShareCriterion(Criterion):
    """A criterion whose value is the share of cells that at least one input has hit.

    A cell is one thing to cover, such as a neuron or a section of a neuron's range. A subclass only implements
    `hits`. Gains, merging, storage, the growth curve and the results by layer and by class follow from that.

    Attributes:
        cells_per_neuron: Set this if each neuron has so many consecutive cells. It gives results for each neuron.
        inputs: The number of inputs so far.
        counts: For each layer, how many inputs have hit each cell.

    Example:
        >>> class PositiveCoverage(nncov.ShareCriterion):
        ...     name = "positive"
        ...     cells_per_neuron = 1
        ...
        ...     def hits(self, batch):
        ...         for layer, values in batch.layers.items():
        ...             yield layer, nncov.Hits.where(values > 0)
        >>> criterion = PositiveCoverage()
        >>> criterion.update(nncov.Activations({"fc": torch.tensor([[1.0, -1.0], [2.0, 0.0]])}))
        >>> criterion.value()
        0.5
        >>> criterion.gain(nncov.Activations({"fc": torch.tensor([[3.0, 0.0], [0.0, 3.0]])})).tolist()
        [0.0, 0.5]
    """

    kind: ClassVar[ValueKind] = "share"
    cells_per_neuron: int | None = None

    def __init__(self) -> None:
        self.inputs = 0
        self.counts: dict[str, Tensor] = {}
        # For each layer, (classes, cells) booleans. It is None once coverage by class has been dropped.
        self._by_class: dict[str, Tensor] | None = {}
        # `_admit` leaves the batch's hits here, so that `_update`, which subclasses extend, need not find them again.
        self._pending_hits: list[tuple[str, Hits]] | None = None

    @abstractmethod
    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        """Find the cells that a batch hits, without changing the state.

        Args:
            batch: The activations of inputs without NaN or infinity.

        Yields:
            Each layer's name, and the `Hits` in that layer.
        """

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        if self.cells_per_neuron:
            self._check_cell_limit(self.cells_per_neuron * sum(widths.values()))

    def fit(self, reference: Reference) -> None:
        self.check_size(reference.widths, None)
        # A layer that only the reference data reaches still counts towards the total.
        if self.cells_per_neuron:
            for name, width in reference.widths.items():
                self._ensure_counts(name, width * self.cells_per_neuron, torch.device("cpu"))

    def value(self) -> float | None:
        covered = int(_add_up([counts.count_nonzero() for counts in self.counts.values()])) if self.counts else 0
        return covered / max(1, self._total_cells())

    def result(self) -> Result:
        layers = {name: self._layer_result(counts) for name, counts in self.counts.items()}
        covered = sum(layer.covered or 0 for layer in layers.values())
        total = self._total_cells()
        details: dict[str, Any] = {}
        if total:
            histogram = pad_sequence([counts.bincount().cpu() for counts in self.counts.values()]).sum(1)
            details["growth"] = growth_curve(histogram.numpy(), self.inputs, total)
        if self._by_class:
            covered_by_class = torch.stack([_count_true_by_row(table) for table in self._by_class.values()]).sum(0)
            details["by_class"] = (covered_by_class.double() / total).tolist()
        return self._result(covered / max(1, total), covered=covered, total=total, layers=layers, details=details)

    def state(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "counts": self.counts, "by_class": self._by_class}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.inputs = state["inputs"]
        self.counts = {name: counts.clone() for name, counts in state["counts"].items()}
        if state["by_class"] is None:
            self._by_class = None
        else:
            self._by_class = {name: table.clone() for name, table in state["by_class"].items()}

    def _update(self, batch: Activations) -> None:
        self.inputs += len(batch)
        layer_hits = self._pending_hits or list(self.hits(batch))
        self._pending_hits = None
        for name, hits in layer_hits:
            hits._add_to_counts(self._ensure_counts(name, hits.total, hits._device))
        self._update_by_class(batch, layer_hits)

    def _gain(self, batch: Activations) -> Tensor:
        new_cells = torch.zeros(len(batch), dtype=torch.long, device=batch.device)
        totals = {name: len(counts) for name, counts in self.counts.items()}
        for name, hits in self.hits(batch):
            totals[name] = hits.total
            rows = hits.rows
            if name in self.counts:
                counts = self._ensure_counts(name, hits.total, hits.cells.device)
                rows = rows[counts[hits.cells] == 0]
            new_cells += rows.bincount(minlength=len(batch)).to(new_cells.device)
        return new_cells.cpu().double() / max(1, sum(totals.values()))

    def _admit(self, batch: Activations) -> Tensor:
        """Add the whole batch at once, and credit each new cell to the first input that hits it."""
        layer_hits = list(self.hits(batch))
        by_layer = [
            hits._count_new_cells(self._ensure_counts(name, hits.total, hits._device), len(batch))
            for name, hits in layer_hits
        ]
        new_cells = _add_up(by_layer) if by_layer else torch.zeros(len(batch))
        self._by_class = None  # Generated inputs say nothing about the classes of a suite.
        self._pending_hits = layer_hits
        self._update(batch)
        return new_cells.double() / max(1, self._total_cells())

    def _merge(self, other: "ShareCriterion") -> None:
        self.inputs += other.inputs
        for name, other_counts in other.counts.items():
            device = self.counts.get(name, other_counts).device
            self._ensure_counts(name, len(other_counts), device).add_(other_counts.to(device))

        if self._by_class is None or other._by_class is None:
            self._by_class = None
            return
        for name, other_table in other._by_class.items():
            table = self._by_class.get(name)
            if table is None:
                self._by_class[name] = other_table.clone()
            else:
                self._by_class[name] = table | other_table.to(table.device)

    def _total_cells(self) -> int:
        return sum(len(counts) for counts in self.counts.values())

    def _ensure_counts(self, name: str, total: int, device: torch.device) -> Tensor:
        """Return a layer's counts on `device`, creating them if the layer is new."""
        if name not in self.counts:
            self._check_cell_limit(self._total_cells() + total)
            self.counts[name] = torch.zeros(total, dtype=torch.int32, device=device)
        if len(self.counts[name]) != total:
            raise NncovError(f"{self.label}: layer {name} changed its width. Measure one model at a time.")
        self.counts[name] = self.counts[name].to(device)
        return self.counts[name]

    def _check_cell_limit(self, cells: int) -> None:
        if cells > MAX_CELLS:
            raise NncovError(
                f"{self.label} would need {cells:,} cells, over the limit of {MAX_CELLS:,}. "
                f"Lower its parameters, or {fewer_neurons_advice()}."
            )

    def _update_by_class(self, batch: Activations, layer_hits: list[tuple[str, Hits]]) -> None:
        """Record which cells each class has hit. An input's class is its label if it has one, else its prediction."""
        if batch.outputs is None or self._by_class is None:
            return
        num_classes = batch.outputs.shape[1]
        if num_classes * self._total_cells() > MAX_CLASS_CELLS:
            self._by_class = None
            return
        classes = batch.predicted
        if batch.labels is not None:
            has_label = (batch.labels >= 0) & (batch.labels < num_classes)
            classes = torch.where(has_label, batch.labels, classes)
        for name, hits in layer_hits:
            device = hits._device
            if name not in self._by_class:
                self._by_class[name] = torch.zeros(num_classes, hits.total, dtype=torch.bool, device=device)
            self._by_class[name] = self._by_class[name].to(device)
            hits._mark_in_table(self._by_class[name].view(-1), classes.to(device) * hits.total)

    def _layer_result(self, counts: Tensor) -> LayerResult:
        is_covered = counts > 0
        covered = int(is_covered.sum())
        neurons = None
        if self.cells_per_neuron:
            neurons = is_covered.view(-1, self.cells_per_neuron).float().mean(1).cpu().numpy()
        return LayerResult(covered / len(counts), covered, len(counts), neurons=neurons)


def _add_up(by_layer: list[Tensor]) -> Tensor:
    """Return the sum over the layers on the CPU, with one wait for the device."""
    return torch.stack([values.to(by_layer[0].device) for values in by_layer]).sum(0).cpu()


def _count_true_by_row(mask: Tensor) -> Tensor:
    # torch's sum would first copy the mask, at eight bytes for each cell.
    return torch.from_numpy(np.count_nonzero(mask.cpu().numpy(), axis=1))
