"""Region coverage: which neighbourhoods of the reference data hold a test."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.gaps import find_gaps, group_tree
from nncov.criteria.hits import Hits
from nncov.criteria.neighbours import CHUNK_VALUES, Neighbours
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import to_arrays, to_float64
from nncov.errors import CannotFit


@register
class RegionCoverage(ShareCriterion):
    """The share of balls that hold a test trace, boundary included.

    Each of at most `anchors` reference traces is the centre of a ball that reaches its k-th nearest
    other anchor.
    """

    name = "region"
    title = "Region coverage"
    means = "Training inputs that have a test near them, in the model's own features."
    caveat = "It rises with suite size: read it against what as many training inputs would reach."
    needs_reference = True

    def __init__(self, k: int = 5, anchors: int = 10_000) -> None:
        super().__init__()
        self.k, self.anchors = k, anchors
        self._check("k", 1, 1000)
        self._check("anchors", 1)
        self._layer = ""
        self._anchors: dict[str, Tensor] = {}

    def fit(self, reference: Reference) -> None:
        traces = reference.require_traces()[: self.anchors]
        if len(traces) <= self.k:
            raise CannotFit(f"it needs more than k={self.k} anchors and has {len(traces)}; add reference data")
        self._layer = reference.trace_layer
        self._search = Neighbours(traces)
        # An anchor is its own nearest point. The k-th other one lies on the boundary, and must stay
        # inside when its last bits differ.
        parts = traces.split(max(1, CHUNK_VALUES // self.k))
        radii = torch.cat([self._search.nearest(part, self.k + 1)[0][:, -1].clone() for part in parts])
        self._radii = radii + 8 * torch.finfo(traces.dtype).eps * to_float64(traces).norm(dim=1)
        self._anchors = {"indices": reference.indices[: len(traces)].cpu()}
        self._anchors |= group_tree(traces, reference.classes[: len(traces)])
        if reference.has_classes:
            self._anchors["classes"] = reference.classes[: len(traces)].cpu()
        self._counter(self._layer, len(traces), traces.device)
        self._by_class = None  # Replaced by the share of each class's own anchors.

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        if batch.trace is not None:
            yield self._layer, Hits(*self._search.within(batch.trace, self._radii), len(self._radii))

    def result(self) -> Result:
        result = super().result()
        covered = next(iter(self.counts.values())).cpu() > 0
        expected = 1 - (len(covered) / (len(covered) + self.inputs)) ** self.k
        details = {**result.details, "expected": expected}
        details |= find_gaps(to_arrays(self._anchors), covered.numpy(), self.inputs, self.k)
        if "classes" in self._anchors:
            classes = self._anchors["classes"]
            details["by_class"] = (classes.bincount(covered.double()) / classes.bincount()).tolist()
        return replace(result, details=details)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "anchors": self._anchors}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._anchors = dict(state["anchors"])
