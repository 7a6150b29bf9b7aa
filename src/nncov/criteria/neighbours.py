"""Exact Euclidean neighbours at the speed of float32 matrix products.

The products only shortlist. Whatever their rounding error leaves in doubt is measured again, directly
and in float64: float32 alone picks a wrong neighbour now and then.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.data.tensors import full_precision, nonzero_pairs, to_float64

CHUNK_VALUES, DEVICE_CHUNK_VALUES = 2**21, 2**25
# With fewer queries at once, the product spends its time reading the points.
MIN_CHUNK = 64
GROUP = 16
SPARE = 3


class Neighbours:
    """A fixed set of points to search."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        # Centring and scaling keep the products' rounding error small, and their values in range.
        self._centre = points.mean(0)
        moved = points - self._centre
        self._scale = float(moved.abs().max()) or 1.0
        rough = (moved / self._scale).float()
        self._squares = rough.square().sum(1)
        # A last row adds each point's own term within the product, which saves a pass over the result.
        self._columns = torch.cat([-2 * rough.T, self._squares[None]])
        self._error = (16 + 4 * math.sqrt(points.shape[1])) * torch.finfo(torch.float32).eps

    def nearest(self, queries: Tensor, k: int = 1, apart: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Distances and indices of each query's k nearest points, nearest first.

        `apart` gives each query a start and a stop: it ignores the points from the one up to the other.
        """
        found = []
        for start, lower, own in self._lower_bounds(queries, torch.zeros_like(self._squares)):
            chunk = queries[start : start + len(lower)]
            if apart is not None:
                starts, stops = (ends[start : start + len(lower), None] for ends in apart)
                first, last = int(starts.min()), int(stops.max())
                span = torch.arange(first, last, device=lower.device)
                lower[:, first:last].masked_fill_((span >= starts) & (span < stops), torch.inf)
            bounds, shortlist = _smallest(lower, min(k + SPARE, len(self.points)))
            distances, indices = self._best(chunk, shortlist, bounds, k)
            if shortlist.shape[1] < len(self.points):
                # No point off the shortlist is nearer than the bound of the last one on it.
                reach = (distances[:, -1] / self._scale) ** 2 - to_float64(own)
                doubtful = ~(reach <= to_float64(bounds[:, -1])) & (distances[:, -1] > 0)
                for row in doubtful.nonzero()[:, 0].tolist():
                    near = (~(to_float64(lower[row]) > reach[row])).nonzero().T.to(lower.device)
                    distances[row], indices[row] = self._best(chunk[row : row + 1], near, lower[row, near], k)
            found.append((distances, indices))
        return torch.cat([d for d, _ in found]), torch.cat([i for _, i in found]).to(queries.device)

    def within(self, queries: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """The pairs (query, point) whose distance is at most that point's radius."""
        reach = ((radii / self._scale) ** 2 * (1 + self._error)).float().to(queries.device)
        rows, columns = [], []
        for start, lower, own in self._lower_bounds(queries, reach):
            row, column = _at_most(lower, -own)
            row += start
            inside = self._distances(queries, row, column) <= radii[column.to(radii.device)]
            rows.append(row[inside.to(row.device)])
            columns.append(column[inside.to(row.device)])
        return torch.cat(rows), torch.cat(columns)

    def _lower_bounds(self, queries: Tensor, less: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Per chunk, `lower[q, p] + own[q]` is at most the scaled squared distance minus `less[p]`."""
        self._columns[-1] = self._squares * (1 - self._error) - less
        step = max(MIN_CHUNK, (CHUNK_VALUES if self.points.is_cpu else DEVICE_CHUNK_VALUES) // len(self.points))
        scratch = self._columns.new_empty(min(step, len(queries)), len(self.points))
        for start in range(0, len(queries), step):
            rough = ((queries[start : start + step] - self._centre) / self._scale).float()
            own = rough.square().sum(1) * (1 - self._error)
            with full_precision():
                lower = torch.mm(F.pad(rough, (0, 1), value=1), self._columns, out=scratch[: len(rough)])
            # A query too far out for float32 gets no bound, so that it is measured directly.
            wild = ~own.isfinite()
            if wild.any():
                lower[wild], own[wild] = -torch.finfo(torch.float32).max, 0
            yield start, lower, own

    def _best(self, queries: Tensor, shortlist: Tensor, bounds: Tensor, k: int) -> tuple[Tensor, Tensor]:
        shortlist, order = shortlist.sort(1)  # So that ties go to the lower index.
        rows = torch.arange(len(queries), device=queries.device).repeat_interleave(shortlist.shape[1])
        distances = self._distances(queries, rows, shortlist.flatten()).view(shortlist.shape)
        distances[(bounds.gather(1, order) == torch.inf).to(distances.device)] = torch.inf
        distances, order = distances.sort(dim=1, stable=True)
        return distances[:, :k], shortlist.to(order.device).gather(1, order[:, :k])

    def _distances(self, queries: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        step = max(1, CHUNK_VALUES // 4 // self.points.shape[1])
        parts = [
            (to_float64(queries.index_select(0, r)) - to_float64(self.points.index_select(0, c))).norm(dim=1)
            for r, c in zip(rows.split(step), columns.split(step), strict=True)
        ]
        return torch.cat(parts)


def _group_minima(values: Tensor) -> tuple[Tensor, int]:
    """Column j joins group j mod `count`; the columns past `count * GROUP` are in no group."""
    count = values.shape[1] // GROUP
    return values[:, : count * GROUP].unflatten(1, (GROUP, count)).amin(1), count


def _smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k smallest values and their columns. They lie in the k groups of smallest minimum."""
    if values.shape[1] < 2 * GROUP * k:
        return values.topk(k, largest=False)
    minima, count = _group_minima(values)
    groups = minima.topk(k, largest=False, sorted=False).indices
    members = (groups[:, :, None] + torch.arange(GROUP, device=values.device) * count).flatten(1)
    rest = torch.arange(count * GROUP, values.shape[1], device=values.device).expand(len(values), -1)
    columns = torch.cat([members, rest], dim=1)
    found, at = values.gather(1, columns).topk(k, largest=False)
    return found, columns.gather(1, at)


def _at_most(values: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """Where a value is at most its row's limit. Such places are few, so most groups are never opened."""
    minima, count = _group_minima(values)
    rows, groups = nonzero_pairs(minima <= limits[:, None])
    members = groups[:, None] + torch.arange(GROUP, device=values.device) * count
    pair, member = nonzero_pairs(values.take(members + rows[:, None] * values.shape[1]) <= limits[rows, None])
    more_rows, more = (values[:, count * GROUP :] <= limits[:, None]).nonzero(as_tuple=True)
    return torch.cat([rows[pair], more_rows]), torch.cat([members[pair, member], more + count * GROUP])
