"""Chooses inputs greedily, by the cells that they cover."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch

from nncov.capture.blocks import ActivationBlock
from nncov.criteria.base import Criterion
from nncov.criteria.share import ShareCriterion
from nncov.errors import NncovError, UsageError, format_list, option

MAX_HITS = 2**29


def share_criteria(criteria: Sequence[Criterion]) -> list[ShareCriterion]:
    """Return the criteria, having checked that each is a share of cells."""
    others = [criterion.label for criterion in criteria if not isinstance(criterion, ShareCriterion)]
    if others:
        raise UsageError(
            f"Inputs can be chosen only by criteria that are shares, not {format_list(others)}. Try kmnc or region."
        )
    return [criterion for criterion in criteria if isinstance(criterion, ShareCriterion)]


class GreedyCover:
    """Remembers the cells that each input hits, and solves the set cover problem on them greedily.

    The cells of all criteria and layers are numbered in one sequence. Inputs are numbered in the order added.
    """

    def __init__(self, criteria: Sequence[ShareCriterion]) -> None:
        self.criteria = criteria
        self._spans: dict[tuple[int, str], slice] = {}
        self._cells = 0
        self._hits = 0
        self._cells_by_input: list[np.ndarray] = []

    @property
    def cells(self) -> int:
        return self._cells

    def add(self, block: ActivationBlock) -> None:
        """Record the cells of each input in a block. An input that gave NaN or infinity hits none."""
        batch = block.activations.only_finite()
        finite_rows = block.activations.finite.cpu().nonzero()[:, 0]
        empty = torch.zeros(0, dtype=torch.int32, device="cpu")
        rows = [empty]
        cells = [empty]
        for number, criterion in enumerate(self.criteria if len(batch) else ()):
            for name, hits in criterion.hits(batch):
                if (number, name) not in self._spans:
                    self._spans[number, name] = slice(self._cells, self._cells + hits.total)
                    self._cells += hits.total
                rows.append(finite_rows[hits.rows.cpu()].int())
                cells.append(hits.cells.cpu().int() + self._spans[number, name].start)
        row_of_hit = torch.cat(rows).numpy()
        self._hits += len(row_of_hit)
        if self._hits > MAX_HITS:
            raise NncovError(
                f"The inputs hit more than {MAX_HITS:,} cells in all, too many to hold. "
                f"Choose fewer with {option('layers')} or {option('limit')}, or use a criterion such as tknc or region."
            )
        ends = np.bincount(row_of_hit, minlength=len(block)).cumsum()
        self._cells_by_input += np.split(torch.cat(cells).numpy()[row_of_hit.argsort(kind="stable")], ends[:-1])

    def greedy(self) -> list[tuple[int, int]]:
        """Pick the input that adds most cells until none adds any, and return (row, gain). Ties go to the earlier.

        Gains only fall, so an input whose old gain is not the highest need not be looked at again.
        """
        uncovered = np.ones(self._cells, dtype=bool)
        heap = [(-len(cells), row) for row, cells in enumerate(self._cells_by_input) if len(cells)]
        heapq.heapify(heap)
        chosen = []
        while heap:
            _, row = heapq.heappop(heap)
            gain = int(np.count_nonzero(uncovered.take(self._cells_by_input[row])))
            if gain and heap and (-gain, row) > heap[0]:
                heapq.heappush(heap, (-gain, row))
            elif gain:
                uncovered[self._cells_by_input[row]] = False
                chosen.append((row, gain))
        return chosen

    def pruned(self, rows: Sequence[int], fixed: Sequence[int] = ()) -> list[int]:
        """Drop the early picks that later ones have made needless. The `fixed` rows are always kept."""
        kept = dict.fromkeys([*rows, *fixed])
        hit_counts = np.zeros(self._cells, np.int32)
        for row in kept:
            hit_counts[self._cells_by_input[row]] += 1
        protected = set(fixed)
        for row in reversed(rows):
            if row not in protected and (hit_counts[self._cells_by_input[row]] > 1).all():
                hit_counts[self._cells_by_input[row]] -= 1
                del kept[row]
        return sorted(kept)

    def covered(self, rows: Sequence[int]) -> list[int]:
        """Count, for each criterion, the cells that these inputs hit."""
        hit = np.zeros(self._cells, dtype=bool)
        totals = [0] * len(self.criteria)
        for row in rows:
            hit[self._cells_by_input[row]] = True
        for (number, _), span in self._spans.items():
            totals[number] += int(hit[span].sum())
        return totals
