"""Criteria whose value is the share of some cells that inputs have hit."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.growth import growth
from nncov.criteria.hits import Hits
from nncov.criteria.reference import Reference
from nncov.criteria.result import LayerResult, Result, ValueKind
from nncov.data.tensors import nonzero_flat
from nncov.errors import NncovError

MAX_CELLS = 2**28
MAX_CLASS_CELLS = 2**25


class ShareCriterion(Criterion):
    """Define `hits`, and counting, gains, merging, storage and per-layer results follow.

    The state counts how many inputs hit each cell, which also gives the growth curve.
    """

    kind: ClassVar[ValueKind] = "share"
    cells_per_neuron: int | None = None
    """Set this if each neuron owns so many consecutive cells. It gives results per neuron."""

    def __init__(self) -> None:
        self.inputs = 0
        self.counts: dict[str, Tensor] = {}
        self._by_class: dict[str, Tensor] | None = {}
        self._found: list[tuple[str, Hits]] | None = None  # From `_admit` to `_update`, which subclasses extend.

    @abstractmethod
    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        """Yield each layer's name and the cells that the batch hits there."""

    def check_size(self, widths: Mapping[str, int], inputs: int | None) -> None:
        self._check_cells((self.cells_per_neuron or 0) * sum(widths.values()))

    def fit(self, reference: Reference) -> None:
        self.check_size(reference.widths, None)
        # A layer that only the reference reaches is still there to be covered.
        if self.cells_per_neuron:
            for name, width in reference.widths.items():
                self._counter(name, width * self.cells_per_neuron, torch.device("cpu"))

    def _update(self, batch: Activations) -> None:
        self.inputs += len(batch)
        found, self._found = self._found or list(self.hits(batch)), None
        for name, hits in found:
            hits._count(self._counter(name, hits.total, hits._device))
        self._update_classes(batch, found)

    def _admit(self, batch: Activations) -> Tensor:
        """A new cell is credited to the first input that hits it."""
        found, new = list(self.hits(batch)), torch.zeros(len(batch), dtype=torch.long, device="cpu")
        for name, hits in found:
            seen = self._counter(name, hits.total, hits.cells.device).index_select(0, hits.cells)
            if len(unseen := nonzero_flat(seen == 0)):
                rows, (cells, which) = hits.rows[unseen].cpu(), hits.cells[unseen].cpu().unique(return_inverse=True)
                first = torch.full_like(cells, len(batch)).scatter_reduce_(0, which, rows, "amin")
                new += first.bincount(minlength=len(batch))
        self._found, self._by_class = found, None  # Searched inputs say nothing about the classes of a suite.
        self._update(batch)
        return new.double() / max(1, sum(map(len, self.counts.values())))

    def value(self) -> float | None:
        covered = sum(int(counts.count_nonzero()) for counts in self.counts.values())
        return covered / max(1, sum(map(len, self.counts.values())))

    def _gain(self, batch: Activations) -> Tensor:
        new = torch.zeros(len(batch), dtype=torch.long, device=batch.device)
        totals = {name: len(counts) for name, counts in self.counts.items()}
        for name, hits in self.hits(batch):
            rows, totals[name] = hits.rows, hits.total
            if name in self.counts:
                rows = rows[self._counter(name, hits.total, hits.cells.device)[hits.cells] == 0]
            new += rows.bincount(minlength=len(batch)).to(new.device)
        return new.cpu().double() / max(1, sum(totals.values()))

    def _merge(self, other: "ShareCriterion") -> None:
        self.inputs += other.inputs
        for name, theirs in other.counts.items():
            device = self.counts.get(name, theirs).device
            self._counter(name, len(theirs), device).add_(theirs.to(device))
        if self._by_class is None or other._by_class is None:
            self._by_class = None
            return
        for name, theirs in other._by_class.items():
            mine = self._by_class.get(name)
            self._by_class[name] = theirs.clone() if mine is None else mine | theirs.to(mine.device)

    def result(self) -> Result:
        layers = {name: self._layer_result(counts) for name, counts in self.counts.items()}
        covered = sum(layer.covered or 0 for layer in layers.values())
        total = sum(len(counts) for counts in self.counts.values())
        details: dict[str, Any] = {}
        if total:
            histogram = pad_sequence([counts.bincount().cpu() for counts in self.counts.values()]).sum(1)
            details["growth"] = growth(histogram.numpy(), self.inputs, total)
        if self._by_class:
            per_class = torch.stack([_row_counts(hit) for hit in self._by_class.values()]).sum(0)
            details["by_class"] = (per_class.double() / total).tolist()
        return self._result(covered / max(1, total), covered=covered, total=total, layers=layers, details=details)

    def state(self) -> dict[str, Any]:
        return {"inputs": self.inputs, "counts": self.counts, "by_class": self._by_class}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.inputs = state["inputs"]
        self.counts = {name: counts.clone() for name, counts in state["counts"].items()}
        by_class = state["by_class"]
        self._by_class = None if by_class is None else {name: hit.clone() for name, hit in by_class.items()}

    def _counter(self, name: str, total: int, device: torch.device) -> Tensor:
        if name not in self.counts:
            self._check_cells(total + sum(len(counts) for counts in self.counts.values()))
            self.counts[name] = torch.zeros(total, dtype=torch.int32, device=device)
        if len(self.counts[name]) != total:
            raise NncovError(f"{self.label}: layer {name} changed its width. Measure one model at a time.")
        self.counts[name] = self.counts[name].to(device)
        return self.counts[name]

    def _check_cells(self, needed: int) -> None:
        if needed > MAX_CELLS:
            raise NncovError(
                f"{self.label} would need {needed:,} cells, over the limit of {MAX_CELLS:,}. "
                "Lower its parameters, or measure fewer neurons with --layers or --reduce."
            )

    def _update_classes(self, batch: Activations, found: list[tuple[str, Hits]]) -> None:
        if batch.outputs is None or self._by_class is None:
            return
        classes = batch.outputs.shape[1]
        if classes * sum(len(counts) for counts in self.counts.values()) > MAX_CLASS_CELLS:
            self._by_class = None
            return
        group = batch.predicted
        if batch.labels is not None:
            group = torch.where((batch.labels >= 0) & (batch.labels < classes), batch.labels, group)
        for name, hits in found:
            device = hits._device
            if name not in self._by_class:
                self._by_class[name] = torch.zeros(classes, hits.total, dtype=torch.bool, device=device)
            hit = self._by_class[name] = self._by_class[name].to(device)
            hits._mark(hit.view(-1), group.to(device) * hits.total)

    def _layer_result(self, counts: Tensor) -> LayerResult:
        hit = counts > 0
        covered = int(hit.sum())
        each = self.cells_per_neuron
        neurons = hit.view(-1, each).float().mean(1).cpu().numpy() if each else None
        return LayerResult(covered / len(hit), covered, len(hit), neurons=neurons)


def _row_counts(mask: Tensor) -> Tensor:
    """torch's sum would first copy the mask at eight bytes a cell."""
    return torch.from_numpy(np.count_nonzero(mask.cpu().numpy(), axis=1))
