"""Finds the obligations that any pair of a suite's inputs meets, without visiting every pair.

A condition changes its sign only between two sign groups, and its value only within one. Between groups, the extremes
of the decisions settle everything. Within a group, the inputs are sorted by the condition's magnitude, and each is
compared with the running extremes of the decisions before it.
"""

import bisect
import math
from dataclasses import dataclass

import numpy as np

from nncov.criteria.mcdc.groups import GroupExtremes, SignGroups
from nncov.criteria.mcdc.rule import ObligationRule, co_occur

# Within a group, each input is first paired with so many others. That settles small groups, and most of large ones.
DIRECT_PARTNERS = 4
SCAN_CHUNK_VALUES = 2**21


def find_met_obligations(rule: ObligationRule, conditions: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """Return (conditions, decisions) booleans: the obligations that some pair of the inputs meets."""
    if len(conditions) < 2:
        return np.zeros((conditions.shape[1], decisions.shape[1]), bool)
    groups = SignGroups.from_values(conditions)
    if rule.condition_by_sign:
        return _solve_between_groups(rule, groups, decisions)
    return _solve_within_groups(rule, groups, conditions, decisions)


def find_witness(
    rule: ObligationRule, conditions: np.ndarray, decision: np.ndarray, neuron: int
) -> tuple[int, int] | None:
    """Return the earliest two rows that meet the obligation of `neuron` and the one column of `decision`, or None."""

    def is_met_up_to(row: int) -> bool:
        return bool(find_met_obligations(rule, conditions[: row + 1], decision[: row + 1])[neuron, 0])

    # The shortest run of inputs that meets the obligation ends with the second input of a witness.
    second = bisect.bisect_left(range(len(conditions)), True, key=is_met_up_to)
    if second == len(conditions):
        return None
    partners = rule.find_meeting_pairs(
        (conditions[:second], conditions[second]), (decision[:second], decision[second]), neuron
    )
    return int(partners[0]), second


def _solve_between_groups(rule: ObligationRule, groups: SignGroups, decisions: np.ndarray) -> np.ndarray:
    """Find the obligations that are met by a sign change of the condition."""
    width = groups.patterns.shape[1]
    met = np.zeros((width, decisions.shape[1]), bool)
    one_group = np.zeros(1, int)
    ever_changes = GroupExtremes(decisions, one_group).any_change(rule, rule.decision_by_sign, one_group, one_group)[0]
    extremes = None
    for first, second in groups.find_neighbours(rule.max_flips(width)):
        if extremes is None:  # In a wide layer there are often no neighbours, and these are never needed.
            extremes = GroupExtremes(decisions[groups.order], groups.starts)
        flipped = groups.patterns[first] != groups.patterns[second]
        open_conditions = (ever_changes & ~met).any(1)
        useful = flipped[:, open_conditions].any(1)
        decision_changes = extremes.any_change(rule, rule.decision_by_sign, first[useful], second[useful])
        met |= co_occur(flipped[useful], decision_changes)
    return met


def _solve_within_groups(
    rule: ObligationRule, groups: SignGroups, conditions: np.ndarray, decisions: np.ndarray
) -> np.ndarray:
    """Find the obligations that are met by a value change of the condition."""
    met = rule.met_by_pairs(conditions, decisions, *_list_direct_pairs(groups))
    rows, group_of_row = groups.select(groups.sizes > DIRECT_PARTNERS + 1)
    if not len(rows) or met.all():
        return met

    # An obligation can only be met in a group in which both of its neurons change.
    conditions = conditions[rows]
    decisions = decisions[rows]
    starts = np.flatnonzero(np.diff(group_of_row, prepend=-1))
    each_group = np.arange(len(starts))
    condition_changes = GroupExtremes(conditions, starts).any_change(rule, False, each_group, each_group)
    decision_changes = GroupExtremes(decisions, starts).any_change(rule, rule.decision_by_sign, each_group, each_group)
    unsettled = co_occur(condition_changes, decision_changes) & ~met

    ranked_decisions = _RankedDecisions(decisions, rule.ratio, np.flatnonzero(unsettled.any(0)))
    for neuron in np.flatnonzero(unsettled.any(1)):
        columns = np.flatnonzero(unsettled[neuron])
        is_useful_group = condition_changes[:, neuron] & decision_changes[:, columns].any(1)
        rows = np.flatnonzero(is_useful_group[group_of_row])
        order = _sort_by_condition(rows, group_of_row[rows], np.abs(conditions[rows, neuron]), rule.ratio)
        num_chunks = math.ceil(len(columns) * len(rows) / SCAN_CHUNK_VALUES)
        for chunk in np.array_split(columns, num_chunks):
            met[neuron, chunk] |= ranked_decisions.any_change(order, chunk, rule.decision_by_sign)
    return met


def _list_direct_pairs(groups: SignGroups) -> tuple[np.ndarray, np.ndarray]:
    """Pair each input with the next few inputs of its group, and return the first and second row of each pair."""
    rows, group_of_row = groups.select(groups.sizes > 1)
    first = []
    second = []
    for distance in range(1, DIRECT_PARTNERS + 1):
        positions = np.flatnonzero(group_of_row[:-distance] == group_of_row[distance:])
        first.append(rows[positions])
        second.append(rows[positions + distance])
    return np.concatenate(first), np.concatenate(second)


@dataclass(frozen=True, eq=False)
class _ConditionOrder:
    """Inputs that are sorted by group, and within a group by the magnitude of one condition neuron.

    The input at position `larger[i]` is a value change above every input of its group up to position `prefix_ends[i]`.
    """

    rows: np.ndarray
    groups: np.ndarray
    larger: np.ndarray
    prefix_ends: np.ndarray


def _sort_by_condition(rows: np.ndarray, groups: np.ndarray, magnitudes: np.ndarray, ratio: float) -> _ConditionOrder:
    """Sort the rows, and find for each one the rows of its group that it is a value change above."""
    order = np.lexsort((magnitudes, groups))
    groups = groups[order]
    ranks, required_ranks = _rank_magnitudes(magnitudes[order], ratio)
    offsets = groups * (len(rows) + 1)  # These keep the groups apart, so that one search serves all of them.
    prefix_ends = np.searchsorted(required_ranks + offsets, ranks + offsets, side="right") - 1
    larger = np.flatnonzero((prefix_ends >= 0) & (groups[prefix_ends] == groups))
    return _ConditionOrder(rows[order], groups, larger, prefix_ends[larger])


def _rank_magnitudes(magnitudes: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Return integers such that b is a value change above a exactly if `ranks[b] >= required_ranks[a]`."""
    ascending = np.sort(magnitudes).astype(np.float64)
    ranks = np.searchsorted(ascending, magnitudes)
    required_ranks = np.searchsorted(ascending, magnitudes.astype(np.float64) * ratio)
    num_zeros = int((magnitudes == 0).sum())  # Zero is no value change above zero.
    return ranks, required_ranks.clip(min=num_zeros)


class _RankedDecisions:
    """Holds the magnitudes of some `columns` of the decisions as integer ranks.

    An offset for each group can be added to integers exactly, so one running maximum serves all groups.
    """

    def __init__(self, decisions: np.ndarray, ratio: float, columns: np.ndarray) -> None:
        self._is_positive = decisions > 0
        self._ranks = np.zeros(decisions.shape, np.int32)
        self._required_ranks = np.zeros(decisions.shape, np.int32)
        for column in columns:
            ranks, required_ranks = _rank_magnitudes(np.abs(decisions[:, column]), ratio)
            self._ranks[:, column] = ranks
            self._required_ranks[:, column] = required_ranks

    def any_change(self, order: _ConditionOrder, columns: np.ndarray, by_sign: bool) -> np.ndarray:
        """Return for each column whether it changes between some input of `order.larger` and one in its prefix."""
        rank_limit = len(self._ranks) + 1
        offsets = order.groups[:, None] * 2 * rank_limit
        selection = np.ix_(order.rows, columns)
        is_positive = self._is_positive[selection]
        ranks = self._ranks[selection]
        required_ranks = self._required_ranks[selection]

        def prefix_max(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.maximum.accumulate(values + offsets)[order.prefix_ends] - offsets[order.larger])

        changes = np.zeros(len(columns), bool)
        for has_sign in (is_positive, ~is_positive):
            highest_rank = prefix_max(np.where(has_sign, ranks, -1))  # It is -1 if the prefix lacks this sign.
            if by_sign:
                changes |= (~has_sign[order.larger] & (highest_rank >= 0)).any(0)
            else:
                lowest_required = rank_limit - prefix_max(np.where(has_sign, rank_limit - required_ranks, 0))
                falls = highest_rank >= required_ranks[order.larger]
                rises = ranks[order.larger] >= lowest_required
                changes |= (has_sign[order.larger] & (falls | rises)).any(0)
        return changes
