"""Distance-based surprise."""

import torch
from torch import Tensor

from nncov.criteria.densities import rows_by_class
from nncov.criteria.neighbours import Neighbours
from nncov.tensors import precise


class DistanceSurprise:
    """dist(t, r) / dist(r, r'): r is t's nearest reference of its class, r' is r's nearest of another."""

    def __init__(self, traces: Tensor, classes: Tensor) -> None:
        self._classes = classes
        self._everything = Neighbours(traces)
        self._members = {label: (rows, Neighbours(traces[rows])) for label, rows in rows_by_class(classes)}
        # Filled on demand: only the references that are some input's nearest are ever needed.
        self._to_other_class = torch.full_like(precise(traces[:, 0]), torch.nan)

    def __call__(self, traces: Tensor, classes: Tensor) -> Tensor:
        distance = torch.full_like(precise(traces[:, 0]), torch.nan)
        nearest = torch.zeros_like(distance, dtype=torch.long)
        for label, rows in rows_by_class(classes.to(distance.device)):
            if label in self._members:
                members, search = self._members[label]
                found, at = search.nearest(traces[rows.to(traces.device)])
                distance[rows], nearest[rows] = found[:, 0], members[at[:, 0]].to(nearest.device)
        self._fill(nearest[self._to_other_class[nearest].isnan()].unique())
        divisor = self._to_other_class[nearest]
        return torch.where(divisor > 0, distance / divisor, torch.nan)

    def _fill(self, references: Tensor) -> None:
        if len(references):
            rows = references.to(self._classes.device)
            groups = self._classes[rows], self._classes
            found, _ = self._everything.nearest(self._everything.points[rows], apart=groups)
            self._to_other_class[references] = found[:, 0]
