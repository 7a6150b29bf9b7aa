"""Finds exact Euclidean neighbours, and computes distance-based surprise adequacy (DSA) from them.

The search has the speed of float32 matrix products. Float32 alone picks a wrong neighbour now and then. So the
products only give lower bounds on the distances, which select a shortlist, and the distances on the shortlist are
computed directly in float64.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.criteria.numerics.densities import rows_by_class
from nncov.data.tensors import full_precision, nonzero_pairs, to_float64

# The number of values in one matrix product.
CPU_CHUNK_VALUES = 2**21
ACCELERATOR_CHUNK_VALUES = 2**25
# With fewer queries at once, the product spends its time reading the points.
MIN_CHUNK_QUERIES = 64
# Columns are screened in groups of this size, by each group's minimum.
GROUP_SIZE = 16
# The shortlist has so many more points than were asked for.
SHORTLIST_EXTRA = 3


class NearestNeighbours:
    """Searches a fixed set of `points`, of shape (points, features)."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        # Centring and scaling keep the products' rounding error small, and their values within float32's range.
        self._centre = points.mean(0)
        centred = points - self._centre
        self._scale = float(centred.abs().max()) or 1.0
        scaled = (centred / self._scale).float()
        self._squared_norms = scaled.square().sum(1)
        # |q - p|^2 = |q|^2 - 2 q.p + |p|^2. The last row adds |p|^2 within the product, which saves a pass.
        self._product_matrix = torch.cat([-2 * scaled.T, self._squared_norms[None]])
        self._relative_error = (16 + 4 * math.sqrt(points.shape[1])) * torch.finfo(torch.float32).eps

    def nearest(
        self, queries: Tensor, k: int = 1, exclude: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Find each query's k nearest points. Ties go to the lower index.

        Args:
            queries: A tensor of shape (queries, features).
            k: The number of neighbours.
            exclude: A start and a stop for each query, which then ignores `points[start:stop]`.

        Returns:
            The float64 distances and the indices of the neighbours, nearest first, each of shape (queries, k).
        """
        all_distances = []
        all_indices = []
        for start, bounds, query_terms in self._compute_bounds(queries, torch.zeros_like(self._squared_norms)):
            rows = slice(start, start + len(bounds))
            if exclude is not None:
                starts, stops = exclude
                _exclude_ranges(bounds, starts[rows], stops[rows])
            distances, indices = self._search_chunk(queries[rows], bounds, query_terms, k)
            all_distances.append(distances)
            all_indices.append(indices)
        return torch.cat(all_distances), torch.cat(all_indices).to(queries.device)

    def within(self, queries: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """Find the pairs of a query and a point that are at most the point's radius apart.

        Returns:
            The index of the query and the index of the point, for each pair.
        """
        squared_radii = ((radii / self._scale) ** 2 * (1 + self._relative_error)).float().to(queries.device)
        all_rows = []
        all_columns = []
        for start, bounds, query_terms in self._compute_bounds(queries, squared_radii):
            rows, columns = _find_at_most(bounds, -query_terms)
            rows += start
            is_inside = self._exact_distances(queries, rows, columns) <= radii[columns.to(radii.device)]
            is_inside = is_inside.to(rows.device)
            all_rows.append(rows[is_inside])
            all_columns.append(columns[is_inside])
        return torch.cat(all_rows), torch.cat(all_columns)

    def _compute_bounds(self, queries: Tensor, offsets: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield `start`, `bounds` and `query_terms` for each chunk of queries. The next chunk overwrites `bounds`.

        `bounds[q, p] + query_terms[q]` is at most the scaled squared distance from q to p, minus `offsets[p]`.
        """
        self._product_matrix[-1] = self._squared_norms * (1 - self._relative_error) - offsets
        chunk_values = CPU_CHUNK_VALUES if self.points.is_cpu else ACCELERATOR_CHUNK_VALUES
        step = max(MIN_CHUNK_QUERIES, chunk_values // len(self.points))
        buffer = self._product_matrix.new_empty(min(step, len(queries)), len(self.points))
        for start in range(0, len(queries), step):
            scaled = ((queries[start : start + step] - self._centre) / self._scale).float()
            query_terms = scaled.square().sum(1) * (1 - self._relative_error)
            with full_precision():
                bounds = torch.mm(F.pad(scaled, (0, 1), value=1), self._product_matrix, out=buffer[: len(scaled)])
            # A query too far out for float32 gets the lowest bound, so that all its distances are computed directly.
            overflowed = ~query_terms.isfinite()
            if overflowed.any():
                bounds[overflowed] = -torch.finfo(torch.float32).max
                query_terms[overflowed] = 0
            yield start, bounds, query_terms

    def _search_chunk(self, queries: Tensor, bounds: Tensor, query_terms: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Find the k nearest points on a shortlist, and search further where the bounds cannot rule out the rest."""
        shortlist_bounds, shortlist = _find_smallest(bounds, min(k + SHORTLIST_EXTRA, len(self.points)))
        distances, indices = self._rank_shortlist(queries, shortlist, shortlist_bounds, k)
        if shortlist.shape[1] == len(self.points):
            return distances, indices

        # No point off the shortlist is nearer than the bound of the last point on it. The comparisons are negated so
        # that NaN counts as uncertain.
        limits = (distances[:, -1] / self._scale) ** 2 - to_float64(query_terms)
        uncertain = ~(limits <= to_float64(shortlist_bounds[:, -1])) & (distances[:, -1] > 0)
        for row in uncertain.nonzero()[:, 0].tolist():
            candidates = (~(to_float64(bounds[row]) > limits[row])).nonzero().T.to(bounds.device)
            query = queries[row : row + 1]
            distances[row], indices[row] = self._rank_shortlist(query, candidates, bounds[row, candidates], k)
        return distances, indices

    def _rank_shortlist(self, queries: Tensor, shortlist: Tensor, bounds: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the exact distances and the indices of the k nearest points on each query's shortlist."""
        shortlist, order = shortlist.sort(1)  # This sends ties to the lower index.
        rows = torch.arange(len(queries), device=queries.device).repeat_interleave(shortlist.shape[1])
        distances = self._exact_distances(queries, rows, shortlist.flatten()).view(shortlist.shape)
        is_excluded = bounds.gather(1, order) == torch.inf
        distances[is_excluded.to(distances.device)] = torch.inf
        distances, order = distances.sort(dim=1, stable=True)
        return distances[:, :k], shortlist.to(order.device).gather(1, order[:, :k])

    def _exact_distances(self, queries: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the float64 distance from `queries[rows[i]]` to `points[columns[i]]`, for each i."""
        step = max(1, CPU_CHUNK_VALUES // 4 // self.points.shape[1])
        distances = [
            (to_float64(queries.index_select(0, i)) - to_float64(self.points.index_select(0, j))).norm(dim=1)
            for i, j in zip(rows.split(step), columns.split(step), strict=True)
        ]
        return torch.cat(distances)


def _exclude_ranges(bounds: Tensor, starts: Tensor, stops: Tensor) -> None:
    """Set `bounds[row, starts[row] : stops[row]]` to infinity, in place."""
    first = int(starts.min())
    last = int(stops.max())
    columns = torch.arange(first, last, device=bounds.device)
    bounds[:, first:last].masked_fill_((columns >= starts[:, None]) & (columns < stops[:, None]), torch.inf)


def _group_minima(values: Tensor) -> tuple[Tensor, int]:
    """Return each row's minimum in each group of columns, and the number of groups.

    Column j belongs to group j modulo the number of groups. The last few columns belong to no group.
    """
    num_groups = values.shape[1] // GROUP_SIZE
    return values[:, : num_groups * GROUP_SIZE].unflatten(1, (GROUP_SIZE, num_groups)).amin(1), num_groups


def _find_smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k smallest values and their columns, faster than `topk` does on wide rows."""
    if values.shape[1] < 2 * GROUP_SIZE * k:
        return values.topk(k, largest=False)
    # The k smallest values lie in the k groups with the smallest minima, or in no group.
    minima, num_groups = _group_minima(values)
    groups = minima.topk(k, largest=False, sorted=False).indices
    members = (groups[:, :, None] + torch.arange(GROUP_SIZE, device=values.device) * num_groups).flatten(1)
    ungrouped = torch.arange(num_groups * GROUP_SIZE, values.shape[1], device=values.device).expand(len(values), -1)
    columns = torch.cat([members, ungrouped], dim=1)
    smallest, positions = values.gather(1, columns).topk(k, largest=False)
    return smallest, columns.gather(1, positions)


def _take(values: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `values[rows[:, None], columns]`. `Tensor.take` is faster on a CPU, and MPS lacks it."""
    if values.is_cpu:
        return values.take(columns + rows[:, None] * values.shape[1])
    return values[rows[:, None], columns]


def _find_at_most(values: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of the values that are at most their row's limit.

    Such values are few, so most groups are ruled out by their minimum.
    """
    minima, num_groups = _group_minima(values)
    rows, groups = nonzero_pairs(minima <= limits[:, None])
    members = groups[:, None] + torch.arange(GROUP_SIZE, device=values.device) * num_groups
    pair, member = nonzero_pairs(_take(values, rows, members) <= limits[rows, None])

    first_ungrouped = num_groups * GROUP_SIZE
    extra_rows, extra_columns = (values[:, first_ungrouped:] <= limits[:, None]).nonzero(as_tuple=True)
    return torch.cat([rows[pair], extra_rows]), torch.cat([members[pair, member], extra_columns + first_ungrouped])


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
