"""Divide a group that holds several distinct kinds of input, such as dark images and noisy ones, into those kinds."""

import numpy as np
from numpy.typing import NDArray

from nncov.diagnosis.whitening import Floats

_MIN_PART = 20
_MAX_DIMENSIONS = 300
_COMPONENTS = 3
# The distance between two parts, in their standard deviations. Cutting a Gaussian in half gives 2.7. On ResNet-20,
# cutting one planted condition gave at most 3.8, and separating unlike conditions at least 4.9.
_MIN_DISTANCE = 4.5
# The same distance, over the range of the middle 80% of all other inputs in that direction. Two classes under one
# condition gave at most 3.6, and unlike conditions at least 5.2.
_MIN_NOVELTY = 4.5


def divide_into_clusters(points: Floats, members: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """Return the clearly separate clusters among some whitened points, or all the members as one cluster.

    The members are cut in two along one of their leading principal components, for as long as a cut leaves a wide gap.
    """
    if len(members) < 2 * _MIN_PART:
        return [members]
    directions = points[members, :_MAX_DIMENSIONS]
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-12)
    directions -= directions.mean(axis=0)
    _, axes = np.linalg.eigh(directions.T @ directions)
    components = directions @ axes[:, -_COMPONENTS:]
    distance, is_upper = max((_cut_in_two(values) for values in components.T), key=lambda cut: cut[0])
    if distance < _MIN_DISTANCE or _varies_elsewhere(points, members[is_upper], members[~is_upper]):
        return [members]
    return divide_into_clusters(points, members[is_upper]) + divide_into_clusters(points, members[~is_upper])


def _varies_elsewhere(points: Floats, first: NDArray[np.intp], second: NDArray[np.intp]) -> bool:
    """Return whether ordinary inputs differ much as these two parts do, as they would if the parts were classes."""
    difference = points[first].mean(axis=0) - points[second].mean(axis=0)
    length = np.linalg.norm(difference)
    other_scores = np.delete(points @ difference / length, np.concatenate([first, second]))
    if not len(other_scores):
        return True
    low, high = np.percentile(other_scores, [10, 90])
    return bool(length < _MIN_NOVELTY * (high - low))


def _cut_in_two(values: Floats) -> tuple[float, NDArray[np.bool_]]:
    """Cut values where most variance lies between the two parts. Return the parts' distance, and the upper part."""
    centred = np.sort(values - values.mean())
    sizes = np.arange(_MIN_PART, len(values) - _MIN_PART + 1)
    between = np.cumsum(centred)[sizes - 1] ** 2 / (sizes * (len(values) - sizes))
    is_upper = values - values.mean() >= centred[sizes[between.argmax()]]
    if min(is_upper.sum(), (~is_upper).sum()) < _MIN_PART:  # Many values are equal.
        return 0.0, is_upper
    upper = values[is_upper]
    lower = values[~is_upper]
    spread = (upper.std() + lower.std()) / 2
    return float((upper.mean() - lower.mean()) / max(spread, 1e-12)), is_upper
