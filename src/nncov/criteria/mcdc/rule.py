"""When a pair of inputs meets an obligation. Values are arrays of (inputs, neurons)."""

from dataclasses import dataclass

import numpy as np

PAIR_VALUES = 2**21


@dataclass(frozen=True)
class Rule:
    by_sign: bool
    """The condition neuron changes its sign; otherwise its value."""
    to_sign: bool
    """The same for the decision neuron."""
    flips: float
    ratio: float

    def most_flips(self, width: int) -> int:
        """How many neurons of a condition layer may change their sign."""
        if not self.by_sign:
            return 0
        return int(self.flips) if self.flips >= 1 else max(1, int(self.flips * width + 1e-9))

    def allows(self, flipped: np.ndarray, width: int) -> np.ndarray:
        return np.asarray((flipped >= self.by_sign) & (flipped <= self.most_flips(width)))

    def changes(self, a: np.ndarray, b: np.ndarray, of_sign: bool) -> np.ndarray:
        flipped = (a > 0) != (b > 0)
        if of_sign:
            return np.asarray(flipped)
        a, b = np.abs(a), np.abs(b)
        return np.asarray(~flipped & self.grows(np.minimum(a, b), np.maximum(a, b)))

    def grows(self, small: np.ndarray, large: np.ndarray) -> np.ndarray:
        return np.asarray((large >= np.multiply(small, self.ratio, dtype=np.float64)) & (large > 0))

    def met_by(
        self, conditions: np.ndarray, decisions: np.ndarray, first: np.ndarray, second: np.ndarray
    ) -> np.ndarray:
        """(conditions, decisions): the obligations that these pairs of rows meet."""
        met = np.zeros((conditions.shape[1], decisions.shape[1]), bool)
        step = max(1, PAIR_VALUES // sum(met.shape))
        for start in range(0, len(first), step):
            a, b = first[start : start + step], second[start : start + step]
            allowed = self.allows(((conditions[a] > 0) != (conditions[b] > 0)).sum(1), len(met))
            a, b = a[allowed], b[allowed]
            met |= together(
                self.changes(conditions[a], conditions[b], self.by_sign),
                self.changes(decisions[a], decisions[b], self.to_sign),
            )
        return met


def together(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column of the one and column of the other, whether some row has both."""
    return np.asarray(first.T.astype(np.float32) @ second.astype(np.float32) > 0)


def flips_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row of signs with each other, how many differ."""
    a, b = (np.where(signs, np.float32(1), np.float32(-1)) for signs in (first, second))
    return np.asarray((first.shape[1] - a @ b.T) / 2)
