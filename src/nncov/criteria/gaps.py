"""Finds the gaps of region coverage: groups of neighbouring anchors that a suite covers far less than chance explains.

A small suite leaves most balls empty wherever it lies, so the groups cannot be read off the empty balls. They are
fixed beforehand, as a tree over the anchors. Each group is then compared with what a sample of the reference data, as
large as the suite, would cover of it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.criteria.numerics.densities import rows_by_class

MIN_GROUP_SIZE = 12
MAX_ROOTS = 50
POWER_ITERATIONS = 3
# The probability of reporting any gap for a suite that is a fair sample.
FALSE_ALARM_RATE = 0.05
# A gap has less than this part of its expected coverage.
GAP_THRESHOLD = 0.5
# A gap is reported as its parts only if their scores add up to this many times its own.
SPLIT_FACTOR = 1.15

MAX_LISTED_GAPS = 20
MAX_LISTED_THIN_GROUPS = 3
MAX_LISTED_CLASSES = 5
MAX_LISTED_INPUTS = 40


def expected_coverage(anchors: int, inputs: int, k: int) -> float:
    """Return about the region coverage that `inputs` draws from the reference's own distribution would reach."""
    return 1 - (anchors / (anchors + inputs)) ** k


def build_group_tree(traces: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Split the anchors by class, and then repeatedly in two, until the groups are small.

    Returns:
        `order`, a permutation of the anchors, and `nodes`, with a row (start, stop, parent) for each group. The
        group's anchors are `order[start:stop]`. A root has the parent -1, and a parent comes before its children.
    """
    scaled = traces.detach().float().cpu()
    scaled = scaled / scaled.abs().max().clamp(min=1e-30)
    roots = _group_by_class(classes.cpu())
    nodes = []
    start = 0
    for rows in roots:
        nodes.append((start, start + len(rows), -1))
        start += len(rows)

    # Most groups are small, and NumPy's calls cost less than torch's.
    points = scaled.numpy()
    order = torch.cat(roots).numpy()
    node = 0
    while node < len(nodes):
        start, stop, _ = nodes[node]
        if stop - start >= 2 * MIN_GROUP_SIZE:
            permutation, cut = _bisect(points[order[start:stop]])
            order[start:stop] = order[start:stop][permutation]
            nodes.append((start, start + cut, node))
            nodes.append((start + cut, stop, node))
        node += 1
    return torch.from_numpy(order), torch.tensor(nodes, device="cpu")


def find_gaps(anchors: Mapping[str, np.ndarray], covered: np.ndarray, inputs: int, k: int) -> dict[str, Any]:
    """Find the groups of anchors that the suite leaves out.

    Args:
        anchors: The `order` and `nodes` of `build_group_tree`, each anchor's position in the reference data as
            `indices`, and for a classifier each anchor's class as `classes`.
        covered: For each anchor, whether its ball holds a test input.
        inputs: The number of test inputs.
        k: The neighbour that sets a ball's radius.

    Returns:
        `gap_count`; the `gaps`, largest shortfall first; the worst small groups elsewhere, which may be chance, as
        `thin`; and `smallest_detectable`, the size of the smallest group that would stand out if it had no test.
    """
    order = anchors["order"]
    starts, stops, parents = anchors["nodes"].T
    total = len(covered)
    sizes = stops - starts
    cumulative = np.concatenate([[0], covered[order].cumsum()])
    observed = cumulative[stops] - cumulative[starts]
    expected = sizes * expected_coverage(total, inputs, k)

    # Coverage is turned back into the number of tests that would give it, which is roughly Poisson. One test fills
    # several balls at once, and the anchors are a sample too: both widen the variance.
    implied_tests = sizes * (np.maximum(1 - observed / sizes, 1e-12) ** (-1 / k) - 1)
    dispersion = 2 * (1 + inputs / total)
    poisson_means = sizes * inputs / total / dispersion
    p_values = torch.igammac(torch.from_numpy(implied_tests / dispersion + 1), torch.from_numpy(poisson_means)).numpy()
    significance_levels = FALSE_ALARM_RATE * sizes / sizes.sum()  # The groups share the risk by size.
    scores = np.where(p_values < significance_levels, GAP_THRESHOLD * expected - observed, 0).clip(min=0)
    detectable_sizes = sizes[np.exp(-poisson_means) < significance_levels]

    shortfalls = expected - observed
    gaps = sorted(_select_disjoint_groups(scores, parents), key=lambda node: -shortfalls[node])
    in_gap = np.zeros(total, bool)
    for node in gaps:
        in_gap[starts[node] : stops[node]] = True
    leaves = np.setdiff1d(np.arange(len(sizes)), parents)
    thin = [node for node in leaves if not in_gap[starts[node]] and observed[node] < math.floor(expected[node])]
    thin.sort(key=lambda node: -shortfalls[node])

    def describe(node: int) -> dict[str, Any]:
        # Sorting restores the sampling order, in which the anchors that have a thumbnail come first.
        members = np.sort(order[starts[node] : stops[node]])
        uncovered = members[~covered[members]]
        return {
            "anchors": int(sizes[node]),
            "covered": int(observed[node]),
            "expected": float(expected[node]),
            "classes": _list_commonest_classes(anchors["classes"], uncovered) if "classes" in anchors else [],
            "inputs": anchors["indices"][uncovered[:MAX_LISTED_INPUTS]].tolist(),
        }

    return {
        "gap_count": len(gaps),
        "gaps": [describe(node) for node in gaps[:MAX_LISTED_GAPS]],
        "thin": [describe(node) for node in thin[:MAX_LISTED_THIN_GROUPS]],
        "smallest_detectable": min(detectable_sizes.tolist(), default=None),
    }


def _group_by_class(classes: Tensor) -> list[Tensor]:
    """Return the anchors of each root of the tree. Each large class is a root, and the small ones share one."""
    min_size = max(MIN_GROUP_SIZE, len(classes) / MAX_ROOTS)
    class_rows = [rows for _, rows in rows_by_class(classes)]
    roots = [rows for rows in class_rows if len(rows) >= min_size]
    small_classes = [rows for rows in class_rows if len(rows) < min_size]
    if small_classes:
        roots.append(torch.cat(small_classes))
    return roots


def _bisect(points: np.ndarray) -> tuple[np.ndarray, int]:
    """Order the points along their direction of largest variance, and return the order and where to cut it."""
    centred = points - points.mean(0)
    # einsum starts no threads, which would go on spinning beside torch's.
    farthest = centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    projections = np.einsum("ij,j", centred, farthest)
    for _ in range(POWER_ITERATIONS):
        direction = np.einsum("ij,i", centred, projections)
        projections = np.einsum("ij,j", centred, direction / max(np.abs(direction).max(), 1e-30))

    # The best cut has the largest variance between its two sides.
    order = projections.argsort(kind="stable")
    left_sizes = np.arange(1, len(points))
    left_sums = projections[order].cumsum(dtype=np.float64)[:-1]
    variance_between = left_sums**2 / (left_sizes * (len(points) - left_sizes))
    min_side = max(MIN_GROUP_SIZE, len(points) // 10)  # This also keeps the tree shallow.
    return order, min_side + int(variance_between[min_side - 1 : len(points) - min_side].argmax())


def _select_disjoint_groups(scores: np.ndarray, parents: np.ndarray) -> list[int]:
    """Select groups with a positive score, none inside another. A group wins unless its parts score clearly more."""
    # The extra last entry is index -1, which collects the selections of the roots.
    selected_below: list[list[int]] = [[] for _ in range(len(scores) + 1)]
    for node in reversed(range(len(scores))):
        parts = selected_below[node]
        if scores[node] > 0 and scores[node] * SPLIT_FACTOR >= scores[parts].sum():
            selected_below[parents[node]].append(node)
        else:
            selected_below[parents[node]].extend(parts)
    return selected_below[-1]


def _list_commonest_classes(classes: np.ndarray, rows: np.ndarray) -> list[dict[str, int]]:
    """List the commonest classes of the anchors in `rows`, each with its number of anchors there and overall."""
    class_sizes = np.bincount(classes)
    counts = np.bincount(classes[rows])
    commonest = np.argsort(-counts, kind="stable")[:MAX_LISTED_CLASSES]
    return [
        {"class": int(label), "anchors": int(counts[label]), "of": int(class_sizes[label])}
        for label in commonest
        if counts[label]
    ]
