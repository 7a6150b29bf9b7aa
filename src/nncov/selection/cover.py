"""Chooses inputs greedily by the cells that they cover, and so finds a small part of a suite that covers them all."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nncov.capture.blocks import ActivationBlock
from nncov.capture.extractor import ActivationExtractor
from nncov.config.coverage_options import MinimizeOptions
from nncov.criteria.base import Criterion
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.subset import check_destination, write_subset
from nncov.errors import NncovError, ResultWarning, UsageError, format_list, option
from nncov.runs.extraction import require_inputs
from nncov.runs.measurement import run_suite
from nncov.runs.reference_fit import choose_criteria
from nncov.selection.results import Subset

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


def minimize_suite(options: MinimizeOptions) -> Subset:
    """Choose the inputs to keep, and write them if the options name a destination."""
    criteria = choose_criteria(options.criteria, options.has_reference)
    if options.criteria is None:
        criteria = [criterion for criterion in criteria if isinstance(criterion, ShareCriterion)]
    cover = GreedyCover(share_criteria(criteria))
    extractor = ActivationExtractor(options.model, options)
    if options.out is not None:
        check_destination(Path(options.out), options.test)
    suite = extractor.reader.open(options.test)
    suite.check_order()

    def on_fitted(fitted: Sequence[Criterion]) -> None:
        cover.criteria = share_criteria(fitted)

    run = run_suite(
        extractor,
        suite,
        criteria,
        train=options.train,
        profile=options.profile,
        strict=options.criteria is not None,
        on_fitted=on_fitted,
        on_block=cover.add,
    )
    require_inputs(run.inputs)

    table = run.table
    failures = np.flatnonzero(table.failed).tolist()
    picked = [row for row, _ in cover.greedy()]
    rows = cover.pruned(picked, failures if options.keep_failures else ())
    if options.out is not None:
        write_subset(Path(options.out), suite, table.index[rows], table.label[rows], table.hash[rows])

    counts = zip(cover.criteria, cover.covered(rows), strict=True)
    left_out = [
        ResultWarning("criterion-left-out", f"{result.label} is left out: {result.reason}.")
        for result in run.criteria
        if result.value is None
    ]
    return Subset(
        kept=tuple(table.index[rows].tolist()),
        inputs=run.inputs,
        criteria=tuple(_compare_coverage(run[criterion.label], covered) for criterion, covered in counts),
        failures=len(failures),
        failures_kept=int(table.failed[rows].sum()),
        warnings=(*run.warnings, *left_out),
        assumptions=run.assumptions,
    )


def _compare_coverage(suite_result: Result, covered: int) -> dict[str, Any]:
    """Set the cells that the subset covers beside the suite's value."""
    return {
        "name": suite_result.name,
        "label": suite_result.label,
        "total": suite_result.total,
        "covered": covered,
        "value": covered / (suite_result.total or 1),
        "value_before": suite_result.value,
    }
