"""Groups inputs by the signs of a condition layer, so that groups can be compared in place of inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nncov.criteria.mcdc.rule import PAIR_CHUNK_VALUES, ObligationRule, hamming_distances

# Sign patterns are compared in blocks of about so many pairs.
BLOCK_PAIRS = 2**23


@dataclass(frozen=True, eq=False)
class SignGroups:
    """A partition of the inputs, in which the inputs of a group have the same sign at every neuron of a layer.

    Args:
        order: The inputs' rows, group by group.
        starts: Where each group starts in `order`.
        sizes: The number of inputs in each group.
        patterns: Booleans of shape (groups, neurons) that are true where the value is positive.
    """

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    patterns: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> "SignGroups":
        """Group the rows of an array of shape (inputs, neurons)."""
        signs = values > 0
        packed = np.ascontiguousarray(np.packbits(signs, axis=1))
        keys = packed.view(f"V{packed.shape[1]}")[:, 0]  # Each row becomes one string of bytes, which sorts quickly.
        _, group_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        order = np.argsort(group_of_row, kind="stable")
        starts = np.cumsum(sizes) - sizes
        return cls(order, starts, sizes, signs[order[starts]])

    def select(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the groups in `mask`, and each row's group, numbered from 0 among the selected ones."""
        sizes = self.sizes[mask]
        return self.order[np.repeat(mask, self.sizes)], np.repeat(np.arange(len(sizes)), sizes)

    def find_neighbours(self, flips: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, in chunks, the pairs of groups whose patterns differ in 1 to `flips` signs."""
        varies = self.patterns.any(0) & ~self.patterns.all(0)
        patterns = self.patterns[:, varies]
        pairs = _find_pairs_by_hashing(patterns) if flips == 1 else _find_pairs_by_products(patterns, flips)
        step = max(1, PAIR_CHUNK_VALUES // self.patterns.shape[1])
        for first, second in pairs:
            for start in range(0, len(first), step):
                yield first[start : start + step], second[start : start + step]


class GroupExtremes:
    """The smallest and the largest magnitude of each neuron in each group, apart for positive and other values.

    Args:
        values: An array of shape (inputs, neurons), whose rows are sorted by group.
        starts: Each group's first row.
    """

    def __init__(self, values: np.ndarray, starts: np.ndarray) -> None:
        magnitudes = np.abs(values)
        sides = (values > 0, values <= 0)
        # Both have the shape (2 signs, groups, neurons). Where a sign does not occur, they hold infinity and -1.
        self._smallest = np.stack([np.minimum.reduceat(np.where(side, magnitudes, np.inf), starts) for side in sides])
        self._largest = np.stack([np.maximum.reduceat(np.where(side, magnitudes, -1), starts) for side in sides])

    def any_change(self, rule: ObligationRule, by_sign: bool, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return, for each pair of groups and each neuron, whether it changes between an input of each group."""
        if by_sign:
            has_sign = self._largest[:, first] >= 0
            has_opposite_sign = self._largest[::-1, second] >= 0
            return np.asarray((has_sign & has_opposite_sign).any(0))
        rises = rule.grows(self._smallest[:, first], self._largest[:, second])
        falls = rule.grows(self._smallest[:, second], self._largest[:, first])
        return np.asarray((rises | falls).any(0))


def _find_pairs_by_hashing(patterns: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the pairs of patterns that differ in exactly one sign.

    A pattern's hash is the sum of a random key for each positive sign, so a neighbour's hash is one subtraction away.
    """
    if patterns.shape[1] == 0:
        return
    keys = np.asarray(np.random.default_rng(0).integers(0, 2**64, patterns.shape[1], dtype=np.uint64))
    hashes = np.zeros(len(patterns), np.uint64)
    for is_positive, key in zip(patterns.T, keys, strict=True):
        hashes += is_positive * key
    order = hashes.argsort()
    hashes = hashes[order]
    patterns = patterns[order]

    matches = []
    for is_positive, key in zip(patterns.T, keys, strict=True):
        rows = np.flatnonzero(is_positive)
        neighbour_hashes = hashes[rows] - key
        positions = np.searchsorted(hashes, neighbour_hashes).clip(max=len(hashes) - 1)
        matches.append(np.stack([rows, positions])[:, hashes[positions] == neighbour_hashes])
    first, second = np.concatenate(matches, axis=1)
    confirmed = (patterns[first] != patterns[second]).sum(1) == 1  # Hashes may collide.
    yield order[first[confirmed]], order[second[confirmed]]


def _find_pairs_by_products(patterns: np.ndarray, flips: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the pairs of patterns that differ in at most `flips` signs.

    Such patterns also differ by at most `flips` in their number of positive signs. So after sorting by that number, a
    block of patterns need only be compared with those that follow closely.
    """
    order = patterns.sum(1).argsort()
    patterns = patterns[order]
    num_positive = patterns.sum(1)
    step = max(1, BLOCK_PAIRS // max(1, len(patterns)))
    for start in range(0, len(patterns), step):
        block = patterns[start : start + step]
        stop = np.searchsorted(num_positive, num_positive[start + len(block) - 1] + flips, side="right")
        first, second = np.nonzero(hamming_distances(block, patterns[start:stop]) <= flips)
        in_order = first < second
        yield order[start + first[in_order]], order[start + second[in_order]]
