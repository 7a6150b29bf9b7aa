"""Fit linear discriminants between many groups and their rests at once, and place their boundaries.

In whitened features, the linear discriminant between a group and the rest is the group's mean. So self-training
(fit a discriminant to the members, take its highest scores as the new members, repeat) costs two matrix products a
step. Arrays of members, weights and scores have the shape (groups, inputs).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from nncov.diagnosis.rule import Mask
from nncov.diagnosis.whitening import Floats

_MIN_CORE = 24
_MAX_LEVERAGE = 0.9  # An input that is alone in its direction has a leverage of 1, and no score without itself.


@dataclass(frozen=True)
class Mixtures:
    """For each group, a fit of two Gaussians to its scores.

    Attributes:
        directions: The unit directions along which inputs are scored.
        thresholds: The scores above which an input is more likely a member than not.
        posteriors: Each input's chance of being a member.
        separations: The gain in log-likelihood per input that comes of telling the members from the rest.
    """

    directions: Floats
    thresholds: Floats
    posteriors: Floats
    separations: Floats

    @property
    def members(self) -> Mask:
        """Whether each input is more likely a member than not."""
        return self.posteriors > 0.5

    def take(self, groups: Mask | list[int]) -> "Mixtures":
        """Return the fits of some groups."""
        return Mixtures(
            self.directions[groups], self.thresholds[groups], self.posteriors[groups], self.separations[groups]
        )


class WhitenedSample:
    """A sample of inputs, as points with mean 0 and the identity as their covariance.

    Args:
        points: The inputs, with shape (inputs, components).
        core_share: The share of the inputs that a group holds until its boundary is placed.
    """

    def __init__(self, points: Floats, core_share: float) -> None:
        self.points = points
        self._core_size = min(max(round(core_share * len(points)), _MIN_CORE), len(points) // 4)
        self._squared_lengths = np.einsum("ij,ij->i", points, points)
        self._leverages = np.minimum(self._squared_lengths / len(points), _MAX_LEVERAGE)

    def select_cores(self, scores: Floats) -> Mask:
        """Mark the inputs with the highest scores in each row."""
        return scores >= np.partition(scores, -self._core_size, axis=1)[:, -self._core_size, None]

    def find_neighbourhoods(self, seeds: NDArray[np.intp]) -> Mask:
        """Mark the inputs that lie farthest in the direction of each input of `seeds`."""
        return self.select_cores(self.points[seeds] @ self.points.T)

    def fit_discriminants(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the unit direction of each weighted sum of the points, and every point's score along it.

        The sum is a linear regression of the weights on the points, and a score is its leave-one-out prediction. In
        hundreds of dimensions, a point's own part of the sum would be enough to keep any member in its group.
        """
        sums = weights @ self.points
        lengths = np.linalg.norm(sums, axis=1, keepdims=True) + np.float32(1e-12)
        directions = sums / lengths
        scores = directions @ self.points.T
        scores -= (weights - weights.mean(axis=1, keepdims=True)) / lengths * self._squared_lengths
        scores /= 1 - self._leverages
        return directions, scores

    def self_train(self, members: Mask, weights: Floats, steps: int) -> Mask:
        """Refit each group's discriminant to its weighted members and reassign them, `steps` times."""
        for _ in range(steps):
            _, scores = self.fit_discriminants(members * weights)
            members = self.select_cores(scores)
        return members

    def fit_mixtures(self, members: Mask | Floats, steps: int) -> Mixtures:
        """Fit each group and its rest as two Gaussians of one variance, by expectation-maximisation."""
        posteriors = members.astype(np.float32)
        for _ in range(steps):
            directions, scores = self.fit_discriminants(posteriors)
            # Leave-one-out scores do not have variance 1. If they are taken to, a large group shrinks at every step.
            centre = scores.mean(axis=1, keepdims=True)
            scale = scores.std(axis=1, keepdims=True) + np.float32(1e-12)
            scores = (scores - centre) / scale
            sizes = posteriors.sum(axis=1, keepdims=True) + 0.01
            share = np.clip(sizes / len(self.points), 0.001, 0.9)
            mean = np.maximum((posteriors * scores).sum(axis=1, keepdims=True) / sizes, 0.1)
            # All scores together have mean 0 and variance 1, which fixes the rest's mean and the shared variance.
            rest_mean = -mean * share / (1 - share)
            variance = np.maximum(1 + mean * rest_mean, 0.02)
            slope = (mean - rest_mean) / variance
            boundary = (mean + rest_mean) / 2 - np.log(share / (1 - share)) / slope
            # The tails are cut off where they would give subnormal numbers, which are slow.
            posteriors = 1 / (1 + np.exp(-np.clip(slope * (scores - boundary), -30, 30)))
        separations = share * np.log(share) + (1 - share) * np.log(1 - share) - np.log(variance) / 2
        return Mixtures(directions, (centre + scale * boundary)[:, 0], posteriors, separations[:, 0])


def scan_thresholds(scores: Floats, outcomes: Mask) -> tuple[Floats, NDArray[np.float64]]:
    """Return the threshold above which each row of scores is most enriched in targets, and its z-score."""
    order = np.argsort(-scores, axis=1)
    sizes = np.unique(np.geomspace(1, max(0.8 * len(outcomes), 1), 96).astype(int))
    z_scores = score_enrichment(outcomes[order].cumsum(axis=1)[:, sizes - 1], sizes, outcomes)
    best_sizes = sizes[z_scores.argmax(axis=1), None]
    either_side = np.take_along_axis(order, np.hstack([best_sizes - 1, best_sizes]), axis=1)
    return np.take_along_axis(scores, either_side, axis=1).mean(axis=1), z_scores.max(axis=1)


def score_enrichment(targets: NDArray[np.intp], sizes: NDArray[np.intp], outcomes: Mask) -> NDArray[np.float64]:
    """Compare the rate of targets inside each group with that outside, by the signed root of the G statistic."""

    def log_likelihood(hits: NDArray[np.intp], trials: NDArray[np.intp]) -> NDArray[np.float64]:
        values: NDArray[np.float64] = xlogy(hits, hits) + xlogy(trials - hits, trials - hits) - xlogy(trials, trials)
        return values

    all_targets = np.array(outcomes.sum())
    inputs = np.array(len(outcomes))
    apart = log_likelihood(targets, sizes) + log_likelihood(all_targets - targets, inputs - sizes)
    gain = np.maximum(apart - log_likelihood(all_targets, inputs), 0)
    z_scores: NDArray[np.float64] = np.sign(targets - sizes * outcomes.mean()) * np.sqrt(2 * gain)
    return z_scores
