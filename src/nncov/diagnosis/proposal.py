"""Propose groups of inputs that stand apart in feature space and may be rich in targets.

Every search starts from the neighbourhoods of single inputs, self-trains them within each view, and refits the best
on all features. Three kinds of search differ in what they follow:

- Clusters follow the features alone. They find a distinct kind of input on which the model is only a little worse.
- Enriched clusters are steered by outcomes at first, and then placed by features, which are far less noisy.
- Contrasts follow the outcomes throughout. They find a group that is no cluster, such as digits in another hand.

A start that holds a few percent of the inputs finds only a part of a group that holds a fifth. So enriched clusters
also grow from large starts in coarse views: a view's leading components, in which a large group stands out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nncov.diagnosis.discriminants import Mixtures, WhitenedSample, scan_thresholds, score_enrichment
from nncov.diagnosis.rule import Mask, Rule
from nncov.diagnosis.subgroups import divide_into_clusters
from nncov.diagnosis.whitening import Floats, Whitener, normalise_rows
from nncov.runs.features import MAX_FEATURES, FeatureLayout

MAX_PROPOSALS = 12
MAX_OVERLAP = 0.5  # Groups whose intersection over union reaches this count as one.

_MIN_MEMBERS = 8
_VIEW_COMPONENTS = 300
_COARSE_COMPONENTS = 48

# The share of the inputs that a group holds until its boundary is placed.
_CORE_SHARE = 0.04
_COARSE_CORE_SHARE = 0.2

# In each view: the neighbourhoods of targets that are ranked, and the starts of each kind of search.
_SEEDS = 256
_COARSE_SEEDS = 64
_CLUSTER_STARTS = 64
_ENRICHED_STARTS = 32
_COARSE_STARTS = 7
_CONTRAST_STARTS = 15

_VIEW_STEPS = 6
_VIEW_MIXTURE_STEPS = 3
_COARSE_MIXTURE_STEPS = 15
_FINAL_CLUSTER_STEPS = 5
_FINAL_ENRICHED_STEPS = 15
_FINAL_CONTRAST_STEPS = 4
_PART_STEPS = 2

# The weight that every member has in its group's mean, beside its outcome, which has variance 1.
_ENRICHED_WEIGHT = 1.5
_CONTRAST_WEIGHT = 0.2
# A contrast is fitted to the very outcomes that score it, which flatters it beside a cluster.
_CONTRAST_DISCOUNT = 0.85


@dataclass(frozen=True)
class _KnownTargets:
    """The outcomes that a search may see: `is_target` has a value for each input of `is_known`."""

    is_known: Mask
    is_target: Mask

    def standardise(self) -> Floats:
        """Return the outcomes with mean 0 and variance 1, and 0 where unknown.

        With these as weights, whatever targets and other inputs have in common cancels out of a sum.
        """
        values = np.zeros(len(self.is_known), dtype=np.float32)
        values[self.is_known] = (self.is_target - self.is_target.mean()) / self.is_target.std()
        return values

    def score(self, members: Mask) -> NDArray[np.float64]:
        """Return the z-score of each group's enrichment in targets."""
        known = members[:, self.is_known]
        return score_enrichment((known & self.is_target).sum(axis=1), known.sum(axis=1), self.is_target)


class GroupSearch:
    """Search a sample of inputs for groups.

    Args:
        features: The sample's stored features, in random order.
        layout: The layout of these features.
    """

    def __init__(self, features: NDArray[np.floating], layout: FeatureLayout) -> None:
        self.whitener = Whitener(features)
        self._projection = self.whitener.projection(slice(None), MAX_FEATURES)
        self._sample = WhitenedSample(self.whitener.standardised @ self._projection, _CORE_SHARE)
        self._views = []
        self._coarse_views = []
        for columns in layout.views.values():
            points = self.whitener.whiten(columns, _VIEW_COMPONENTS)
            if points.size:
                self._views.append(WhitenedSample(normalise_rows(points), _CORE_SHARE))
                self._coarse_views.append(WhitenedSample(points[:, :_COARSE_COMPONENTS].copy(), _COARSE_CORE_SHARE))

    def propose_clusters(self) -> list[Rule]:
        """Propose the groups that stand apart most clearly, best first, without seeing any outcome."""
        if not self._views:
            return []
        inputs = len(self._sample.points)
        seeds = np.arange(len(self._views) * _CLUSTER_STARTS).reshape(len(self._views), -1) % inputs
        starts = [view.find_neighbourhoods(view_seeds) for view, view_seeds in zip(self._views, seeds, strict=True)]
        fits = self._grow_clusters(starts, np.ones(inputs, dtype=np.float32))
        clusters = self._refit(fits, [fit.separations for fit in fits], _FINAL_CLUSTER_STEPS)
        # The views' order is kept. On all features, the classes stand apart better than any other group.
        chosen = _select_distinct(clusters.members, -np.arange(len(clusters.members), dtype=float))
        return self._make_rules(clusters.directions[chosen], clusters.thresholds[chosen])

    def propose_enriched(self, is_target: Mask, is_known: Mask, overall: bool = False) -> list[Rule]:
        """Propose the groups that are richest in targets, best first.

        Args:
            is_target: The outcome of each input.
            is_known: The inputs whose outcomes may be used. The others lend only their features.
            overall: Whether to propose the plain discriminants of all targets too. For new data they find a change
                to most of it. For failures they would only find the harder half of any suite.
        """
        outcomes = _KnownTargets(is_known, is_target[is_known])
        if not self._views or outcomes.is_target.all() or not outcomes.is_target.any():
            return []
        starts = [_find_richest_starts(view, outcomes, _SEEDS, _ENRICHED_STARTS) for view in self._views]
        weights = outcomes.standardise() + _ENRICHED_WEIGHT
        fits = self._grow_clusters(starts, weights) + self._grow_large_clusters(outcomes, weights)
        clusters = self._refit(fits, [outcomes.score(fit.members) for fit in fits], _FINAL_ENRICHED_STEPS)
        # Among versions of one cluster the clearest is the truest, while the richest is often a lucky part.
        clusters = clusters.take(_select_distinct(clusters.members, clusters.separations))
        directions, scores = self._fit_contrasts(starts, outcomes)
        if overall:
            overall_directions, overall_scores = self._fit_overall(outcomes)
            directions = np.vstack([directions, overall_directions])
            scores = np.vstack([scores, overall_scores])
        thresholds, z_scores = scan_thresholds(scores[:, is_known], outcomes.is_target)
        chosen = _select_distinct(
            np.vstack([clusters.members, scores > thresholds[:, None]]),
            np.hstack([outcomes.score(clusters.members), _CONTRAST_DISCOUNT * z_scores]),
        )
        return self._make_rules(
            np.vstack([clusters.directions, directions])[chosen], np.hstack([clusters.thresholds, thresholds])[chosen]
        )

    def propose_parts(self, is_member: Mask) -> list[Rule]:
        """Propose a rule for each clearly separate kind of input within a group, or none if it is of one kind."""
        clusters = divide_into_clusters(self._sample.points, np.flatnonzero(is_member))
        if not 1 < len(clusters) <= MAX_PROPOSALS:
            return []
        members = np.stack([np.isin(np.arange(len(is_member)), cluster) for cluster in clusters])
        parts = self._sample.fit_mixtures(members, _PART_STEPS)
        return self._make_rules(parts.directions, parts.thresholds)

    def _grow_clusters(self, starts: list[Mask], weights: Floats) -> list[Mixtures]:
        """Grow each view's starts into clusters."""
        return [
            view.fit_mixtures(view.self_train(members, weights, _VIEW_STEPS), _VIEW_MIXTURE_STEPS)
            for view, members in zip(self._views, starts, strict=True)
        ]

    def _grow_large_clusters(self, outcomes: _KnownTargets, weights: Floats) -> list[Mixtures]:
        """Grow clusters from large starts in each coarse view."""
        clusters = []
        for view in self._coarse_views:
            neighbourhoods = _find_richest_starts(view, outcomes, _COARSE_SEEDS, _COARSE_STARTS)
            scores = _score_overall(view, outcomes)
            cores = view.self_train(np.vstack([neighbourhoods, view.select_cores(scores)]), weights, _VIEW_STEPS)
            clusters.append(view.fit_mixtures(cores, _COARSE_MIXTURE_STEPS))
            # Any suite has a harder half. It counts only if it stands apart from the other half.
            half = view.fit_mixtures(scores > 0, _COARSE_MIXTURE_STEPS)
            clusters.append(half.take(half.separations > 0))
        return clusters

    def _refit(self, fits: list[Mixtures], merits: Sequence[NDArray[np.floating]], steps: int) -> Mixtures:
        """Refit the best of the views' clusters on all features."""
        posteriors = np.vstack([fit.posteriors for fit in fits])
        chosen = _select_distinct(posteriors > 0.5, np.hstack(merits)) or [0]
        return self._sample.fit_mixtures(posteriors[chosen], steps)

    def _fit_contrasts(self, starts: list[Mask], outcomes: _KnownTargets) -> tuple[Floats, Floats]:
        """Self-train each view's starts on the outcomes. Return the directions of the best, and their scores."""
        weights = outcomes.standardise() + _CONTRAST_WEIGHT
        cores = []
        for view, members in zip(self._views, starts, strict=True):
            view_starts = np.vstack([members[:_CONTRAST_STARTS], view.select_cores(_score_overall(view, outcomes))])
            cores.append(view.self_train(view_starts, weights, _VIEW_STEPS))
        members = np.vstack(cores)
        members = members[_select_distinct(members, outcomes.score(members))]
        members = self._sample.self_train(members, weights, _FINAL_CONTRAST_STEPS)
        return self._sample.fit_discriminants(members * weights)

    def _fit_overall(self, outcomes: _KnownTargets) -> tuple[Floats, Floats]:
        """Return the discriminant of all targets in each coarse view, expressed in all features, and its scores."""
        scores = np.vstack([_score_overall(view, outcomes) for view in self._coarse_views])
        directions, _ = self._sample.fit_discriminants(scores)
        return directions, directions @ self._sample.points.T

    def _make_rules(self, directions: Floats, thresholds: Floats) -> list[Rule]:
        """Express half-spaces of the whitened features in terms of the stored ones."""
        weights = (directions @ self._projection.T / self.whitener.scale).astype(np.float64)
        offsets = weights @ self.whitener.mean
        return [Rule(row, float(threshold)) for row, threshold in zip(weights, thresholds + offsets, strict=True)]


def _find_richest_starts(view: WhitenedSample, outcomes: _KnownTargets, seeds: int, count: int) -> Mask:
    """Return the `count` richest in targets among the neighbourhoods of `seeds` targets, richest first."""
    targets = np.flatnonzero(outcomes.is_known)[outcomes.is_target]
    neighbourhoods = view.find_neighbourhoods(targets[:seeds])
    richest = np.argsort(-outcomes.score(neighbourhoods), kind="stable")
    return neighbourhoods[richest[:count]]


def _score_overall(view: WhitenedSample, outcomes: _KnownTargets) -> Floats:
    """Score the inputs by the discriminant of all targets, which finds a change that is spread over many classes."""
    _, scores = view.fit_discriminants(outcomes.standardise()[None])
    return scores


def measure_overlaps(members: Mask) -> Floats:
    """Return the intersection over union of every two groups."""
    indicators = members.astype(np.float32)
    intersections = indicators @ indicators.T
    sizes = np.diag(intersections)
    overlaps: Floats = intersections / np.maximum(sizes[:, None] + sizes - intersections, 1)
    return overlaps


def _select_distinct(members: Mask, merits: NDArray[np.floating]) -> list[int]:
    """Return the indices of the best groups, skipping tiny ones and those that overlap a better one."""
    overlaps = measure_overlaps(members)
    chosen: list[int] = []
    for index in np.argsort(-merits, kind="stable"):
        if members[index].sum() >= _MIN_MEMBERS and (overlaps[index, chosen] < MAX_OVERLAP).all():
            chosen.append(int(index))
    return chosen[:MAX_PROPOSALS]
