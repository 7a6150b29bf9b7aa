"""Criteria that compare each neuron with its range on the reference data."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.hits import DenseHits, Hits
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.criteria.statistics import NeuronStatistics, exact_values
from nncov.data.tensors import nonzero_flat, nonzero_pairs
from nncov.errors import format_list


class RangeCriterion(ShareCriterion):
    needs_reference = True

    def __init__(self) -> None:
        super().__init__()
        self._ranges: dict[str, tuple[NeuronStatistics, Tensor]] = {}
        self._rangeless: set[str] = set()

    @abstractmethod
    def layer_hits(self, batch: Activations, name: str, neurons: NeuronStatistics, slack: Tensor) -> Hits:
        """`slack` is each neuron's rounding error: a value that close to a bound is on it."""

    def fit(self, reference: Reference) -> None:
        super().fit(reference)
        for name, layer in reference.layers.items():
            self._ranges[name] = layer, reference.tolerance * torch.maximum(layer.lo.abs(), layer.hi.abs())

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        for name in batch.layers:
            if name in self._ranges:
                yield name, self.layer_hits(batch, name, *self._ranges[name])

    def _update(self, batch: Activations) -> None:
        super()._update(batch)
        self._rangeless |= batch.layers.keys() - self._ranges.keys()

    def _merge(self, other: Any) -> None:
        super()._merge(other)
        self._rangeless |= other._rangeless

    def result(self) -> Result:
        warning = f"Left out, because no reference input reached them: {format_list(sorted(self._rangeless))}."
        return replace(super().result(), warnings=(warning,) if self._rangeless else ())

    def state(self) -> dict[str, Any]:
        return {**super().state(), "rangeless": sorted(self._rangeless)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._rangeless = set(state["rangeless"])


@register
class KMultisectionCoverage(RangeCriterion):
    """A value in [lo, hi] hits section clamp(ceil(k (v - lo) / (hi - lo)), 1, k). Sections hit over k N."""

    name = "kmnc"
    title = "k-multisection coverage"
    means = "Sections of each neuron's training range that some input fell into."
    caveat = "It rises with suite size and with noise, and ignores how neurons act together."

    def __init__(self, k: int = 100) -> None:
        super().__init__()
        self.k = self.cells_per_neuron = k
        self._check("k", 1, 1_000_000)

    def layer_hits(self, batch: Activations, name: str, neurons: NeuronStatistics, slack: Tensor) -> Hits:
        v, span = exact_values(batch, name), neurons.hi - neurons.lo
        # A range no wider than rounding error is one point: everything in it is in section 1.
        span = torch.where(span > slack, span, torch.inf)
        cells = (v - neurons.lo).mul_(self.k).div_(span).ceil_().clamp_(1, self.k)
        if batch.layers[name].dtype == torch.float64:
            cells.nan_to_num_(1)  # Where the product overflowed.
        cells += torch.arange(v.shape[1], dtype=v.dtype, device=v.device) * self.k - 1
        outside = _past_the_ends(batch, name, neurons, 0.0, slack)
        return DenseHits(cells.long(), outside.rows * v.shape[1] + outside.cells // 2, v.shape[1] * self.k)


class CornerCriterion(RangeCriterion):
    """With one cell a neuron, that is its upper end. With two, the lower comes first."""

    def __init__(self, sigma: float = 0.0) -> None:
        super().__init__()
        self.sigma = sigma
        self._check("sigma", 0)

    def layer_hits(self, batch: Activations, name: str, neurons: NeuronStatistics, slack: Tensor) -> Hits:
        hits = _past_the_ends(batch, name, neurons, self.sigma, slack)
        if self.cells_per_neuron == 2:
            return hits
        upper = nonzero_flat(hits.cells % 2 == 1)
        return Hits(hits.rows[upper], hits.cells[upper] // 2, hits.total // 2)


@register
class BoundaryCoverage(CornerCriterion):
    """Neurons seen below lo - sigma sd, plus those seen above hi + sigma sd, over 2N."""

    name = "nbc"
    title = "Boundary coverage"
    means = "Ends of neurons' training ranges that some input went past."
    caveat = "Higher is not always better: noise and invalid inputs raise it too."
    cells_per_neuron = 2


@register
class StrongActivationCoverage(CornerCriterion):
    """Neurons seen above hi + sigma sd, over N."""

    name = "snac"
    title = "Strong activation coverage"
    means = "Neurons that some input drove above their training maximum."
    caveat = "It is the upper side of nbc, and noise and invalid inputs raise it likewise."
    cells_per_neuron = 1


def _past_the_ends(batch: Activations, name: str, neurons: NeuronStatistics, sigma: float, slack: Tensor) -> Hits:
    """Values below and above the range widened by `sigma`, which all the criteria here share."""

    def find() -> Hits:
        v, room = exact_values(batch, name), sigma * neurons.sd
        top, bottom = neurons.hi + room + slack, neurons.lo - room - slack
        rows, columns = nonzero_pairs(v.clamp(bottom, top).ne_(v).bool())
        return Hits(rows, 2 * columns + (v[rows, columns] > top[columns]), 2 * v.shape[1])

    return batch.memo(("past the ends", neurons, sigma), find)
