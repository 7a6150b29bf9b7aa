"""Orders unlabelled inputs so that any labelling budget is spread over their gaps and slices. It needs no model.

Near-copies are moved back in an order, so that the budget is not spent on the same input twice.
"""

from dataclasses import dataclass

import numpy as np

from nncov.diagnosis.comparison import Comparison
from nncov.diagnosis.findings import Gap, Slice
from nncov.errors import ResultWarning
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.run import Run
from nncov.selection.results import NO_GROUP, RankedGroup

# Where there are both, the gaps get this share of the budget and the slices the rest. Nothing is known of a gap yet.
GAP_SHARE = 0.75
# This share of a group, which lies nearest to its boundary, comes after the other members.
BOUNDARY_SHARE = 0.25


@dataclass(frozen=True)
class GapOrder:
    """This is an order of a pool by gaps. Apart from `rows`, each array has a value for each row of the pool."""

    rows: np.ndarray
    scores: np.ndarray
    """How far inside its group an input lies. It is 0 outside all groups, and NaN for an input that is not finite."""
    group_numbers: np.ndarray
    """The position in `groups` of each input's group, or `NO_GROUP`."""
    groups: tuple[RankedGroup, ...]
    warnings: tuple[ResultWarning, ...]


def order_by_gaps(run: Run, labelled: InputSet, pool: InputSet, first_copies: np.ndarray, seed: int) -> GapOrder:
    """Let the pool's gaps and slices take turns, and put the other inputs after them, the least confident first.

    Args:
        run: The run that names the classes.
        labelled: The data against which gaps are found, and in which slices are.
        pool: The inputs to order.
        first_copies: For each row of the pool, the first row among its near-copies.
        seed: The seed of the search.
    """
    comparison = Comparison(run, DiagnosisData(labelled, new=pool, seed=seed))
    candidates: list[Gap | Slice] = [*comparison.gaps("new")]
    if pool.layout == labelled.layout:
        # A slice that is only a class or low confidence says nothing about where labels are lacking.
        candidates += [group for group in comparison.slices() if group.only is None]

    scores, candidate_numbers = _assign_inputs(candidates, pool)
    group_numbers = np.full(len(pool.table), NO_GROUP)
    groups: list[RankedGroup] = []
    for number, candidate in enumerate(candidates):
        is_member = candidate_numbers == number
        if is_member.any():
            group_numbers[is_member] = len(groups)
            groups.append(_describe_group(candidate, int(is_member.sum())))

    turns = np.where(pool.table.finite, np.inf, -np.inf)
    for number, weight in enumerate(_share_budget(groups)):
        rows = _order_members(np.flatnonzero(group_numbers == number), scores, pool.table.hash, first_copies)
        turns[rows] = np.arange(len(rows)) / weight
    # New data is stored in single precision. With the same for a suite, both give the same order.
    confidence = pool.table.scores.get("confidence", np.zeros(len(pool.table))).astype(np.float32)
    order = np.lexsort([confidence, group_numbers, turns])
    return GapOrder(order, scores, group_numbers, tuple(groups), () if groups else (_explain_no_gaps(comparison),))


def _assign_inputs(candidates: list[Gap | Slice], pool: InputSet) -> tuple[np.ndarray, np.ndarray]:
    """Return each input's score and the position of its candidate: its smallest gap, or else its smallest slice.

    A large group often holds a small one and some other kind of input. This way each of the two kinds gets its turns.
    """
    scores = np.where(pool.table.finite, 0.0, np.nan)
    numbers = np.full(len(pool.table), NO_GROUP)
    precedence = [(isinstance(candidate, Slice), candidate.size) for candidate in candidates]
    for number in sorted(range(len(candidates)), key=precedence.__getitem__):
        candidate_scores = candidates[number].rule.score(pool.features)
        is_taken = (candidate_scores > 0) & (numbers[pool.has_features] == NO_GROUP)
        scores[pool.feature_rows[is_taken]] = candidate_scores[is_taken]
        numbers[pool.feature_rows[is_taken]] = number
    return scores, numbers


def _describe_group(group: Gap | Slice, size: int) -> RankedGroup:
    if isinstance(group, Gap):
        return RankedGroup("gap", group.description, size, group.share, group.test_share, group.p)
    return RankedGroup("slice", group.description, size, group.error_rate, group.rest_error_rate, group.p)


def _share_budget(groups: list[RankedGroup]) -> list[float]:
    """Return each group's weight. The gaps have equal parts of their share, and the slices of theirs."""
    kinds = [group.kind for group in groups]
    shares = {"gap": GAP_SHARE, "slice": 1 - GAP_SHARE}
    return [shares[kind] / kinds.count(kind) for kind in kinds]


def _order_members(rows: np.ndarray, scores: np.ndarray, hashes: np.ndarray, first_copies: np.ndarray) -> np.ndarray:
    """Order a group's members by their hashes, so that the first are typical of it and not its extremes."""
    is_near_boundary = scores[rows] < np.quantile(scores[rows], BOUNDARY_SHARE)
    rows = rows[np.lexsort([hashes[rows], is_near_boundary])]
    # Near-copies are moved back later on, and must not use up the group's turns before that.
    return np.asarray(rows[count_earlier_copies(first_copies[rows]).argsort(kind="stable")])


def _explain_no_gaps(comparison: Comparison) -> ResultWarning:
    reason = "No gap or slice was found in these inputs against the labelled data"
    if not comparison.can_find_gaps("new"):
        counts = f"{comparison.count_distinct('new'):,} distinct inputs and {comparison.count_distinct('test'):,}"
        reason = f"Gaps could not be looked for with {counts} labelled ones"
    return ResultWarning("no-gaps-to-rank", f"{reason}, so those that the model is least sure of come first.")


def count_earlier_copies(first_copies: np.ndarray) -> np.ndarray:
    """Return, for each input of a sequence, how many of its copies come before it. Copies have the same value.

    Example:
        >>> count_earlier_copies(np.array([7, 3, 7, 7, 3])).tolist()
        [0, 0, 1, 2, 1]
    """
    order = first_copies.argsort(kind="stable")
    grouped = first_copies[order]
    counts = np.empty(len(order), np.int64)
    counts[order] = np.arange(len(order)) - grouped.searchsorted(grouped)
    return counts


def move_copies_back(rows: np.ndarray, first_copies: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
    """Put the best copy of every input first, then every second copy, and so on. Each round keeps its order.

    Args:
        rows: All rows, in ranked order.
        first_copies: For each row, the first row among its near-copies.

    Returns:
        The rows in their new order, and for each row that was moved back, the row of its best copy.

    Example:
        >>> rows, copy_of = move_copies_back(np.array([2, 0, 1]), np.array([0, 1, 0]))
        >>> rows.tolist(), copy_of
        ([2, 1, 0], {0: 2})
    """
    copy_sets = first_copies[rows]
    rounds = count_earlier_copies(copy_sets)
    is_best = rounds == 0
    best_rows = np.empty_like(rows)
    best_rows[copy_sets[is_best]] = rows[is_best]
    copy_of = dict(zip(rows[~is_best].tolist(), best_rows[copy_sets[~is_best]].tolist(), strict=True))
    return rows[rounds.argsort(kind="stable")], copy_of
