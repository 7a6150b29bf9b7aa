"""Draws the suites of an audit, as rows of its activation cache.

Junk is inputs that add nothing to a suite: exact duplicates, near-duplicates with noise, and invalid inputs.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.random import Generator

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.studies.audit.activation_cache import ActivationCache
from nncov.studies.common.perturbations import choose_perturber, placeholder_suite

FRESH = "fresh"
"""The name of the padding with other real inputs, which each kind of junk is compared with."""
MIN_DISTINCT_SHARE = 0.2
_NO_COPY = -1


class SuiteSampler:
    """Adds corrupted inputs and junk to the cache, and then draws suites from it.

    Make it while the extractor is running.

    Args:
        extractor: The extractor that fills the cache.
        cache: The cache, which holds the inputs of `batches` and nothing else yet.
        batches: The labelled inputs, whose indices are their rows.
        real_rows: One row for each distinct labelled input.
        size: The number of inputs in each suite.
        rng: The source of every draw.
    """

    def __init__(
        self,
        extractor: ActivationExtractor,
        cache: ActivationCache,
        batches: Sequence[Batch],
        real_rows: np.ndarray,
        size: int,
        rng: Generator,
    ) -> None:
        self.real_rows = real_rows
        self.size = size
        self._cache = cache
        self._batches = batches
        self._rng = rng
        self._junk_sources = np.sort(rng.choice(real_rows, size, replace=False))
        # For each kind of junk, the row that was made of each of the sources.
        self._junk_rows = {"duplicates": self._junk_sources}
        # For each of the real rows, the row of its corrupted copy.
        self._corrupted_rows = np.full(len(real_rows), _NO_COPY)
        perturber = choose_perturber(extractor, batches[0])
        self.can_perturb = perturber is not None
        if perturber is not None:
            half = np.sort(rng.choice(len(real_rows), len(real_rows) // 2, replace=False))
            self._corrupted_rows[half] = self._add_copies("Corrupted", real_rows[half], perturber.corrupt)
            self._junk_rows["noise"] = self._add_copies("Noisy", self._junk_sources, perturber.add_noise)
            self._junk_rows["invalid"] = self._add_copies("Invalid", self._junk_sources, perturber.make_invalid)

    def draw_suite(self) -> np.ndarray:
        """Draw a suite whose class balance, redundancy and corruption are each chosen at random."""
        rng = self._rng
        labels = self._cache.columns["label"][self.real_rows]
        _, class_ids, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        # The concentration takes the balance from one or two classes to an even spread.
        concentration = 10 ** rng.uniform(-1, 1)
        class_weights = rng.dirichlet(np.full(len(class_sizes), concentration)).clip(min=1e-12) / class_sizes
        distinct_count = max(1, round(self.size * rng.uniform(MIN_DISTINCT_SHARE, 1)))
        # Taking the largest sums of log weight and Gumbel noise is a weighted draw without replacement.
        sort_keys = np.log(class_weights[class_ids]) + rng.gumbel(size=len(class_ids))
        chosen = np.argpartition(-sort_keys, distinct_count - 1)[:distinct_count]
        draws = rng.random(distinct_count)
        corrupted_share = rng.random()
        is_corrupted = (self._corrupted_rows[chosen] != _NO_COPY) & (draws < corrupted_share)
        distinct_rows = np.where(is_corrupted, self._corrupted_rows[chosen], self.real_rows[chosen])
        duplicate_rows = rng.choice(distinct_rows, self.size - distinct_count)
        return rng.permutation(np.concatenate([distinct_rows, duplicate_rows]))

    def draw_padded_suites(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Draw half a suite. Return it alone, and padded with fresh real inputs and with each kind of junk."""
        chosen = self._rng.permutation(self.size)[: self.size // 2]
        half_suite = self._junk_sources[chosen]
        paddings = {FRESH: self._rng.choice(np.setdiff1d(self.real_rows, half_suite), len(half_suite), replace=False)}
        paddings |= {kind: rows[chosen] for kind, rows in self._junk_rows.items()}
        return half_suite, {kind: np.concatenate([half_suite, rows]) for kind, rows in paddings.items()}

    def _add_copies(self, stage: str, rows: np.ndarray, perturb: Callable[[Batch, Generator], Batch]) -> np.ndarray:
        """Add a perturbed copy of each of the sorted `rows` to the cache, and return the rows of the copies."""

        def perturb_batches() -> Iterator[Batch]:
            for batch in self._batches:
                positions = np.flatnonzero(np.isin(batch.indices.numpy(), rows))
                if len(positions):
                    yield perturb(batch.take(positions.tolist()), self._rng)

        return self._cache.add(placeholder_suite(len(rows)), stage, perturb_batches())


def describe_suite(cache: ActivationCache, rows: np.ndarray) -> dict[str, float]:
    """Return the failures that a suite finds, and the controls, which need neither labels nor coverage."""
    distinct_rows = np.unique(rows)
    labels = cache.columns["label"][distinct_rows]
    predictions = cache.columns["predicted"][distinct_rows]
    failed = cache.columns["failed"][distinct_rows]
    return {
        "failures": int(failed.sum()),
        "kinds": len(set(zip(labels[failed].tolist(), predictions[failed].tolist(), strict=True))),
        "distinct inputs": len(distinct_rows),
        "predicted classes": len(np.unique(predictions)),
        "summed gini": float(cache.columns["gini"][distinct_rows].sum()),
    }
