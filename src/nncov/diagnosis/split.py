"""Split inputs by a hash of their content into a half that proposes groups and a half that confirms them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Split:
    """The distinct inputs, in a random order that does not depend on the order in which they came.

    Copies of an input are not independent evidence, so each distinct input appears once.

    Attributes:
        rows: The index of each distinct input among all inputs.
        is_target: Its outcome: a failure for slices, or an input of the pool for gaps.
        is_held_out: Whether its outcome is kept from the search.
    """

    rows: NDArray[np.intp]
    is_target: NDArray[np.bool_]
    is_held_out: NDArray[np.bool_]

    def sample(self, size: int) -> NDArray[np.intp]:
        """Choose up to `size` positions in this split to fit on, without reading a held-out outcome.

        Targets and other inputs of the proposing half take turns, so that the rarer kind is not lost. Held-out inputs
        fill the room that is left.
        """
        turn = np.full(len(self.rows), len(self.rows))
        for outcome in (False, True):
            stratum = ~self.is_held_out & (self.is_target == outcome)
            turn[stratum] = np.arange(stratum.sum())
        return np.sort(np.argsort(turn, kind="stable")[:size])


def split_inputs(hashes: NDArray[np.uint64], is_target: NDArray[np.bool_], seed: int = 0) -> Split:
    """Split the distinct inputs into two halves.

    Args:
        hashes: A hash of each input's content. Give near-duplicates one hash, and they count as one input.
        is_target: The outcome of each input.
        seed: Another seed gives another split.

    Example:
        >>> len(split_inputs(np.array([7, 8, 7], dtype=np.uint64), np.array([True, False, True])).rows)
        2
    """
    salt = _scramble(np.array([seed % 2**64], dtype=np.uint64))
    keys = _scramble(np.asarray(hashes).astype(np.uint64) ^ salt)
    order = np.lexsort((is_target, keys))
    distinct_keys, starts, copies = np.unique(keys[order], return_index=True, return_counts=True)
    # Copies can differ in outcome. A random copy stands for them all, since "any" or "most" would tie the outcome to
    # the number of copies.
    chosen_copy = _scramble(distinct_keys) % copies.astype(np.uint64)
    rows = order[starts + chosen_copy.astype(np.intp)]
    return Split(rows, is_target[rows], distinct_keys % np.uint64(2) == 1)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Map integers one to one to others that look random (SplitMix64; Steele et al. 2014)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
