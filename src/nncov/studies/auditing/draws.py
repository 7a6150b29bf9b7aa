"""The suites of an audit, as rows of the bank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nncov.studies.auditing.bank import Bank
from nncov.studies.variation import Rng

FRESH = "fresh"
MIN_DISTINCT = 0.2


@dataclass(frozen=True, eq=False)
class Stock:
    """The rows that suites are drawn from."""

    real: np.ndarray
    """The labelled inputs, each once."""
    corrupted: np.ndarray
    """For each of `real`, its corrupted copy, or -1."""
    probes: np.ndarray
    """Some of `real`, of which there is junk."""
    junk: Mapping[str, np.ndarray]
    """By kind, a row for each probe."""

    def varied(self, labels: np.ndarray, size: int, rng: Rng) -> np.ndarray:
        """A suite whose class balance, redundancy and corruption are each drawn at random."""
        _, group, members = np.unique(labels[self.real], return_inverse=True, return_counts=True)
        # From one or two classes to an even spread. Sorting by log weight plus Gumbel noise draws without replacement.
        weights = rng.dirichlet(np.full(len(members), 10 ** rng.uniform(-1, 1))).clip(min=1e-12) / members
        count = max(1, round(size * rng.uniform(MIN_DISTINCT, 1)))
        at = np.argpartition(-np.log(weights[group]) - rng.gumbel(size=len(group)), count - 1)[:count]
        spoilt = (self.corrupted[at] >= 0) & (rng.random(count) < rng.random())
        rows = np.where(spoilt, self.corrupted[at], self.real[at])
        return rng.permutation(np.concatenate([rows, rng.choice(rows, size - count)]))

    def padded(self, rng: Rng) -> Iterator[tuple[str, np.ndarray]]:
        """Half a suite alone, and then filled up with fresh real inputs and with each kind of junk."""
        at = rng.permutation(len(self.probes))[: len(self.probes) // 2]
        base = self.probes[at]
        yield "", base
        yield FRESH, np.concatenate([base, rng.choice(np.setdiff1d(self.real, base), len(base), replace=False)])
        for kind, rows in self.junk.items():
            yield kind, np.concatenate([base, rows[at]])


def facts(bank: Bank, rows: np.ndarray) -> dict[str, float]:
    """What a suite finds, and the controls: what could be known of it without labels or coverage."""
    label, predicted, gini = (bank.columns[key][np.unique(rows)] for key in ("label", "predicted", "gini"))
    wrong = label != predicted
    return {
        "failures": int(wrong.sum()),
        "kinds": len(set(zip(label[wrong].tolist(), predicted[wrong].tolist(), strict=True))),
        "distinct inputs": len(label),
        "predicted classes": len(np.unique(predicted)),
        "summed gini": float(gini.sum()),
    }
