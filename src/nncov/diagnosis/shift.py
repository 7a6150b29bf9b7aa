"""Test whether new data differs from the test suite, and in which views."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import mannwhitneyu

from nncov.diagnosis.groups import ALPHA, Group, Inputs, join_inputs
from nncov.diagnosis.rule import Mask
from nncov.diagnosis.whitening import Floats, Whitener
from nncov.runs.features import FeatureLayout

MIN_SIDE = 10  # Distinct inputs on each side, below which no test is made.

_MAX_SIDE = 3000
_COMPONENTS = 96


@dataclass(frozen=True)
class ViewShift:
    """How one view tells new data from the suite.

    Attributes:
        p: The p-value, corrected for all tests that were made.
        auroc: How well the better of its two tests separates them, from 0.5 (not at all) to 1.
    """

    p: float
    auroc: float


@dataclass(frozen=True)
class DataShift:
    """The corrected p-value of any difference, and the result of each view; no views if there were too few inputs."""

    p: float
    views: dict[str, ViewShift]

    @property
    def differs(self) -> bool:
        """Whether new data differs from the suite."""
        return self.p <= ALPHA


def detect_shift(
    suite: Inputs, new: Inputs, layout: FeatureLayout, gaps: Sequence[Group] = (), seed: int = 0
) -> DataShift:
    """Test whether two data sets come from one source.

    Each view has two rank tests. One is of a linear discriminant, fitted on one half and scored on the other. The
    other is of the distance from the centre, which notices a change of spread.

    Args:
        suite: The test inputs.
        new: The new inputs.
        layout: The layout of the features of both.
        gaps: The result of `find_gaps` for them. A small gap hardly moves a rank test, so it counts as a third test.
        seed: The seed of the split.

    Returns:
        A result that, for data from one source, says `differs` with a chance of at most `ALPHA`.

    Example:
        >>> detect_shift(suite, new, layout, find_gaps(suite, new, layout)).differs  # doctest: +SKIP
    """
    features, split = join_inputs(suite, new, seed)
    sides = [np.flatnonzero(split.is_target == is_new)[:_MAX_SIDE] for is_new in (False, True)]
    views = {}
    if min(map(len, sides)) >= MIN_SIDE:
        sample = np.sort(np.concatenate(sides))
        # The views share one half of `ALPHA`, and the gaps have the other.
        correction = 2 * len(layout.views)
        for name, columns in layout.views.items():
            points = Whitener(features[split.rows[sample], columns]).whiten(slice(None), _COMPONENTS)
            p, auroc = _test_view(points, split.is_target[sample], split.is_held_out[sample])
            views[name] = ViewShift(min(correction * p, 1.0), auroc)
    p_values = [view.p for view in views.values()] + [2 * gap.p for gap in gaps]
    return DataShift(min(p_values, default=1.0), views)


def _test_view(points: Floats, is_new: Mask, is_held_out: Mask) -> tuple[float, float]:
    """Return the p-value of the better of a view's two tests, corrected for there being two, and its AUROC."""
    known = is_new[~is_held_out]
    direction = (known - known.sum() / max(len(known), 1)) @ points[~is_held_out]
    location = _compare_ranks(points[is_held_out] @ direction, is_new[is_held_out], "greater")
    spread = _compare_ranks(np.linalg.norm(points, axis=1), is_new, "two-sided")
    p, auroc = min(location, spread)
    return 2 * p, auroc


def _compare_ranks(scores: Floats, is_new: Mask, alternative: str) -> tuple[float, float]:
    """Return the p-value of a Mann-Whitney test, and the AUROC in the direction of the difference."""
    pairs = int(is_new.sum()) * int((~is_new).sum())
    if not pairs or np.ptp(scores) == 0:
        return 1.0, 0.5
    result = mannwhitneyu(scores[is_new], scores[~is_new], alternative=alternative)
    auroc = float(result.statistic) / pairs
    return float(result.pvalue), max(auroc, 1 - auroc)
