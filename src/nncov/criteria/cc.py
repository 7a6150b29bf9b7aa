"""Cluster coverage, the criterion of TensorFuzz."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion, fewer_neurons_advice
from nncov.criteria.numerics.neighbours import NearestNeighbours
from nncov.criteria.reference import Reference, warn_of_unfitted_layers
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result
from nncov.data.tensors import to_float64
from nncov.errors import CannotFit, NncovError

# The inputs of a chunk are compared with each other, which takes the square of this in memory.
CHUNK_ROWS = 512
MAX_CENTRE_VALUES = 2**28


@register
class ClusterCoverage(Criterion):
    """Cluster coverage (`cc`) counts the clusters that the inputs form in each layer.

    It is from Odena et al., "TensorFuzz: Debugging Neural Networks with Coverage-Guided Fuzzing", ICML 2019.

        In each layer and in order, an input becomes a centre if it is farther than the radius from every centre.
        cc = the number of centres in all layers

    The value depends on the order of the inputs, so it cannot be merged.

    Args:
        radius: The Euclidean radius of a cluster. By default each layer takes the median distance from a sampled
            reference input to the nearest other one.

    Example:
        >>> criterion = ClusterCoverage(radius=5)
        >>> criterion.update(Activations({"fc": torch.tensor([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])}))
        >>> criterion.value()
        2
    """

    name = "cc"
    kind = "count"
    title = "Cluster coverage"
    means = "Clusters that the inputs form in each layer."
    caveat = "It depends on the radius and on the order of the inputs."
    order_free = False

    def __init__(self, radius: float | None = None) -> None:
        self.radius = radius
        if radius is not None:
            self._check("radius", 0)
        self.needs_reference = radius is None
        self._fitted_radii: dict[str, float] = {}
        self._centres: dict[str, Tensor] = {}
        self._unfitted_layers: set[str] = set()

    def fit(self, reference: Reference) -> None:
        if self.radius is not None:
            return
        if reference.count < 2:
            raise CannotFit("a radius takes two reference inputs or more; give one, as in cc:radius=2")
        for name, sample in reference.sample.items():
            points = sample.cpu().unique(dim=0)
            rounding_error = reference.tolerance * float(points.norm(dim=1).max())
            # A point is its own nearest neighbour, so the second one is the nearest other point.
            distances, _ = NearestNeighbours(points).nearest(points, k=2)
            self._fitted_radii[name] = max(float(np.median(distances[:, -1].numpy())), rounding_error)

    def result(self) -> Result:
        return self._result(
            sum(len(centres) for centres in self._centres.values()),
            layers={name: LayerResult(len(centres)) for name, centres in self._centres.items()},
            details={"radii": {name: self._layer_radius(name) for name in self._centres}},
            warnings=warn_of_unfitted_layers(self._unfitted_layers),
        )

    def state(self) -> dict[str, Any]:
        return {"radii": self._fitted_radii, "centres": self._centres, "radiusless": sorted(self._unfitted_layers)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._fitted_radii = dict(state["radii"])
        self._centres = dict(state["centres"])
        self._unfitted_layers = set(state["radiusless"])

    def _update(self, batch: Activations) -> None:
        # An input that becomes no centre changes nothing, so updating and admitting are the same.
        self._admit(batch)

    def _gain(self, batch: Activations) -> Tensor:
        gains = torch.zeros(len(batch), device=batch.device)
        for name, values in batch.layers.items():
            radius = self._layer_radius(name)
            if radius is not None:
                gains += self._is_outside_clusters(name, values, radius)
        return gains

    def _admit(self, batch: Activations) -> Tensor:
        gains = torch.zeros(len(batch), device=batch.device)
        for name, values in batch.layers.items():
            radius = self._layer_radius(name)
            if radius is None:
                self._unfitted_layers.add(name)
                continue
            for start in range(0, len(values), CHUNK_ROWS):
                chunk = values[start : start + CHUNK_ROWS]
                outside = self._is_outside_clusters(name, chunk, radius).nonzero()[:, 0] + start
                new_centres = outside[_choose_centres(values[outside], radius)]
                self._centres[name] = torch.cat([self._centres.get(name, values[:0]), values[new_centres]])
                gains[new_centres] += 1
        if sum(centres.numel() for centres in self._centres.values()) > MAX_CENTRE_VALUES:
            raise NncovError(
                f"The centres of {self.label} pass the limit of {MAX_CENTRE_VALUES:,} values. "
                f"Raise its radius, or {fewer_neurons_advice()}."
            )
        return gains

    def _layer_radius(self, name: str) -> float | None:
        return self._fitted_radii.get(name, self.radius)

    def _is_outside_clusters(self, name: str, values: Tensor, radius: float) -> Tensor:
        """Return for each row whether it is farther than `radius` from every centre of the layer."""
        if name not in self._centres:
            return torch.ones(len(values), dtype=torch.bool, device=values.device)
        self._centres[name] = self._centres[name].to(values.device)
        distances, _ = NearestNeighbours(self._centres[name]).nearest(values)
        return (distances[:, 0] > radius).to(values.device)


def _choose_centres(candidates: Tensor, radius: float) -> list[int]:
    """Go through the rows in order, and choose each one that is not within `radius` of a row chosen before it."""
    count = len(candidates)
    if count < 2:
        return list(range(count))
    radii = to_float64(candidates[:, 0]).new_full((count,), radius)
    rows, columns = NearestNeighbours(candidates).within(candidates, radii)
    is_close = np.zeros((count, count), dtype=bool)
    is_close[rows.cpu().numpy(), columns.cpu().numpy()] = True

    in_cluster = np.zeros(count, dtype=bool)
    centres = []
    for row in range(count):
        if not in_cluster[row]:
            centres.append(row)
            in_cluster |= is_close[row]
    return centres
