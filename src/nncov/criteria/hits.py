"""Which inputs of a batch hit which cells."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nncov.data.tensors import nonzero_flat, nonzero_pairs


@dataclass(frozen=True, eq=False)
class Hits:
    """Which inputs of a batch hit which of a layer's `total` cells. No pair occurs twice."""

    rows: Tensor
    cells: Tensor
    total: int

    @classmethod
    def where(cls, mask: Tensor) -> "Hits":
        """From booleans of shape (inputs, neurons), or (inputs, neurons, cells of a neuron)."""
        flat = mask.flatten(1)
        return cls(*nonzero_pairs(flat.detach()), flat.shape[1])

    @classmethod
    def at(cls, cells: Tensor, total: int) -> "Hits":
        """From cell numbers of shape (inputs, any), with -1 for no cell."""
        flat = cells.flatten()
        found = nonzero_flat(flat >= 0)
        rows = torch.arange(len(cells), device=cells.device)[:, None].expand_as(cells).flatten()
        return cls(rows.index_select(0, found), flat.index_select(0, found), total)

    def _count(self, counts: Tensor) -> None:
        counts.scatter_add_(0, self.cells.long(), counts.new_ones(1).expand(len(self.cells)))

    def _mark(self, table: Tensor, starts: Tensor) -> None:
        """In a flat table, where each input's cells start at its own place."""
        table.index_fill_(0, starts.index_select(0, self.rows.to(starts.device)).add_(self.cells), True)

    @property
    def _device(self) -> torch.device:
        return self.cells.device


class DenseHits(Hits):
    """A cell for each input and column, but for a few misses. Counting these needs no list of pairs."""

    _grid: Tensor
    _missed: Tensor

    def __init__(self, grid: Tensor, missed: Tensor, total: int) -> None:
        """`missed` holds positions in the flattened grid."""
        vars(self).update(_grid=grid, _missed=missed, total=total)  # The base class is frozen.

    @cached_property
    def _listed(self) -> Hits:
        return Hits.at(self._grid.flatten().index_fill(0, self._missed, -1).view(self._grid.shape), self.total)

    @property
    def rows(self) -> Tensor:
        return self._listed.rows

    @property
    def cells(self) -> Tensor:
        return self._listed.cells

    def _count(self, counts: Tensor) -> None:
        flat, one = self._grid.flatten(), counts.new_ones(1)
        counts.scatter_add_(0, flat, one.expand(len(flat)))
        counts.scatter_add_(0, flat[self._missed], (-one).expand(len(self._missed)))

    def _mark(self, table: Tensor, starts: Tensor) -> None:
        places = (self._grid + starts[:, None]).flatten()
        # A miss marks the same place as some hit does.
        some_hit = places.index_fill_(0, self._missed, -1).max()
        if some_hit >= 0:
            table.index_fill_(0, places.index_fill_(0, self._missed, some_hit), True)

    @property
    def _device(self) -> torch.device:
        return self._grid.device
