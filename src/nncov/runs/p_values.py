"""Corrects p-values for the number of tests."""

from collections.abc import Sequence

import numpy as np


def adjust_p_values(p_values: Sequence[float | None], correction: str) -> list[float | None]:
    """Correct p-values by Holm's method, or by Benjamini and Hochberg's. An undefined test does not count."""
    defined = {index: p for index, p in enumerate(p_values) if p is not None}
    order = sorted(defined, key=lambda index: defined[index])
    ascending = np.array([defined[index] for index in order], float)
    ranks = np.arange(1, len(order) + 1)
    if correction == "holm":
        ascending = np.maximum.accumulate(ascending * ranks[::-1])
    elif correction == "bh":
        ascending = np.minimum.accumulate((ascending * len(order) / ranks)[::-1])[::-1]
    adjusted = dict(zip(order, ascending.clip(max=1).tolist(), strict=True))
    return [adjusted.get(index) for index in range(len(p_values))]
