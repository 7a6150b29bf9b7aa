"""Groups of neighbouring anchors that a suite covers far less than chance explains.

A small suite leaves most balls empty wherever it lies, so groups cannot be read off the empty balls.
They are fixed beforehand, as a tree over the anchors, and each is then compared with what a sample of
the reference as large as the suite would cover of it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.special import gammaincc
from torch import Tensor

from nncov.criteria.densities import rows_by_class

SMALLEST_GROUP = 12
MOST_ROOTS = 50
FALSE_ALARM = 0.05
LARGE = 0.5
"""A gap has less than this part of its expected coverage."""
SPLIT_GAIN = 1.15
LISTED_GAPS, LISTED_THIN, LISTED_INPUTS = 20, 3, 40


def group_tree(traces: Tensor, classes: Tensor) -> dict[str, Tensor]:
    """Groups as slices `start:stop` of `order`. Large classes are roots; the rest share one."""
    points, classes = traces.detach().float().cpu(), classes.cpu()
    points = points / points.abs().max().clamp(min=1e-30)
    members = [rows for _, rows in rows_by_class(classes)]
    least = max(SMALLEST_GROUP, len(points) / MOST_ROOTS)
    small = [rows for rows in members if len(rows) < least]
    roots = [rows for rows in members if len(rows) >= least] + ([torch.cat(small)] if small else [])
    order, nodes, start = torch.cat(roots), [], 0
    for rows in roots:
        nodes.append((start, start + len(rows), -1))
        start += len(rows)
    # Most groups are small, and NumPy's calls cost less than torch's.
    array, places = points.numpy(), order.numpy()
    for number, (start, stop, _) in enumerate(nodes):  # The list grows as it is walked.
        if stop - start >= 2 * SMALLEST_GROUP:
            within, cut = _bisect(array[places[start:stop]])
            places[start:stop] = places[start:stop][within]
            nodes += [(start, start + cut, number), (start + cut, stop, number)]
    return {"order": order, "nodes": torch.tensor(nodes, device="cpu")}


def _bisect(points: np.ndarray) -> tuple[np.ndarray, int]:
    """An order of the points along the line between two means, and where to cut it."""
    centred = points - points.mean(0)
    # einsum starts no threads, which would go on spinning beside torch's.
    along = np.einsum("ij,j", centred, centred[np.einsum("ij,ij->i", centred, centred).argmax()])
    for _ in range(3):
        direction = np.einsum("ij,i", centred, along)
        along = np.einsum("ij,j", centred, direction / max(np.abs(direction).max(), 1e-30))
    order, sizes = along.argsort(kind="stable"), np.arange(1, len(points))
    between = along[order].cumsum(dtype=np.float64)[:-1] ** 2 / (sizes * (len(points) - sizes))
    margin = max(SMALLEST_GROUP, len(points) // 10)  # Also keeps the tree shallow.
    return order, margin + int(between[margin - 1 : len(points) - margin].argmax())


def find_gaps(anchors: Mapping[str, np.ndarray], covered: np.ndarray, inputs: int, k: int) -> dict[str, Any]:
    """`gaps`, by falling shortfall; and `thin`, the worst small groups elsewhere, which may be chance."""
    order, (starts, stops, parents) = anchors["order"], anchors["nodes"].T
    total, sizes = len(covered), stops - starts
    running = np.concatenate([[0], covered[order].cumsum()])
    hit = running[stops] - running[starts]
    expected = sizes * (1 - (total / (total + inputs)) ** k)
    # Coverage is turned back into the number of tests that would give it, which is roughly Poisson. One
    # test fills several balls at once, and the anchors are a sample too: both widen the spread.
    implied = sizes * (np.maximum(1 - hit / sizes, 1e-12) ** (-1 / k) - 1)
    spread = 2 * (1 + inputs / total)
    chance = gammaincc(implied / spread + 1, sizes * inputs / total / spread)
    allowed = FALSE_ALARM * sizes / sizes.sum()  # The risk is shared out among all groups by size.
    score = np.where(chance < allowed, LARGE * expected - hit, 0).clip(min=0)

    chosen: list[list[int]] = [[] for _ in range(len(sizes) + 1)]  # The last entry is the roots' parent.
    for node in reversed(range(len(sizes))):
        whole = score[node] > 0 and score[node] * SPLIT_GAIN >= score[chosen[node]].sum()
        chosen[parents[node]] += [node] if whole else chosen[node]
    gaps = sorted(chosen[-1], key=lambda node: hit[node] - expected[node])
    in_gap = np.zeros(total, bool)
    for node in gaps:
        in_gap[starts[node] : stops[node]] = True
    leaves = [node for node in np.setdiff1d(np.arange(len(sizes)), parents) if not in_gap[starts[node]]]
    thin = sorted(
        (node for node in leaves if hit[node] < math.floor(expected[node])), key=lambda n: hit[n] - expected[n]
    )

    class_sizes = np.bincount(anchors.get("classes", np.zeros(0, int)))

    def described(node: int) -> dict[str, Any]:
        # Anchors are in sampling order, and the first ones are those with a thumbnail.
        empty = np.sort(order[starts[node] : stops[node]])
        empty = empty[~covered[empty]]
        counts = np.bincount(anchors["classes"][empty]) if len(class_sizes) else class_sizes
        commonest = np.argsort(-counts, kind="stable")[:5]
        return {
            "anchors": int(sizes[node]),
            "covered": int(hit[node]),
            "expected": float(expected[node]),
            "classes": [
                {"class": int(c), "anchors": int(counts[c]), "of": int(class_sizes[c])} for c in commonest if counts[c]
            ],
            "inputs": anchors["indices"][empty[:LISTED_INPUTS]].tolist(),
        }

    return {
        "gap_count": len(gaps),
        "gaps": [described(node) for node in gaps[:LISTED_GAPS]],
        "thin": [described(node) for node in thin[:LISTED_THIN]],
        # The smallest group that would have stood out if it had no test at all.
        "smallest_detectable": min(sizes[np.exp(-sizes * inputs / total / spread) < allowed].tolist(), default=None),
    }
