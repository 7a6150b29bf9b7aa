"""Computes distance-based surprise adequacy (DSA)."""

import torch
from torch import Tensor

from nncov.criteria.numerics.densities import rows_by_class
from nncov.criteria.numerics.neighbours import NearestNeighbours
from nncov.data.tensors import to_float64


class DistanceSurprise:
    """Computes dist(t, r) / dist(r, r') for a trace t, given the reference `traces` and their `classes`.

    r is the reference of t's class that is nearest to t, and r' is the reference of another class that is nearest to r.
    """

    def __init__(self, traces: Tensor, classes: Tensor) -> None:
        # Sorting makes each class a slice. The sort is stable, so ties still go to the earlier reference.
        self._classes, order = classes.sort(stable=True)
        traces = traces[order]
        self._all_references = NearestNeighbours(traces)
        self._class_starts: dict[int, int] = {}
        self._class_references: dict[int, NearestNeighbours] = {}
        for label, rows in rows_by_class(self._classes):
            start = int(rows[0])
            self._class_starts[label] = start
            self._class_references[label] = NearestNeighbours(traces[start : start + len(rows)])
        # This is dist(r, r'). It is NaN until it is needed, since only some references are ever an input's nearest.
        self._distances_to_other_class = torch.full_like(to_float64(traces[:, 0]), torch.nan)

    def __call__(self, traces: Tensor, classes: Tensor) -> Tensor:
        """Return each trace's DSA, or NaN if its class has no reference or r' coincides with r."""
        distances = torch.full_like(to_float64(traces[:, 0]), torch.nan)
        nearest = torch.zeros_like(distances, dtype=torch.long)
        for label, rows in rows_by_class(classes.to(distances.device)):
            if label in self._class_references:
                class_distances, indices = self._class_references[label].nearest(traces[rows.to(traces.device)])
                distances[rows] = class_distances[:, 0]
                nearest[rows] = self._class_starts[label] + indices[:, 0].to(nearest.device)

        missing = nearest[self._distances_to_other_class[nearest].isnan()].unique()
        if len(missing):
            self._distances_to_other_class[missing] = self._measure_to_other_class(missing)
        divisors = self._distances_to_other_class[nearest]
        return torch.where(divisors > 0, distances / divisors, torch.nan)

    def _measure_to_other_class(self, references: Tensor) -> Tensor:
        """Return the distance from each of these references to the nearest reference of another class."""
        rows = references.to(self._classes.device)
        starts = torch.searchsorted(self._classes, self._classes[rows])
        stops = torch.searchsorted(self._classes, self._classes[rows], right=True)
        distances, _ = self._all_references.nearest(self._all_references.points[rows], exclude=(starts, stops))
        return distances[:, 0]
