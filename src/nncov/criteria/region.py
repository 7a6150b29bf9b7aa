"""Region coverage, which finds the neighbourhoods of the reference data that hold a test input."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.gaps import build_group_tree, expected_coverage, find_gaps
from nncov.criteria.hits import Hits
from nncov.criteria.numerics.neighbours import CPU_CHUNK_VALUES, NearestNeighbours
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import to_arrays, to_float64
from nncov.errors import CannotFit, NncovError, option


@register
class RegionCoverage(ShareCriterion):
    """Region coverage (`region`) is the share of reference inputs that have a test input near them.

    It applies the coverage measure of Naeem et al., "Reliable Fidelity and Diversity Metrics for Generative Models",
    ICML 2020, to the traces of the model under test. The anchors are a seeded sample of the reference traces.

        Each anchor is the centre of a ball that reaches its k-th nearest other anchor.
        region = (balls that hold a test trace, boundary included) / (all balls)

    The value rises with the size of the suite, so `details["expected"]` gives what as many reference inputs would
    reach, and `details["gaps"]` lists the groups of anchors that fall far short of that.

    Args:
        k: The neighbour that sets a ball's radius.
        anchors: The largest number of anchors.

    Example:
        >>> train = torch.tensor([[0.0], [1.0], [3.0], [10.0]])  # With k=1, the radii are 1, 1, 2 and 7.
        >>> criterion = RegionCoverage(k=1)
        >>> criterion.fit(Reference.from_activations(Activations({}, trace=train)))
        >>> criterion.update(Activations({}, trace=torch.tensor([[4.0]])))
        >>> criterion.value()
        0.5
    """

    name = "region"
    title = "Region coverage"
    means = "Training inputs that have a test near them, in the model's own features."
    caveat = "It rises with suite size: read it against what as many training inputs would reach."
    needs_reference = True

    def __init__(self, k: int = 5, anchors: int = 10_000) -> None:
        super().__init__()
        self.k = k
        self.anchors = anchors
        self._check("k", 1, 1000)
        self._check("anchors", 1)
        self._trace_layer = ""
        self._anchor_table: dict[str, Tensor] = {}  # `find_gaps` describes its keys.

    def fit(self, reference: Reference) -> None:
        traces = reference.require_traces()[: self.anchors]
        if len(traces) <= self.k:
            raise CannotFit(f"it needs more than k={self.k} anchors and has {len(traces)}; add reference data")
        self._trace_layer = reference.trace_layer
        self._neighbours = NearestNeighbours(traces)
        self._radii = self._compute_radii(traces)

        classes = reference.classes[: len(traces)]
        order, nodes = build_group_tree(traces, classes)
        self._anchor_table = {"indices": reference.indices[: len(traces)].cpu(), "order": order, "nodes": nodes}
        if reference.has_classes:
            self._anchor_table["classes"] = classes.cpu()
        self._ensure_counts(self._trace_layer, len(traces), traces.device)
        self._by_class = None  # `result` gives the covered share of each class's anchors instead.

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        if batch.trace is not None:
            rows, balls = self._neighbours.within(batch.trace, self._radii)
            yield self._trace_layer, Hits(rows, balls, len(self._radii))

    def result(self) -> Result:
        result = super().result()
        is_covered = next(iter(self.counts.values())).cpu() > 0
        details = {
            **result.details,
            "expected": expected_coverage(len(is_covered), self.inputs, self.k),
            **find_gaps(to_arrays(self._anchor_table), is_covered.numpy(), self.inputs, self.k),
        }
        if "classes" in self._anchor_table:
            classes = self._anchor_table["classes"]
            details["by_class"] = (classes.bincount(weights=is_covered.double()) / classes.bincount()).tolist()
        return replace(result, details=details)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "anchors": self._anchor_table}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        if self._anchor_table:
            self.counts = self._to_anchor_order(self.counts, state["anchors"]["indices"])
        else:
            self._anchor_table = dict(state["anchors"])

    def _merge(self, other: Any) -> None:
        if self._anchor_table and other._anchor_table:
            other = copy(other)
            other.counts = self._to_anchor_order(other.counts, other._anchor_table["indices"])
        super()._merge(other)

    def _to_anchor_order(self, counts: Mapping[str, Tensor], indices: Tensor) -> dict[str, Tensor]:
        """Put counts of the anchors at `indices` into this criterion's order. Files of format 1 have another."""
        sorted_indices, order = indices.cpu().sort()
        anchor_indices = self._anchor_table["indices"].cpu()
        if torch.equal(indices.cpu(), anchor_indices):
            return dict(counts)
        if not torch.equal(sorted_indices, anchor_indices.sort().values):
            raise NncovError(f"The parts of {self.label} have other anchors. Use the same {option('profile')} for all.")
        positions = order[torch.searchsorted(sorted_indices, anchor_indices)]
        return {name: values[positions.to(values.device)] for name, values in counts.items()}

    def _compute_radii(self, anchors: Tensor) -> Tensor:
        """Return the distance from each anchor to its k-th nearest other anchor."""
        radii = []
        for chunk in anchors.split(max(1, CPU_CHUNK_VALUES // self.k)):
            distances, _ = self._neighbours.nearest(chunk, self.k + 1)  # An anchor is its own nearest point.
            radii.append(distances[:, -1].clone())
        # The k-th other anchor lies on the boundary, and must stay inside when its last bits differ.
        rounding_error = 8 * torch.finfo(anchors.dtype).eps * to_float64(anchors).norm(dim=1)
        widened: Tensor = torch.cat(radii) + rounding_error
        return widened
