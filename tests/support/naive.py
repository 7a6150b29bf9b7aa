"""Every criterion once more, from its definition, in loops and float64."""

import math

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import gaussian_kde


def nc(layers, threshold=0.75, scaled=True):
    covered = set()
    for name, rows in layers.items():
        for row in rows:
            if scaled and row.max() == row.min():
                continue
            values = (row - row.min()) / (row.max() - row.min()) if scaled else row
            covered |= {(name, j) for j, v in enumerate(values) if v > threshold}
    return len(covered)


def kmnc(layers, reference, k):
    hit = set()
    for name, rows in layers.items():
        for j, column in enumerate(rows.T):
            lo, hi = reference[name][:, j].min(), reference[name][:, j].max()
            for v in column[(column >= lo) & (column <= hi)]:
                hit.add((name, j, 1 if lo == hi else min(k, max(1, math.ceil(k * (v - lo) / (hi - lo))))))
    return len(hit)


def corners(layers, reference, sigma):
    """How many neurons were seen below, and above."""
    below = above = 0
    for name, rows in layers.items():
        known = reference[name]
        below += (rows.min(0) < known.min(0) - sigma * known.std(0)).sum()
        above += (rows.max(0) > known.max(0) + sigma * known.std(0)).sum()
    return below, above


def top(row, k):
    return frozenset(sorted(range(len(row)), key=lambda j: (-row[j], j))[:k])


def tknc(layers, k):
    return sum(len(set().union(*(top(row, k) for row in rows))) for rows in layers.values())


def tknp(layers, k):
    return len({tuple(top(row, k) for row in rows) for rows in zip(*layers.values(), strict=True)})


def cc(layers, radius):
    count = 0
    for rows in layers.values():
        centres = []
        for row in rows:
            if all(np.linalg.norm(row - centre) > radius for centre in centres):
                centres.append(row)
        count += len(centres)
    return count


def nlc_term(rows):
    return np.abs(np.atleast_2d(np.cov(np.array(rows).T, bias=True))).mean() if len(rows) > 1 else 0.0


def nlc(layers):
    return sum(map(nlc_term, layers.values()))


def greedy_rows(rows, step, kept=()):
    kept = list(kept)
    for start in range(0, len(rows), step):
        group = list(rows[start : start + step])
        if nlc_term(kept + group) > nlc_term(kept):
            kept += group
    return kept


def lsa(trace, known):
    return -gaussian_kde(known.T).logpdf(trace)[0]


def mdsa(trace, known):
    step = trace - known.mean(0)
    return math.sqrt(step @ np.linalg.solve(np.atleast_2d(np.cov(known.T, bias=True)), step))


def dsa(trace, known, others):
    distances = cdist([trace], known)[0]
    return distances.min() / cdist([known[distances.argmin()]], others).min()


def region(tests, anchors, k):
    radii = np.sort(cdist(anchors, anchors), axis=1)[:, k]
    return int((cdist(anchors, tests).min(1) <= radii).sum())
