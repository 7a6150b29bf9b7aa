"""Greedy choice of inputs by the cells that they cover."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch

from nncov.capture.blocks import ActivationBlock
from nncov.criteria.base import Criterion
from nncov.criteria.share import ShareCriterion
from nncov.errors import NncovError, UsageError, format_list

MAX_HITS = 2**29


def share_criteria(criteria: Sequence[Criterion]) -> list[ShareCriterion]:
    if others := [criterion.label for criterion in criteria if not isinstance(criterion, ShareCriterion)]:
        raise UsageError(
            f"Inputs can be chosen only by criteria that are shares, not {format_list(others)}. Try kmnc or region."
        )
    return [criterion for criterion in criteria if isinstance(criterion, ShareCriterion)]


class GreedyCover:
    """For each input, in the order added, the cells of all the criteria that it hits."""

    def __init__(self, criteria: Sequence[ShareCriterion]) -> None:
        self._criteria = criteria
        self._spans: dict[tuple[int, str], slice] = {}
        self._cells = self._hits = 0
        self._rows: list[np.ndarray] = []

    @property
    def cells(self) -> int:
        return self._cells

    def add(self, block: ActivationBlock) -> None:
        batch, usable = block.activations.only_finite(), block.activations.finite.cpu().nonzero()[:, 0]
        nothing = torch.zeros(0, dtype=torch.int32, device="cpu")
        rows, cells = [nothing], [nothing]
        for number, criterion in enumerate(self._criteria if len(batch) else ()):
            for name, hits in criterion.hits(batch):
                if (number, name) not in self._spans:
                    self._spans[number, name] = slice(self._cells, self._cells + hits.total)
                    self._cells += hits.total
                rows.append(usable[hits.rows.cpu()].int())
                cells.append(hits.cells.cpu().int() + self._spans[number, name].start)
        owner = torch.cat(rows).numpy()
        self._hits += len(owner)
        if self._hits > MAX_HITS:
            raise NncovError(
                f"The inputs hit more than {MAX_HITS:,} cells in all, too many to hold. "
                "Use fewer --layers, a --limit, or a criterion such as tknc or region."
            )
        ends = np.bincount(owner, minlength=len(block)).cumsum()
        self._rows += np.split(torch.cat(cells).numpy()[owner.argsort(kind="stable")], ends[:-1])

    def greedy(self) -> list[tuple[int, int]]:
        """Repeatedly the input that adds most cells, and how many, until none adds any. Ties go to the earlier.

        Gains only fall, so an input whose old gain is not the highest need not be looked at again.
        """
        uncovered = np.ones(self._cells, dtype=bool)
        waiting = [(-len(cells), row) for row, cells in enumerate(self._rows) if len(cells)]
        heapq.heapify(waiting)
        chosen = []
        while waiting:
            _, row = heapq.heappop(waiting)
            gain = int(np.count_nonzero(uncovered.take(self._rows[row])))
            if gain and waiting and (-gain, row) > waiting[0]:
                heapq.heappush(waiting, (-gain, row))
            elif gain:
                uncovered[self._rows[row]] = False
                chosen.append((row, gain))
        return chosen

    def pruned(self, rows: Sequence[int], fixed: Sequence[int] = ()) -> list[int]:
        """Without the early picks that later ones have made needless. `fixed` rows are always kept."""
        kept, times = dict.fromkeys([*rows, *fixed]), np.zeros(self._cells, np.int32)
        for row in kept:
            times[self._rows[row]] += 1
        protected = set(fixed)
        for row in reversed(rows):
            if row not in protected and (times[self._rows[row]] > 1).all():
                times[self._rows[row]] -= 1
                del kept[row]
        return sorted(kept)

    def covered(self, rows: Sequence[int]) -> list[int]:
        """For each criterion, the cells that these inputs hit."""
        hit, totals = np.zeros(self._cells, dtype=bool), [0] * len(self._criteria)
        for row in rows:
            hit[self._rows[row]] = True
        for (number, _), span in self._spans.items():
            totals[number] += int(hit[span].sum())
        return totals
