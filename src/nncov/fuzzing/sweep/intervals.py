"""Gives a metric its 95% interval, and compares it between two sets of outcomes of the same inputs.

A share of passing inputs gets Wilson's interval. The difference of two gets Agresti and Min's interval and McNemar's
exact test. Any other metric is a black box, and gets the delete-a-group jackknife with Student's t. That costs twenty
evaluations where a bootstrap needs hundreds, which matters for a metric as slow as mAP.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from nncov.fuzzing.sweep.results import PairedDifference
from nncov.runs.paired_test import mcnemar_p
from nncov.runs.proportion import Proportion
from nncov.tasks.outcomes import Metric, Outcomes

JACKKNIFE_GROUPS = 20
_Z_95 = 1.959963984540054

Summarise = Callable[[Outcomes], Mapping[str, float | None]]


@dataclass(frozen=True, eq=False)
class MetricEstimate:
    """Holds the metrics of some labelled inputs, and what the interval of the main one is made from."""

    kind: Metric
    metrics: Mapping[str, float | None]
    failed: np.ndarray
    replicates: np.ndarray
    """The main metric without each of the groups. It is NaN where that is undefined."""
    is_share: bool
    """Whether the main metric is the share of inputs that pass."""

    @classmethod
    def of(cls, outcomes: Outcomes, summarise: Summarise, kind: Metric) -> "MetricEstimate":
        """Summarise outcomes that all have labels. As many inputs always fall into the same groups, so they pair."""
        count = len(outcomes)
        groups = np.random.default_rng(0).permutation(count) % JACKKNIFE_GROUPS
        parts = [groups != group for group in range(min(count, JACKKNIFE_GROUPS))] if count > 1 else []
        metrics = summarise(outcomes)
        replicates = np.array([summarise(outcomes.take(part))[kind.name] for part in parts], float)
        passed = ~outcomes.failed
        shares = [passed.mean(), *(passed[part].mean() for part in parts)]
        values = np.array([metrics[kind.name], *replicates], float)
        is_share = kind.is_fraction and kind.higher_is_better and np.allclose(values, shares, rtol=0, atol=1e-12)
        return cls(kind, metrics, outcomes.failed, replicates, bool(is_share))

    @property
    def value(self) -> float | None:
        return self.metrics[self.kind.name]

    def interval(self) -> tuple[float, float] | None:
        """Return the interval of the main metric, or None if the inputs show no spread to make one from."""
        if self.is_share:
            return Proportion.of(~self.failed).interval
        error = _standard_error(self.replicates)
        if self.value is None or not error:
            return None
        radius = _t_quantile(len(self.replicates)) * error
        low, high = self.value - radius, self.value + radius
        if not self.kind.is_fraction:
            return low, high
        # A rate of errors, such as the word error rate, can pass 1.
        return max(0.0, low), min(1.0, high) if self.kind.higher_is_better else high

    def minus(self, other: "MetricEstimate", has_failures: bool) -> PairedDifference:
        """Return by how much the main metric exceeds that of other outcomes of the same inputs."""
        failing = int((self.failed & ~other.failed).sum())
        passing = int((other.failed & ~self.failed).sum())
        counts = (failing, passing) if has_failures else (None, None)
        if self.value is None or other.value is None:
            return PairedDifference(None, None, None, *counts)
        difference = self.value - other.value
        if self.is_share and other.is_share:
            interval = agresti_min_interval(passing, failing, len(self.failed))
            return PairedDifference(difference, interval, mcnemar_p(failing, passing), *counts)
        error = _standard_error(self.replicates - other.replicates)
        if error is None:
            return PairedDifference(difference, None, None, *counts)
        # However alike their changes are, a few inputs can all move one way by chance.
        p = max(_t_test_p(difference, error, len(self.replicates)), 2.0 ** (1 - len(self.failed)))
        if not error:
            return PairedDifference(difference, None, p, *counts)
        radius = _t_quantile(len(self.replicates)) * error
        return PairedDifference(difference, (difference - radius, difference + radius), p, *counts)


def agresti_min_interval(gained: int, lost: int, pairs: int) -> tuple[float, float]:
    """Return the interval of the difference of two paired shares: Wald's, after adding half a pair to each cell."""
    total = pairs + 2
    centre = (gained - lost) / total
    radius = _Z_95 * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / total) / total
    return max(-1.0, centre - radius), min(1.0, centre + radius)


def _standard_error(replicates: np.ndarray) -> float | None:
    if len(replicates) < 2 or not np.isfinite(replicates).all():
        return None
    return math.sqrt((len(replicates) - 1) * replicates.var())


def _t_quantile(groups: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(groups - 1, 0.975))


def _t_test_p(difference: float, error: float, groups: int) -> float:
    from scipy.special import stdtr

    if not error:
        return 0.0 if difference else 1.0
    return 2 * float(stdtr(groups - 1, -abs(difference) / error))
