"""The obligations that all pairs of some inputs meet, from their groups' extremes."""

import numpy as np

from nncov.criteria.mcdc.groups import Groups
from nncov.criteria.mcdc.rule import Rule, together

# Within a group, each input is first paired with so many others. That settles small groups, and most of large ones.
DIRECT = 4
SCAN_VALUES = 2**21


def obligations_met(rule: Rule, conditions: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """(conditions, decisions) booleans."""
    if len(conditions) < 2:
        return np.zeros((conditions.shape[1], decisions.shape[1]), bool)
    groups = Groups.of(conditions)
    return _across(rule, groups, decisions) if rule.by_sign else _within(rule, groups, conditions, decisions)


class _Extremes:
    """For each group, neuron and sign, the least and the greatest magnitude."""

    def __init__(self, values: np.ndarray, starts: np.ndarray) -> None:
        sides, sizes = (values > 0, values <= 0), np.abs(values)
        self.least = np.stack([np.minimum.reduceat(np.where(side, sizes, np.inf), starts) for side in sides])
        self.most = np.stack([np.maximum.reduceat(np.where(side, sizes, -1), starts) for side in sides])

    def change(self, rule: Rule, of_sign: bool, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether some input of each first group and some input of its second differ so."""
        if of_sign:
            return np.asarray(((self.most[:, first] >= 0) & (self.most[::-1, second] >= 0)).any(0))
        rising = rule.grows(self.least[:, first], self.most[:, second])
        return np.asarray((rising | rule.grows(self.least[:, second], self.most[:, first])).any(0))


def _across(rule: Rule, groups: Groups, decisions: np.ndarray) -> np.ndarray:
    patterns = groups.patterns
    met, extremes = np.zeros((patterns.shape[1], decisions.shape[1]), bool), None
    anywhere = np.zeros(1, int)
    possible = _Extremes(decisions, anywhere).change(rule, rule.to_sign, anywhere, anywhere)[0]
    for first, second in groups.neighbours(rule.most_flips(len(met))):
        extremes = extremes or _Extremes(decisions[groups.order], groups.starts)
        flipped = patterns[first] != patterns[second]
        useful = flipped[:, (possible & ~met).any(1)].any(1)
        met |= together(flipped[useful], extremes.change(rule, rule.to_sign, first[useful], second[useful]))
    return met


def _within(rule: Rule, groups: Groups, conditions: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    rows, group = groups.rows(groups.sizes > 1)
    pairs = [np.flatnonzero(group[:-step] == group[step:]) + np.array([[0], [step]]) for step in range(1, DIRECT + 1)]
    met = rule.met_by(conditions, decisions, *rows[np.concatenate(pairs, axis=1)])
    rows, group = groups.rows(groups.sizes > DIRECT + 1)
    if not len(rows) or met.all():
        return met
    starts, each = np.flatnonzero(np.diff(group, prepend=-1)), np.arange(group[-1] + 1)
    conditions, decisions = conditions[rows], decisions[rows]
    may_cause = _Extremes(conditions, starts).change(rule, False, each, each)
    may_follow = _Extremes(decisions, starts).change(rule, rule.to_sign, each, each)
    unsettled = together(may_cause, may_follow) & ~met
    ranked = _Ranked(decisions, rule.ratio, np.flatnonzero(unsettled.any(0)))
    for neuron in np.flatnonzero(unsettled.any(1)):
        columns = np.flatnonzero(unsettled[neuron])
        some = np.flatnonzero((may_cause[:, neuron] & may_follow[:, columns].any(1))[group])
        some, later, last = _prefixes(np.abs(conditions[some, neuron]), group[some], some, rule.ratio)
        for part in np.array_split(columns, -(-len(columns) * len(some) // SCAN_VALUES)):
            met[neuron, part] |= ranked.change(rule.to_sign, some, group[some], part, later, last)
    return met


def _prefixes(
    sizes: np.ndarray, group: np.ndarray, rows: np.ndarray, ratio: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows sorted by group and magnitude. Position later[k] is a value change from its group up to last[k]."""
    order = np.lexsort((sizes, group))
    sizes, group = sizes[order], group[order]
    rank, needed = _ranks(sizes, ratio)
    offset = group * (len(sizes) + 1)
    last = np.searchsorted(needed + offset, rank + offset, side="right") - 1
    later = np.flatnonzero((last >= 0) & (group[last] == group))
    return rows[order], later, last[later]


def _ranks(sizes: np.ndarray, ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers such that b is a value change above a just if rank[b] >= needed[a]."""
    levels = np.sort(sizes).astype(np.float64)
    needed = np.searchsorted(levels, sizes.astype(np.float64) * ratio)
    return np.searchsorted(levels, sizes), needed.clip(min=int((sizes == 0).sum()))


class _Ranked:
    """Decisions as ranks, to which an offset for each group can be added exactly: one scan then serves all groups."""

    def __init__(self, values: np.ndarray, ratio: float, columns: np.ndarray) -> None:
        self.positive = values > 0
        self.rank, self.needed = np.zeros((2, *values.shape), np.int32)
        for column in columns:
            self.rank[:, column], self.needed[:, column] = _ranks(np.abs(values[:, column]), ratio)

    def change(
        self,
        of_sign: bool,
        rows: np.ndarray,
        group: np.ndarray,
        columns: np.ndarray,
        later: np.ndarray,
        last: np.ndarray,
    ) -> np.ndarray:
        """For each column, whether a later input differs from one in its prefix."""
        top = len(self.rank) + 1
        at, offset = np.ix_(rows, columns), group[:, None] * 2 * top
        positive, rank, needed = self.positive[at], self.rank[at], self.needed[at]

        def running_max(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.maximum.accumulate(values + offset)[last] - offset[later])

        found = np.zeros(len(columns), bool)
        for side in (positive, ~positive):
            highest = running_max(np.where(side, rank, -1))
            if of_sign:
                found |= (~side[later] & (highest >= 0)).any(0)
                continue
            lowest_need = top - running_max(np.where(side, top - needed, 0))
            found |= (side[later] & ((highest >= needed[later]) | (rank[later] >= lowest_need))).any(0)
        return found


def find_witness(rule: Rule, conditions: np.ndarray, decision: np.ndarray, neuron: int) -> tuple[int, int] | None:
    """Two rows that meet the obligation of `neuron` and the one column of `decision`: the earliest that do."""
    low, high = 1, len(conditions) + 1
    while high - low > 1:  # The shortest run of inputs that holds a witness ends in one of its two.
        middle = (low + high) // 2
        low, high = (
            (low, middle)
            if obligations_met(rule, conditions[:middle], decision[:middle])[neuron, 0]
            else (middle, high)
        )
    if high > len(conditions):
        return None
    return int(meeting(rule, conditions[:low], conditions[low], decision[:low], decision[low], neuron)[0]), low


def meeting(
    rule: Rule, a: np.ndarray, b: np.ndarray, after_a: np.ndarray, after_b: np.ndarray, neuron: int
) -> np.ndarray:
    """The rows at which conditions `a` and `b`, with their one decision each, meet the neuron's obligation."""
    allowed = rule.allows(((a > 0) != (b > 0)).sum(1), a.shape[1])
    caused = rule.changes(a[:, neuron], b[..., neuron], rule.by_sign)
    return np.flatnonzero(allowed & caused & rule.changes(after_a, after_b, rule.to_sign)[:, 0])
