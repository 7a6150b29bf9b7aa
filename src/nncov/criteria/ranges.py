"""Criteria that compare each neuron with its range on the reference data."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nncov.activations import Activations
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.share import Hits, ShareCriterion
from nncov.criteria.statistics import NeuronStatistics, exact_values
from nncov.errors import listed
from nncov.results import Result
from nncov.tensors import true_in_rows


class RangeCriterion(ShareCriterion):
    needs_reference = True

    def __init__(self) -> None:
        super().__init__()
        self._ranges: dict[str, tuple[NeuronStatistics, Tensor]] = {}
        self._rangeless: set[str] = set()

    @abstractmethod
    def layer_hits(self, v: Tensor, neurons: NeuronStatistics, slack: Tensor) -> Hits:
        """`slack` is each neuron's rounding error: a value that close to a bound is on it."""

    def fit(self, reference: Reference) -> None:
        super().fit(reference)
        for name, layer in reference.layers.items():
            self._ranges[name] = layer, reference.tolerance * torch.maximum(layer.lo.abs(), layer.hi.abs())

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        for name in batch.layers:
            if name in self._ranges:
                yield name, self.layer_hits(exact_values(batch, name), *self._ranges[name])

    def _update(self, batch: Activations) -> None:
        super()._update(batch)
        self._rangeless |= batch.layers.keys() - self._ranges.keys()

    def _merge(self, other: Any) -> None:
        super()._merge(other)
        self._rangeless |= other._rangeless

    def result(self) -> Result:
        warning = f"Left out, because no reference input reached them: {listed(sorted(self._rangeless))}."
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

    def layer_hits(self, v: Tensor, neurons: NeuronStatistics, slack: Tensor) -> Hits:
        span = neurons.hi - neurons.lo
        # A range no wider than rounding error is one point: everything in it is in section 1.
        span = torch.where(span > slack, span, torch.inf)
        cells = (v - neurons.lo).mul_(self.k).div_(span).ceil_().clamp_(1, self.k)
        cells += torch.arange(v.shape[1], dtype=v.dtype, device=v.device) * self.k
        # Arithmetic is faster than masks: the factor is 1 inside the range, and 0 outside.
        cells *= v.clamp(neurons.lo - slack, neurons.hi + slack).eq_(v)
        return Hits.at(cells.sub_(1).long(), v.shape[1] * self.k)


class CornerCriterion(RangeCriterion):
    """With one cell a neuron, that is its upper end. With two, the lower comes first."""

    def __init__(self, sigma: float = 0.0) -> None:
        super().__init__()
        self.sigma = sigma
        self._check("sigma", 0)

    def layer_hits(self, v: Tensor, neurons: NeuronStatistics, slack: Tensor) -> Hits:
        room = self.sigma * neurons.sd
        top, bottom = neurons.hi + room + slack, neurons.lo - room - slack
        if self.cells_per_neuron == 1:
            return Hits.where(v > top)
        rows, columns = true_in_rows(v.clamp(bottom, top) != v)
        return Hits(rows, 2 * columns + (v[rows, columns] > top[columns]), 2 * v.shape[1])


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
