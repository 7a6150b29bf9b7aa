"""Find failure slices and gaps, and confirm them on outcomes that played no part in finding them.

The search may see the features of every input, since they say nothing of the outcomes when there is nothing to find.
A group is tested only on outcomes that its search did not see. Given the features, those outcomes are then
exchangeable, and the hypergeometric test is exact.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom, hypergeom

from nncov.diagnosis.error_test import ErrorComparison, Errors
from nncov.diagnosis.proposal import MAX_OVERLAP, MAX_PROPOSALS, GroupSearch, measure_overlaps
from nncov.diagnosis.rule import Mask, Rule, score_rules
from nncov.diagnosis.split import Split, split_inputs
from nncov.runs.features import FeatureLayout

ALPHA = 0.05
MIN_INPUTS = 40  # Distinct inputs, below which no search is made.
MAX_FIT_INPUTS = 10_000

# With enough inputs any difference is significant. These ratios of rates make one worth reporting.
MIN_SLICE_RATIO = 1.25
MIN_GAP_RATIO = 1.5
MAX_SLICE_SHARE = 0.6  # Of the suite. A larger group is the ordinary case, and its rest is the exception.

_MAX_SHARED = 0.2
_MIN_CONTAINED = 0.8  # The share of a group that lies within a larger one, for it to count as a part of that one.
_MAX_NESTED_RATIO = 2.5  # Of the rate in a group to that in a stronger one that explains it.
_MAX_LAYERS_NAMED = 5
_MIN_FINDABLE_SHARE = 0.01  # Of the sample that is fitted on. The search seldom finds a smaller group.
_MIN_FINDABLE_SIZE = 20


@dataclass(frozen=True, eq=False)
class Inputs:
    """The stored features of a data set, with shape (inputs, features), and a hash of each input's content."""

    features: NDArray[np.float16]
    hashes: NDArray[np.uint64]


@dataclass(frozen=True)
class Counts:
    """The distinct inputs on which a group was tested, and the targets among them, inside the group and outside.

    A target is a failure for a slice, and an input of the pool for a gap.
    """

    members: int
    member_targets: int
    rest: int
    rest_targets: int

    @classmethod
    def from_masks(cls, is_member: Mask, is_target: Mask) -> "Counts":
        """Count the members and the targets among some inputs."""
        inside = is_target[is_member]
        outside = is_target[~is_member]
        return cls(len(inside), int(inside.sum()), len(outside), int(outside.sum()))

    @property
    def share(self) -> float:
        """The share of members among all inputs."""
        return self.members / max(self.members + self.rest, 1)

    @property
    def rate(self) -> float:
        """The share of targets among the members: the error rate of a slice."""
        return self.member_targets / max(self.members, 1)

    @property
    def rest_rate(self) -> float:
        """The share of targets among the other inputs."""
        return self.rest_targets / max(self.rest, 1)

    @property
    def target_share(self) -> float:
        """The share of targets that are members: of all failures for a slice, and of the pool for a gap."""
        return self.member_targets / max(self.member_targets + self.rest_targets, 1)

    @property
    def other_share(self) -> float:
        """The share of the other inputs that are members: of the suite for a gap."""
        others = self.members + self.rest - self.member_targets - self.rest_targets
        return (self.members - self.member_targets) / max(others, 1)

    @property
    def p(self) -> float:
        """The chance of so many targets among members drawn at random, before any correction."""
        if not self.member_targets:
            return 1.0
        targets = self.member_targets + self.rest_targets
        return float(hypergeom.sf(self.member_targets - 1, self.members + self.rest, targets, self.members))


@dataclass(frozen=True, eq=False)
class Group:
    """A confirmed slice or gap.

    Attributes:
        rule: The definition of the group, which applies to any other inputs.
        members: The indices of all its members, in the suite for a slice and in the pool for a gap.
        counts: The evidence, from inputs whose outcomes its search did not see.
        p: The p-value, corrected for all groups that were proposed.
        layers: The layers that best tell it from the rest, best first.
        errors: For a slice that was tested on the errors themselves, those of the same inputs as `counts`.
    """

    rule: Rule
    members: NDArray[np.intp]
    counts: Counts
    p: float
    layers: tuple[str, ...] = ()
    errors: ErrorComparison | None = None


def find_slices(
    suite: Inputs, failed: Mask, layout: FeatureLayout, seed: int = 0, errors: Errors | None = None
) -> list[Group]:
    """Find groups of inputs on which the model fails more often than on the rest.

    Args:
        suite: The labelled inputs.
        failed: Whether the model fails on each of them.
        layout: The layout of the features.
        seed: The seed of the split.
        errors: If they are given, `failed` only steers the search, and groups are tested on these.

    Returns:
        The slices, strongest evidence first. If failures are random, the chance of any is at most `ALPHA`.

    Example:
        >>> slices = find_slices(suite, predictions != labels, layout)  # doctest: +SKIP
        >>> slices[0].rule.contains(new.features).mean()  # doctest: +SKIP
    """
    split = split_inputs(suite.hashes, np.asarray(failed, dtype=bool), seed)
    if not can_search(split):
        return []
    sample = split.sample(MAX_FIT_INPUTS)
    search = GroupSearch(suite.features[split.rows[sample]], layout)
    enriched = search.propose_enriched(split.is_target[sample], ~split.is_held_out[sample])
    groups = _test_rules(enriched, suite.features, split, split.is_held_out, families=2, errors=errors)
    # Clusters are found without outcomes, so every input can test them, unless outcomes chose the sample.
    is_unseen = split.is_held_out | (len(sample) == len(split.rows))
    groups += _test_rules(search.propose_clusters(), suite.features, split, is_unseen, families=2, errors=errors)
    groups = [group for group in groups if _is_clearly_worse(group)]
    groups = [group for group in groups if group.counts.share <= MAX_SLICE_SHARE]
    groups = _divide_mixed_groups(_drop_redundant(groups, split), search, suite.features, split, split.rows[sample])
    groups = [group for group in groups if group.counts.rate >= MIN_SLICE_RATIO * group.counts.rest_rate]
    return _name_layers(groups, search, split.rows[sample], layout)


def _is_clearly_worse(group: Group) -> bool:
    errors = group.errors
    if errors is None:
        return group.counts.rate >= MIN_SLICE_RATIO * group.counts.rest_rate
    if errors.mean is None or errors.rest_mean is None or errors.interval is None:
        return False
    return errors.mean >= MIN_SLICE_RATIO * errors.rest_mean


def find_gaps(suite: Inputs, pool: Inputs, layout: FeatureLayout, seed: int = 0) -> list[Group]:
    """Find kinds of input that are common in a pool, and rare or absent in the suite.

    Args:
        suite: The test inputs.
        pool: The training data or new data. It needs no labels.
        layout: The layout of the features of both.
        seed: The seed of the split.

    Returns:
        The gaps, strongest evidence first. If both have one source, the chance of any is at most `ALPHA`.

    Example:
        >>> [len(gap.members) for gap in find_gaps(suite, new, layout)]  # doctest: +SKIP
    """
    features, split = join_inputs(suite, pool, seed)
    if not can_search(split):
        return []
    sample = split.sample(MAX_FIT_INPUTS)
    search = GroupSearch(features[split.rows[sample]], layout)
    rules = search.propose_enriched(split.is_target[sample], ~split.is_held_out[sample], overall=True)
    groups = _test_rules(rules, features, split, split.is_held_out, families=1)
    groups = [group for group in groups if group.counts.target_share >= MIN_GAP_RATIO * group.counts.other_share]
    groups = _divide_mixed_groups(_drop_redundant(groups, split), search, features, split, split.rows[sample])
    groups = [group for group in groups if group.counts.target_share >= MIN_GAP_RATIO * group.counts.other_share]
    groups = _name_layers(groups, search, split.rows[sample], layout)
    start = len(suite.hashes)
    return [replace(group, members=group.members[group.members >= start] - start) for group in groups]


def join_inputs(suite: Inputs, pool: Inputs, seed: int) -> tuple[NDArray[np.float16], Split]:
    """Return the features of a suite followed by those of a pool, and their split, with the pool as the target."""
    hashes = np.concatenate([suite.hashes, pool.hashes])
    is_pool = np.arange(len(hashes)) >= len(suite.hashes)
    return np.concatenate([suite.features, pool.features]), split_inputs(hashes, is_pool, seed)


def can_search(split: Split) -> bool:
    """Return whether there are enough distinct inputs to search, with both outcomes among them."""
    return len(split.rows) >= MIN_INPUTS and 0 < int(split.is_target.sum()) < len(split.rows)


def smallest_findable_group(inputs: int, rest_rate: float, rate: float) -> int | None:
    """Estimate the size of the smallest clearly separate group that would be confirmed four times out of five.

    Args:
        inputs: The number of distinct inputs; for gaps, those of the suite and the pool together.
        rest_rate: The error rate outside the slice; for gaps, the pool's share of all inputs.
        rate: The error rate inside the slice; 1 for a gap that the suite lacks altogether.

    Returns:
        A number of inputs, or None if no group of up to half of the inputs would do.

    Example:
        >>> smallest_findable_group(30, rest_rate=0.1, rate=0.5) is None
        True
    """
    if inputs < MIN_INPUTS:
        return None
    held_out = inputs // 2
    smallest = max(_MIN_FINDABLE_SIZE, _MIN_FINDABLE_SHARE * inputs)
    level = ALPHA / (2 * MAX_PROPOSALS)
    for members in np.unique(np.geomspace(smallest / 2, held_out / 2, 60).round().astype(int)):
        targets = round(rate * members + rest_rate * (held_out - members))
        member_targets = binom.ppf(0.2, members, rate)
        if hypergeom.sf(member_targets - 1, held_out, targets, members) <= level:
            return 2 * int(members)
    return None


def _test_rules(
    rules: list[Rule],
    features: NDArray[np.float16],
    split: Split,
    is_unseen: Mask,
    families: int,
    errors: Errors | None = None,
) -> list[Group]:
    """Test ranked rules on the unseen outcomes, and return the groups that hold.

    The correction is Bonferroni's with weights: each family of rules has an equal part of `ALPHA`, and the rule of
    rank r has a share of that part in proportion to 1 / r.
    """
    if not rules:
        return []
    weights = 1 / np.arange(1, len(rules) + 1)
    weights /= families * weights.sum()
    groups = []
    for rule, is_member, weight in zip(rules, score_rules(rules, features) > 0, weights, strict=True):
        counts = Counts.from_masks(is_member[split.rows[is_unseen]], split.is_target[is_unseen])
        unseen = split.rows[is_unseen]
        comparison = None if errors is None else errors.take(unseen).compare(is_member[unseen])
        p = float((comparison or counts).p / weight)
        if p <= ALPHA:
            groups.append(Group(rule, np.flatnonzero(is_member), counts, p, errors=comparison))
    return groups


def _divide_mixed_groups(
    groups: list[Group], search: GroupSearch, features: NDArray[np.float16], split: Split, sample_rows: NDArray[np.intp]
) -> list[Group]:
    """Replace each group that holds several kinds of input by those kinds, if they hold too and make up the group.

    Only confirmed groups are divided, so this adds no finding where there was none.
    """
    divided = []
    for group in groups:
        rules = search.propose_parts(np.isin(sample_rows, group.members))
        parts = _test_rules(rules, features, split, split.is_held_out, families=1)
        if len(parts) > 1 and _share_in_parts(group, parts) >= _MIN_CONTAINED:
            divided += [replace(part, p=max(part.p, group.p)) for part in parts]
        else:
            divided.append(group)
    return groups if len(divided) == len(groups) else _drop_redundant(divided, split)


def _share_in_parts(group: Group, parts: list[Group]) -> float:
    return float(np.isin(group.members, np.concatenate([part.members for part in parts])).mean())


def _drop_redundant(groups: list[Group], split: Split) -> list[Group]:
    """Sort groups by their evidence, and drop those that repeat stronger ones."""
    if not groups:
        return []
    groups = sorted(groups, key=lambda group: (group.p, -group.counts.rate))
    members = np.stack([np.isin(split.rows, group.members) for group in groups])
    overlaps = measure_overlaps(members)
    is_part = [any(_is_part_of(small, large, split) for large in members) for small in members]
    first, *others = np.flatnonzero(np.logical_not(is_part)).tolist()
    kept = [first]
    for index in others:
        if (overlaps[index, kept] >= MAX_OVERLAP).any():
            continue
        # A broad group with a far lower rate does not explain a small one inside it.
        peers = [other for other in kept if _MAX_NESTED_RATIO * groups[other].counts.rate > groups[index].counts.rate]
        is_explained = np.logical_or.reduce(members[peers])
        is_left = split.is_held_out & ~is_explained
        remainder = Counts.from_masks(members[index, is_left], split.is_target[is_left])
        # A group that shares many targets with stronger ones must hold without the members of those.
        if is_explained[members[index] & split.is_target].mean() < _MAX_SHARED or remainder.p <= ALPHA / MAX_PROPOSALS:
            kept.append(index)
    return [groups[index] for index in kept]


def _is_part_of(small: Mask, large: Mask, split: Split) -> bool:
    """Return whether a group lies within a larger one whose other members are much like it in their outcomes.

    By chance, a part can have stronger evidence than the group that it belongs to.
    """
    if small.sum() >= large.sum() or large[small].mean() < _MIN_CONTAINED:
        return False
    is_left = split.is_held_out & ~small
    remainder = Counts.from_masks(large[is_left], split.is_target[is_left])
    part = Counts.from_masks(small[split.is_held_out], split.is_target[split.is_held_out])
    is_alike = remainder.rate >= (part.rate + remainder.rest_rate) / 2
    return is_alike and remainder.p <= ALPHA / MAX_PROPOSALS


def _name_layers(
    groups: list[Group], search: GroupSearch, sample_rows: NDArray[np.intp], layout: FeatureLayout
) -> list[Group]:
    """Add to each group the layers that tell it from the rest at least three quarters as well as the best one."""
    if not groups:
        return []
    members = np.stack([np.isin(sample_rows, group.members) for group in groups])
    names = list(layout.columns)
    fits = np.stack([search.whitener.explained_variance(columns, members) for columns in layout.columns.values()])
    named = []
    for group, fit in zip(groups, fits.T, strict=True):
        best = np.argsort(-fit, kind="stable")[:_MAX_LAYERS_NAMED]
        named.append(replace(group, layers=tuple(names[index] for index in best if fit[index] >= 0.75 * fit.max())))
    return named
