"""How coverage grows with the size of a suite, from how many inputs hit each cell."""

from typing import Any

import numpy as np
from scipy.special import gammaln

POINTS = 16


def growth(hits: np.ndarray, inputs: int, total: int | None) -> dict[str, Any]:
    """Cells that a random part of the suite covers on average, and an estimate for twice the suite.

    `hits[c]` is the number of cells that exactly c inputs hit. The curve is exact and does not depend
    on the order of the inputs. The estimate is Chao's extrapolation from the cells hit once and twice.
    """
    if inputs < 2:
        return {}
    times = np.flatnonzero(hits[1:]) + 1
    cells = hits[times]
    sizes = np.unique(np.round(np.geomspace(1, inputs, POINTS)).astype(np.int64))
    covered = []
    for size in sizes:
        others = np.maximum(inputs - times, size)
        log_missed = gammaln(others + 1) - gammaln(others - size + 1) - gammaln(inputs + 1) + gammaln(inputs - size + 1)
        missed = np.where(inputs - times >= size, np.exp(log_missed), 0)
        covered.append(float((cells * (1 - missed)).sum()))
    once, twice = (float(hits[c]) if c < len(hits) else 0.0 for c in (1, 2))
    unseen = (inputs - 1) / inputs * (once**2 / (2 * twice) if twice else once * (once - 1) / 2)
    if total is not None:
        unseen = min(unseen, total - float(cells.sum()))
    more = unseen * (1 - (1 - once / (inputs * unseen + once)) ** inputs) if unseen > 0 else 0.0
    scale = total or 1
    return {
        "sizes": sizes.tolist(),
        "values": [value / scale for value in covered],
        "doubled": (float(cells.sum()) + more) / scale,
    }
