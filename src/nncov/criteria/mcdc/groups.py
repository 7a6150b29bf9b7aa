"""Inputs grouped by the signs of a layer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nncov.criteria.mcdc.rule import PAIR_VALUES, flips_between

BLOCK_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class Groups:
    order: np.ndarray
    """The inputs, group by group."""
    starts: np.ndarray
    sizes: np.ndarray
    patterns: np.ndarray
    """(groups, neurons) signs."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Groups":
        signs = values > 0
        _, group, sizes = np.unique(_keys(np.packbits(signs, axis=1)), return_inverse=True, return_counts=True)
        order, starts = np.argsort(group, kind="stable"), np.cumsum(sizes) - sizes
        return cls(order, starts, sizes, signs[order[starts]])

    def rows(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs of the groups marked in `chosen`, and each one's group, counted among those."""
        sizes = self.sizes[chosen]
        return self.order[np.repeat(chosen, self.sizes)], np.repeat(np.arange(len(sizes)), sizes)

    def neighbours(self, flips: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The pairs of groups whose patterns differ in 1 to `flips` signs, some at a time."""
        patterns = self.patterns[:, self.patterns.any(0) & ~self.patterns.all(0)]
        step = max(1, PAIR_VALUES // self.patterns.shape[1])
        for first, second in _by_lookup(patterns) if flips == 1 else _by_products(patterns, flips):
            for start in range(0, len(first), step):
                yield first[start : start + step], second[start : start + step]


def _keys(packed: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]


def _by_lookup(patterns: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A pattern's hash is the sum of a key for each positive sign, so a neighbour's is one subtraction away."""
    keys = np.asarray(np.random.default_rng(0).integers(0, 2**64, patterns.shape[1], dtype=np.uint64))
    hashes = np.zeros(len(patterns), np.uint64)
    for column, key in zip(patterns.T, keys, strict=True):
        hashes += column * key
    order = hashes.argsort()
    known, patterns, found = hashes[order], patterns[order], []
    for column, key in zip(patterns.T, keys, strict=True):
        rows = np.flatnonzero(column)
        wanted = known[rows] - key
        at = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        found.append(np.stack([rows, at])[:, known[at] == wanted])
    if found:
        first, second = np.concatenate(found, axis=1)
        real = (patterns[first] != patterns[second]).sum(1) == 1  # Hashes may collide.
        yield order[first[real]], order[second[real]]


def _by_products(patterns: np.ndarray, flips: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Patterns are sorted by their number of positive signs, in which neighbours differ by `flips` at most."""
    order = patterns.sum(1).argsort()
    patterns = patterns[order]
    counts, step = patterns.sum(1), max(1, BLOCK_VALUES // max(1, len(patterns)))
    for start in range(0, len(patterns), step):
        block = patterns[start : start + step]
        stop = np.searchsorted(counts, counts[start + len(block) - 1] + flips, side="right")
        first, second = np.nonzero(flips_between(block, patterns[start:stop]) <= flips)
        yield order[start + first[first < second]], order[start + second[first < second]]
