"""Moves near-copies back in an order, so that a labelling budget is not spent on the same input twice."""

import numpy as np


def count_earlier_copies(first_copies: np.ndarray) -> np.ndarray:
    """Return, for each input of a sequence, how many of its copies come before it. Copies have the same value.

    Example:
        >>> count_earlier_copies(np.array([7, 3, 7, 7, 3])).tolist()
        [0, 0, 1, 2, 1]
    """
    order = first_copies.argsort(kind="stable")
    grouped = first_copies[order]
    counts = np.empty(len(order), np.int64)
    counts[order] = np.arange(len(order)) - grouped.searchsorted(grouped)
    return counts


def move_copies_back(rows: np.ndarray, first_copies: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
    """Put the best copy of every input first, then every second copy, and so on. Each round keeps its order.

    Args:
        rows: All rows, in ranked order.
        first_copies: For each row, the first row among its near-copies.

    Returns:
        The rows in their new order, and for each row that was moved back, the row of its best copy.

    Example:
        >>> rows, copy_of = move_copies_back(np.array([2, 0, 1]), np.array([0, 1, 0]))
        >>> rows.tolist(), copy_of
        ([2, 1, 0], {0: 2})
    """
    copy_sets = first_copies[rows]
    rounds = count_earlier_copies(copy_sets)
    is_best = rounds == 0
    best_rows = np.empty_like(rows)
    best_rows[copy_sets[is_best]] = rows[is_best]
    copy_of = dict(zip(rows[~is_best].tolist(), best_rows[copy_sets[~is_best]].tolist(), strict=True))
    return rows[rounds.argsort(kind="stable")], copy_of
