"""Distance-based surprise."""

import torch
from torch import Tensor

from nncov.criteria.densities import rows_by_class
from nncov.criteria.neighbours import Neighbours
from nncov.data.tensors import to_float64


class DistanceSurprise:
    """dist(t, r) / dist(r, r'): r is t's nearest reference of its class, r' is r's nearest of another."""

    def __init__(self, traces: Tensor, classes: Tensor) -> None:
        # In class order, a class is a slice. The sort is stable, so ties still go to the earlier reference.
        self._classes, order = classes.sort(stable=True)
        traces = traces[order]
        self._everything = Neighbours(traces)
        spans = {label: slice(int(rows[0]), int(rows[-1]) + 1) for label, rows in rows_by_class(self._classes)}
        self._members = {label: (span.start, Neighbours(traces[span])) for label, span in spans.items()}
        # Filled on demand: only the references that are some input's nearest are ever needed.
        self._to_other_class = torch.full_like(to_float64(traces[:, 0]), torch.nan)

    def __call__(self, traces: Tensor, classes: Tensor) -> Tensor:
        distance = torch.full_like(to_float64(traces[:, 0]), torch.nan)
        nearest = torch.zeros_like(distance, dtype=torch.long)
        for label, rows in rows_by_class(classes.to(distance.device)):
            if label in self._members:
                start, search = self._members[label]
                found, at = search.nearest(traces[rows.to(traces.device)])
                distance[rows], nearest[rows] = found[:, 0], start + at[:, 0].to(nearest.device)
        self._fill(nearest[self._to_other_class[nearest].isnan()].unique())
        divisor = self._to_other_class[nearest]
        return torch.where(divisor > 0, distance / divisor, torch.nan)

    def _fill(self, references: Tensor) -> None:
        if len(references):
            rows = references.to(self._classes.device)
            starts, stops = (torch.searchsorted(self._classes, self._classes[rows], right=end) for end in (False, True))
            found, _ = self._everything.nearest(self._everything.points[rows], apart=(starts, stops))
            self._to_other_class[references] = found[:, 0]
