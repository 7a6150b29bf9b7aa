"""Cluster coverage."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.base import Criterion
from nncov.criteria.neighbours import Neighbours
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import LayerResult, Result
from nncov.data.tensors import to_float64
from nncov.errors import CannotFit, NncovError, format_list

STEP = 512
MAX_VALUES = 2**28


@register
class ClusterCoverage(Criterion):
    """Per layer and in order, an input farther than `radius` from every centre becomes one. Counts centres.

    Without `radius`, each layer takes the median distance from a sampled reference input to the nearest
    other one.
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
        self._radii: dict[str, float] = {}
        self._centres: dict[str, Tensor] = {}
        self._radiusless: set[str] = set()

    def fit(self, reference: Reference) -> None:
        if self.radius is not None:
            return
        if reference.count < 2:
            raise CannotFit("a radius takes two reference inputs or more; give one, as in cc:radius=2")
        for name, sample in reference.sample.items():
            distinct = sample.cpu().unique(dim=0)
            rounding = reference.tolerance * float(distinct.norm(dim=1).max())
            spacing = Neighbours(distinct).nearest(distinct, k=2)[0][:, -1]
            self._radii[name] = max(float(np.median(spacing.numpy())), rounding)

    def _radius(self, name: str) -> float | None:
        return self._radii.get(name, self.radius)

    def _far(self, name: str, values: Tensor, radius: float) -> Tensor:
        if name not in self._centres:
            return torch.ones(len(values), dtype=torch.bool, device=values.device)
        centres = self._centres[name] = self._centres[name].to(values.device)
        return (Neighbours(centres).nearest(values)[0][:, 0] > radius).to(values.device)

    def _update(self, batch: Activations) -> None:
        self._admit(batch)

    def _admit(self, batch: Activations) -> Tensor:
        """An input that founds no cluster changes nothing, so admitting is updating."""
        founded = torch.zeros(len(batch), device=batch.device)
        for name, values in batch.layers.items():
            radius = self._radius(name)
            if radius is None:
                self._radiusless.add(name)
                continue
            for start in range(0, len(values), STEP):
                far = self._far(name, values[start : start + STEP], radius).nonzero()[:, 0] + start
                new = far[_leaders(values[far], radius)]
                self._centres[name] = torch.cat([self._centres.get(name, values[:0]), values[new]])
                founded[new] += 1
        if sum(centres.numel() for centres in self._centres.values()) > MAX_VALUES:
            raise NncovError(
                f"The centres of {self.label} pass the limit of {MAX_VALUES:,} values. "
                "Raise its radius, or measure fewer neurons with --layers or --reduce."
            )
        return founded

    def _gain(self, batch: Activations) -> Tensor:
        gains = torch.zeros(len(batch), device=batch.device)
        for name, values in batch.layers.items():
            if (radius := self._radius(name)) is not None:
                gains += self._far(name, values, radius)
        return gains

    def result(self) -> Result:
        warning = f"Left out, because no reference input reached them: {format_list(sorted(self._radiusless))}."
        return self._result(
            sum(len(centres) for centres in self._centres.values()),
            layers={name: LayerResult(len(centres)) for name, centres in self._centres.items()},
            details={"radii": {name: self._radius(name) for name in self._centres}},
            warnings=(warning,) if self._radiusless else (),
        )

    def state(self) -> dict[str, Any]:
        return {"radii": self._radii, "centres": self._centres, "radiusless": sorted(self._radiusless)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._radii, self._centres = dict(state["radii"]), dict(state["centres"])
        self._radiusless = set(state["radiusless"])


def _leaders(candidates: Tensor, radius: float) -> list[int]:
    """The rows that no earlier leader is close to."""
    if len(candidates) < 2:
        return list(range(len(candidates)))
    radii = to_float64(candidates[:, 0]).new_full((len(candidates),), radius)
    rows, columns = Neighbours(candidates).within(candidates, radii)
    close = np.zeros((len(candidates),) * 2, dtype=bool)
    close[rows.cpu().numpy(), columns.cpu().numpy()] = True
    taken, leaders = np.zeros(len(candidates), dtype=bool), []
    for row in range(len(candidates)):
        if not taken[row]:
            leaders.append(row)
            taken |= close[row]
    return leaders
