"""Define a group of inputs by a rule over their stored features, so that it applies to other inputs too."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Rule:
    """A group of inputs, defined by a half-space of the stored features. It applies to any inputs of the same model.

    Example:
        >>> Rule(np.array([1.0, -1.0]), threshold=0.5).contains(np.array([[2.0, 1.0], [1.0, 1.0]])).tolist()
        [True, False]
    """

    weights: NDArray[np.float64]
    threshold: float

    def score(self, features: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return how far inside the group each input lies, in standard deviations. It is negative outside."""
        scores: NDArray[np.float64] = score_rules([self], features)[0]
        return scores

    def contains(self, features: NDArray[np.floating]) -> Mask:
        """Return whether each input is a member."""
        return self.score(features) > 0


def score_rules(rules: list[Rule], features: NDArray[np.floating]) -> NDArray[np.float64]:
    """Score inputs by several rules in one pass, in chunks that bound the memory."""
    weights = np.stack([rule.weights for rule in rules])
    thresholds = np.array([[rule.threshold] for rule in rules])
    chunks = np.array_split(features, len(features) // 2048 + 1)
    scores: NDArray[np.float64] = np.hstack([weights @ chunk.T.astype(np.float64) for chunk in chunks]) - thresholds
    return scores
