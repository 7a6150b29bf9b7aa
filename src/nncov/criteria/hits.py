"""Describes which inputs of a batch hit which cells. A cell is one thing to cover, such as a neuron."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nncov.data.tensors import nonzero_flat, nonzero_pairs


@dataclass(frozen=True, eq=False)
class Hits:
    """The pairs of an input and a cell that it hits, for one layer. No pair may occur twice.

    `Hits.where` and `Hits.at` are the usual ways to make one.

    Args:
        rows: For each pair, the input's row in the batch.
        cells: For each pair, the cell's number, from 0.
        total: The number of cells in the layer.

    Example:
        >>> hits = nncov.Hits.where(torch.tensor([[True, False, True], [False, False, True]]))
        >>> hits.rows.tolist(), hits.cells.tolist(), hits.total
        ([0, 0, 1], [0, 2, 2], 3)
    """

    rows: Tensor
    cells: Tensor
    total: int

    @classmethod
    def where(cls, mask: Tensor) -> "Hits":
        """Make hits from a boolean mask.

        Args:
            mask: Booleans of shape (inputs, neurons), or (inputs, neurons, cells of a neuron).

        Returns:
            A hit for each true entry.
        """
        flat = mask.flatten(1)
        if not flat.is_cpu:
            return MaskedHits(torch.arange(flat.shape[1], device=flat.device).expand_as(flat), flat, flat.shape[1])
        rows, cells = nonzero_pairs(flat.detach())
        return cls(rows, cells, flat.shape[1])

    @classmethod
    def at(cls, cells: Tensor, total: int) -> "Hits":
        """Make hits from the numbers of the cells that each input hits.

        Args:
            cells: Cell numbers of shape (inputs, any), with -1 for no cell.
            total: The number of cells in the layer.

        Returns:
            A hit for each entry that is not negative.

        Example:
            >>> hits = nncov.Hits.at(torch.tensor([[4], [-1], [2]]), total=10)
            >>> hits.rows.tolist(), hits.cells.tolist()
            ([0, 2], [4, 2])
        """
        if not cells.is_cpu and total:
            return MaskedHits(cells.clamp(min=0).long(), cells >= 0, total)
        return cls(*_list_pairs(cells, cells >= 0), total)

    def _add_to_counts(self, counts: Tensor) -> None:
        """Add 1 to `counts[cell]` for each hit."""
        counts.scatter_add_(0, self.cells.long(), counts.new_ones(1).expand(len(self.cells)))

    def _mark_in_table(self, table: Tensor, offsets: Tensor) -> None:
        """Set `table[offsets[row] + cell]` to True for each hit."""
        positions = offsets.index_select(0, self.rows.to(offsets.device)).add_(self.cells)
        table.index_fill_(0, positions, True)

    def _count_new_cells(self, counts: Tensor, inputs: int) -> Tensor:
        """Return, for each input, how many cells without a count it is the first to hit."""
        new_hits = nonzero_flat(counts.index_select(0, self.cells) == 0)
        return _count_first_hits(self.rows[new_hits], self.cells[new_hits], self.total, inputs)

    @property
    def _device(self) -> torch.device:
        return self.cells.device


def _count_first_hits(rows: Tensor, cells: Tensor, total: int, inputs: int) -> Tensor:
    """Return, for each input, in how many cells it has the lowest row. Pairs with the row `inputs` do not count."""
    rows = rows.to(cells.device, torch.long)
    first_rows = rows.new_empty(total).scatter_reduce_(0, cells.long(), rows, "amin", include_self=False)
    is_first = first_rows.index_select(0, cells) == rows
    return rows.new_zeros(inputs + 1).scatter_add_(0, rows, is_first.long())[:inputs]


def _list_pairs(grid: Tensor, is_hit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row and the cell number of each entry of an (inputs, any) grid that is a hit."""
    positions = nonzero_flat(is_hit)
    rows = torch.arange(len(grid), device=grid.device)[:, None].expand_as(grid).flatten()
    return rows.index_select(0, positions), grid.flatten().index_select(0, positions)


class MaskedHits(Hits):
    """Hits on an accelerator. They are counted without listing the pairs, for which the CPU would have to wait.

    Args:
        grid: Valid cell numbers, of shape (inputs, any).
        is_hit: Which entries of the grid are hits.
        total: The number of cells in the layer.
    """

    _grid: Tensor
    _is_hit: Tensor

    def __init__(self, grid: Tensor, is_hit: Tensor, total: int) -> None:
        # The base class is frozen, so plain assignment would raise.
        vars(self).update(_grid=grid, _is_hit=is_hit, total=total)

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor]:
        return _list_pairs(self._grid, self._is_hit)

    @property
    def rows(self) -> Tensor:
        return self._pairs[0]

    @property
    def cells(self) -> Tensor:
        return self._pairs[1]

    def _add_to_counts(self, counts: Tensor) -> None:
        counts.scatter_add_(0, self._grid.flatten(), self._is_hit.flatten().to(counts.dtype))

    def _mark_in_table(self, table: Tensor, offsets: Tensor) -> None:
        counts = torch.zeros_like(table, dtype=torch.int32)
        counts.scatter_add_(0, (self._grid + offsets[:, None]).flatten(), self._is_hit.flatten().int())
        table |= counts > 0

    def _count_new_cells(self, counts: Tensor, inputs: int) -> Tensor:
        is_new = self._is_hit & (counts[self._grid] == 0)
        rows = torch.where(is_new, torch.arange(len(is_new), device=is_new.device)[:, None], inputs)
        return _count_first_hits(rows.flatten(), self._grid.flatten(), self.total, inputs)

    @property
    def _device(self) -> torch.device:
        return self._grid.device


class DenseHits(Hits):
    """Hits on a CPU where nearly every input hits one cell of every neuron. They are counted without listing the pairs.

    Args:
        grid: The cell numbers, of shape (inputs, neurons).
        misses: The positions in the flattened grid that are not hits after all.
        total: The number of cells in the layer.
    """

    _grid: Tensor
    _misses: Tensor

    def __init__(self, grid: Tensor, misses: Tensor, total: int) -> None:
        # The base class is frozen, so plain assignment would raise.
        vars(self).update(_grid=grid, _misses=misses, total=total)

    @cached_property
    def _pairs(self) -> Hits:
        cells = self._grid.flatten().index_fill(0, self._misses, -1)
        return Hits.at(cells.view(self._grid.shape), self.total)

    @property
    def rows(self) -> Tensor:
        return self._pairs.rows

    @property
    def cells(self) -> Tensor:
        return self._pairs.cells

    def _add_to_counts(self, counts: Tensor) -> None:
        # Counting the whole grid and taking the few misses back is faster than selecting the hits.
        cells = self._grid.flatten()
        one = counts.new_ones(1)
        counts.scatter_add_(0, cells, one.expand(len(cells)))
        counts.scatter_add_(0, cells[self._misses], (-one).expand(len(self._misses)))

    def _mark_in_table(self, table: Tensor, offsets: Tensor) -> None:
        positions = (self._grid + offsets[:, None]).flatten()
        # Each miss is redirected to the position of some real hit, where marking it does no harm.
        real_hit = positions.index_fill_(0, self._misses, -1).max()
        if real_hit >= 0:
            table.index_fill_(0, positions.index_fill_(0, self._misses, real_hit), True)

    def _count_new_cells(self, counts: Tensor, inputs: int) -> Tensor:
        cells = self._grid.flatten()
        new_hits = nonzero_flat((counts.index_select(0, cells) == 0).index_fill_(0, self._misses, False))
        return _count_first_hits(new_hits // self._grid.shape[1], cells[new_hits], self.total, inputs)

    @property
    def _device(self) -> torch.device:
        return self._grid.device
