"""Defines a share of trials, with its confidence interval."""

import math
from dataclasses import dataclass

import numpy as np

_Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Proportion:
    """This is a count of successes among trials.

    Example:
        >>> [round(end, 3) for end in Proportion(8, 10).interval]
        [0.49, 0.943]
    """

    successes: int
    trials: int

    @classmethod
    def of(cls, outcomes: np.ndarray) -> "Proportion":
        """Count the true values in an array."""
        return cls(int(outcomes.sum()), len(outcomes))

    @property
    def value(self) -> float | None:
        """The share of successes, or None without trials."""
        return self.successes / self.trials if self.trials else None

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval. Without trials it is from 0 to 1."""
        # SciPy's binomtest has this interval too, but first computes a p-value, which is slow for 1,000 classes.
        failures = self.trials - self.successes
        centre = self.successes + _Z_95**2 / 2
        radius = _Z_95 * math.sqrt(self.successes * failures / max(self.trials, 1) + _Z_95**2 / 4)
        total = self.trials + _Z_95**2
        low = (centre - radius) / total if self.successes else 0.0
        high = (centre + radius) / total if failures else 1.0
        return low, high
