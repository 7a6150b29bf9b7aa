"""Defines when a pair of inputs meets an MC/DC obligation."""

from dataclasses import dataclass

import numpy as np

# Pairs of inputs are compared in chunks of about so many neuron values.
PAIR_CHUNK_VALUES = 2**21


@dataclass(frozen=True)
class ObligationRule:
    """Says how a condition neuron and a decision neuron must differ between two inputs.

    Args:
        condition_by_sign: Whether the condition must change its sign. Otherwise it must change its value.
        decision_by_sign: The same for the decision.
        flips: How many neurons of the condition layer may change their sign. Below 1, it is a share of the layer.
        ratio: The factor by which a magnitude must grow to count as a value change.
    """

    condition_by_sign: bool
    decision_by_sign: bool
    flips: float
    ratio: float

    def max_flips(self, width: int) -> int:
        """Return how many neurons of a condition layer of this width may change their sign."""
        if not self.condition_by_sign:
            return 0
        if self.flips >= 1:
            return int(self.flips)
        return max(1, int(self.flips * width + 1e-9))  # In floating point, 0.29 * 100 is just below 29.

    def allows(self, num_flips: np.ndarray, width: int) -> np.ndarray:
        """Return whether pairs with so many sign changes in the condition layer can meet an obligation."""
        min_flips = 1 if self.condition_by_sign else 0
        return np.asarray((num_flips >= min_flips) & (num_flips <= self.max_flips(width)))

    def changes(self, a: np.ndarray, b: np.ndarray, by_sign: bool) -> np.ndarray:
        """Return, element by element, whether `a` to `b` is a sign change or, without `by_sign`, a value change."""
        flipped = (a > 0) != (b > 0)
        if by_sign:
            return np.asarray(flipped)
        a = np.abs(a)
        b = np.abs(b)
        return np.asarray(~flipped & self.grows(np.minimum(a, b), np.maximum(a, b)))

    def grows(self, small: np.ndarray, large: np.ndarray) -> np.ndarray:
        """Return whether the magnitude `large` is above 0 and at least `ratio` times the magnitude `small`."""
        return np.asarray((large >= np.multiply(small, self.ratio, dtype=np.float64)) & (large > 0))

    def met_by_pairs(
        self, conditions: np.ndarray, decisions: np.ndarray, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """Return (conditions, decisions) booleans: the obligations that some pair `first[i]`, `second[i]` meets."""
        width = conditions.shape[1]
        met = np.zeros((width, decisions.shape[1]), bool)
        step = max(1, PAIR_CHUNK_VALUES // sum(met.shape))
        for start in range(0, len(first), step):
            a = first[start : start + step]
            b = second[start : start + step]
            allowed = self.allows(((conditions[a] > 0) != (conditions[b] > 0)).sum(1), width)
            a = a[allowed]
            b = b[allowed]
            met |= co_occur(
                self.changes(conditions[a], conditions[b], self.condition_by_sign),
                self.changes(decisions[a], decisions[b], self.decision_by_sign),
            )
        return met

    def find_meeting_pairs(
        self, conditions: tuple[np.ndarray, np.ndarray], decision: tuple[np.ndarray, np.ndarray], neuron: int
    ) -> np.ndarray:
        """Return the positions of the pairs of inputs that meet one obligation.

        Args:
            conditions: The condition layer's values for the first and for the second input of each pair. One second
                input may stand for all pairs.
            decision: Likewise the decision neuron's values, in a single column.
            neuron: The condition neuron.
        """
        a, b = conditions
        allowed = self.allows(((a > 0) != (b > 0)).sum(1), a.shape[1])
        condition_changes = self.changes(a[:, neuron], b[..., neuron], self.condition_by_sign)
        decision_changes = self.changes(*decision, self.decision_by_sign)[:, 0]
        return np.flatnonzero(allowed & condition_changes & decision_changes)


def co_occur(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each column of `first` and each column of `second`, whether some row is true in both."""
    return np.asarray(first.T.astype(np.float32) @ second.astype(np.float32) > 0)


def hamming_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each boolean row of `first` and each of `second`, in how many columns they differ."""
    a = np.where(first, np.float32(1), np.float32(-1))
    b = np.where(second, np.float32(1), np.float32(-1))
    return np.asarray((first.shape[1] - a @ b.T) / 2)
