"""Computes how coverage grows with the size of a suite, from how many inputs hit each cell."""

from typing import Any

import numpy as np
import torch

CURVE_POINTS = 16


def growth_curve(histogram: np.ndarray, inputs: int, total: int | None) -> dict[str, Any]:
    """Compute the mean coverage of random subsets of the suite, and estimate that of a suite twice as large.

    Args:
        histogram: `histogram[c]` is the number of cells that exactly c inputs hit.
        inputs: The number of inputs in the suite.
        total: The number of cells, or None if there is no limit. The values are then counts and not shares.

    Returns:
        The subsets' `sizes`, their exact mean `values`, and the estimate `doubled`. It is empty below two inputs.
    """
    if inputs < 2:
        return {}
    hit_counts = np.flatnonzero(histogram[1:]) + 1
    cells = histogram[hit_counts]
    sizes = np.unique(np.round(np.geomspace(1, inputs, CURVE_POINTS)).astype(np.int64))
    covered = [float((cells * (1 - _miss_probability(hit_counts, inputs, size))).sum()) for size in sizes]
    doubled = float(cells.sum()) + _estimate_new_cells(histogram, inputs, total)
    scale = total or 1
    return {"sizes": sizes.tolist(), "values": [value / scale for value in covered], "doubled": doubled / scale}


def _miss_probability(hit_counts: np.ndarray, inputs: int, size: int) -> np.ndarray:
    """Return the hypergeometric probability that `size` random inputs include none of those that hit a cell."""
    others = np.maximum(inputs - hit_counts, size)
    log_miss = _log_factorial(others) - _log_factorial(others - size)
    log_miss += _log_factorial(inputs - size) - _log_factorial(inputs)
    return np.where(inputs - hit_counts >= size, np.exp(log_miss), 0)


def _log_factorial(n: np.ndarray | int) -> np.ndarray:
    """SciPy has this too, but importing it would add a third of a second to every measurement."""
    return torch.as_tensor(n + 1, dtype=torch.float64, device="cpu").lgamma().numpy()


def _estimate_new_cells(histogram: np.ndarray, inputs: int, total: int | None) -> float:
    """Estimate how many more cells as many inputs again would hit, by Chao's extrapolation."""
    hit_once = float(histogram[1]) if len(histogram) > 1 else 0.0
    hit_twice = float(histogram[2]) if len(histogram) > 2 else 0.0
    unseen = hit_once**2 / (2 * hit_twice) if hit_twice else hit_once * (hit_once - 1) / 2
    unseen *= (inputs - 1) / inputs
    if total is not None:
        unseen = min(unseen, total - float(histogram[1:].sum()))
    if unseen <= 0:
        return 0.0
    return unseen * (1 - (1 - hit_once / (inputs * unseen + hit_once)) ** inputs)
