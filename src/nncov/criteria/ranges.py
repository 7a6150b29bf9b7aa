"""The criteria of DeepGauge that compare each neuron's value with its range on the reference data.

In the formulas, lo, hi and sd are a neuron's minimum, maximum and standard deviation on the reference data, v is its
value on a test input, and N is the number of neurons.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.hits import DenseHits, Hits, MaskedHits
from nncov.criteria.numerics.statistics import NeuronStatistics, float64_values
from nncov.criteria.reference import Reference, warn_of_unfitted_layers
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import nonzero_flat, nonzero_pairs


class RangeCriterion(ShareCriterion):
    """The base class of criteria that need each neuron's range. Layers without a range are left out with a warning."""

    needs_reference = True

    def __init__(self) -> None:
        super().__init__()
        self._statistics: dict[str, NeuronStatistics] = {}
        self._tolerances: dict[str, Tensor] = {}
        self._unfitted_layers: set[str] = set()

    @abstractmethod
    def layer_hits(self, batch: Activations, name: str, statistics: NeuronStatistics, tolerance: Tensor) -> Hits:
        """Find the hits in one layer. A value within its neuron's `tolerance` of a bound counts as on the bound."""

    def fit(self, reference: Reference) -> None:
        super().fit(reference)
        for name, statistics in reference.layers.items():
            self._statistics[name] = statistics
            magnitudes = torch.maximum(statistics.lo.abs(), statistics.hi.abs())
            self._tolerances[name] = reference.tolerance * magnitudes
            if name in reference.layer_tolerances:
                self._tolerances[name] += reference.layer_tolerances[name] * magnitudes.max()

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        for name in batch.layers:
            if name in self._statistics:
                yield name, self.layer_hits(batch, name, self._statistics[name], self._tolerances[name])

    def result(self) -> Result:
        return replace(super().result(), warnings=warn_of_unfitted_layers(self._unfitted_layers))

    def state(self) -> dict[str, Any]:
        return {**super().state(), "rangeless": sorted(self._unfitted_layers)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._unfitted_layers = set(state["rangeless"])

    def _update(self, batch: Activations) -> None:
        super()._update(batch)
        self._unfitted_layers |= batch.layers.keys() - self._statistics.keys()

    def _merge(self, other: Any) -> None:
        super()._merge(other)
        self._unfitted_layers |= other._unfitted_layers


@register
class KMultisectionCoverage(RangeCriterion):
    """k-multisection neuron coverage (`kmnc`) is the share of sections of the neurons' ranges that inputs fell into.

    It is from Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems", ASE 2018.

        A value v in [lo, hi] hits section clamp(ceil(k (v - lo) / (hi - lo)), 1, k).
        kmnc = (sections hit) / (k N)

    A neuron that is constant on the reference data has only section 1.

    Args:
        k: The number of equal sections in each neuron's range.

    Example:
        >>> criterion = KMultisectionCoverage(k=4)
        >>> criterion.fit(Reference.from_activations(Activations({"fc": torch.tensor([[0.0], [4.0]])})))
        >>> criterion.update(Activations({"fc": torch.tensor([[0.5], [2.5], [9.0]])}))  # Sections 1, 3 and none.
        >>> criterion.value()
        0.5
    """

    name = "kmnc"
    title = "k-multisection coverage"
    means = "Sections of each neuron's training range that some input fell into."
    caveat = "It rises with suite size and with noise, and ignores how neurons act together."

    def __init__(self, k: int = 100) -> None:
        super().__init__()
        self.k = k
        self._check("k", 1, 1_000_000)
        self.cells_per_neuron = k

    def layer_hits(self, batch: Activations, name: str, statistics: NeuronStatistics, tolerance: Tensor) -> Hits:
        values = float64_values(batch, name)
        width = values.shape[1]
        span = statistics.hi - statistics.lo
        # A range no wider than the rounding error is one point, and dividing by infinity puts it into section 1.
        span = torch.where(span > tolerance, span, torch.inf)
        sections = (values - statistics.lo).mul_(self.k).div_(span).ceil_().clamp_(1, self.k)
        if batch.layers[name].dtype == torch.float64:
            sections.nan_to_num_(1)  # Only a float64 model's values can overflow in the product.
        # Sections count from 1 within a neuron, and cells from 0 within the layer.
        cells = sections.add_(torch.arange(width, dtype=values.dtype, device=values.device) * self.k - 1)

        if not values.is_cpu:
            is_inside = ~_mark_corners(values, statistics, 0.0, tolerance).any(2)
            return MaskedHits(cells.long(), is_inside, width * self.k)
        outside = _find_corner_hits(batch, name, statistics, 0.0, tolerance)
        misses = outside.rows * width + outside.cells // 2
        return DenseHits(cells.long(), misses, width * self.k)


class CornerCriterion(RangeCriterion):
    """The base class of criteria on the corner regions, which lie below and above a neuron's range."""

    def __init__(self, sigma: float = 0.0) -> None:
        super().__init__()
        self.sigma = sigma
        self._check("sigma", 0)


@register
class BoundaryCoverage(CornerCriterion):
    """Neuron boundary coverage (`nbc`) is the share of the ends of the neurons' ranges that some input went past.

    It is from Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems", ASE 2018.

        nbc = (neurons seen below lo - sigma sd + neurons seen above hi + sigma sd) / (2 N)

    Args:
        sigma: By how many standard deviations the range is widened at each end.

    Example:
        >>> criterion = BoundaryCoverage()
        >>> criterion.fit(Reference.from_activations(Activations({"fc": torch.tensor([[0.0, 0.0], [4.0, 4.0]])})))
        >>> criterion.update(Activations({"fc": torch.tensor([[-1.0, 2.0], [5.0, 5.0]])}))
        >>> criterion.value()
        0.75
    """

    name = "nbc"
    title = "Boundary coverage"
    means = "Ends of neurons' training ranges that some input went past."
    caveat = "Higher is not always better: noise and invalid inputs raise it too."
    cells_per_neuron = 2

    def layer_hits(self, batch: Activations, name: str, statistics: NeuronStatistics, tolerance: Tensor) -> Hits:
        return _find_corner_hits(batch, name, statistics, self.sigma, tolerance)


@register
class StrongActivationCoverage(CornerCriterion):
    """Strong neuron activation coverage (`snac`) is the share of neurons that some input drove above their range.

    It is from Ma et al., "DeepGauge: Multi-Granularity Testing Criteria for Deep Learning Systems", ASE 2018.

        snac = (neurons seen above hi + sigma sd) / N

    Args:
        sigma: By how many standard deviations the upper bound is raised.

    Example:
        >>> criterion = StrongActivationCoverage()
        >>> criterion.fit(Reference.from_activations(Activations({"fc": torch.tensor([[0.0, 0.0], [4.0, 4.0]])})))
        >>> criterion.update(Activations({"fc": torch.tensor([[-1.0, 5.0]])}))
        >>> criterion.value()
        0.5
    """

    name = "snac"
    title = "Strong activation coverage"
    means = "Neurons that some input drove above their training maximum."
    caveat = "It is the upper side of nbc, and noise and invalid inputs raise it likewise."
    cells_per_neuron = 1

    def layer_hits(self, batch: Activations, name: str, statistics: NeuronStatistics, tolerance: Tensor) -> Hits:
        values = float64_values(batch, name)
        if not values.is_cpu:
            return Hits.where(values > _widen_range(statistics, self.sigma, tolerance)[1])
        corners = _find_corner_hits(batch, name, statistics, self.sigma, tolerance)
        upper = nonzero_flat(corners.cells % 2 == 1)
        return Hits(corners.rows[upper], corners.cells[upper] // 2, corners.total // 2)


def _widen_range(statistics: NeuronStatistics, sigma: float, tolerance: Tensor) -> tuple[Tensor, Tensor]:
    margin = sigma * statistics.sd
    return statistics.lo - margin - tolerance, statistics.hi + margin + tolerance


def _mark_corners(values: Tensor, statistics: NeuronStatistics, sigma: float, tolerance: Tensor) -> Tensor:
    """Return an (inputs, neurons, 2) mask of the values that lie below and above the widened ranges."""
    lower, upper = _widen_range(statistics, sigma, tolerance)
    return torch.stack([values < lower, values > upper], dim=2)


def _find_corner_hits(
    batch: Activations, name: str, statistics: NeuronStatistics, sigma: float, tolerance: Tensor
) -> Hits:
    """Find the values outside the widened ranges. Neuron i has cell 2i below its range and cell 2i + 1 above it."""

    def compute() -> Hits:
        values = float64_values(batch, name)
        if not values.is_cpu:
            return Hits.where(_mark_corners(values, statistics, sigma, tolerance))
        lower, upper = _widen_range(statistics, sigma, tolerance)
        rows, neurons = nonzero_pairs(values.clamp(lower, upper).ne_(values).bool())
        is_above = values[rows, neurons] > upper[neurons]
        return Hits(rows, 2 * neurons + is_above, 2 * values.shape[1])

    # All three criteria ask for the same hits, so they are found once for each batch.
    return batch.memo(("corner hits", statistics, sigma), compute)
