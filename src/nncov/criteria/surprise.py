"""Surprise coverage: the share of equal buckets of a surprise value that the inputs fall into.

A surprise value compares an input's trace with the reference traces of its predicted class.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.hits import Hits
from nncov.criteria.numerics.densities import ClassDensities, rows_by_class, score_held_out
from nncov.criteria.numerics.neighbours import DistanceSurprise
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import to_float64
from nncov.errors import CannotFit, NncovError, ResultWarning, UsageError, format_count, option

SurpriseFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps traces and their classes to surprise values, which are NaN where they are undefined."""

# In a profile of format 1, the default bounds come from every fifth reference trace of each class.
HOLD_OUT_EVERY = 5
MAX_HELD_OUT = 2000
# With fewer held-out traces than this, the result has a note.
FEW_HELD_OUT = 20
# A suite of at least this many inputs shows whether the default bounds suit it.
MIN_INPUTS_TO_JUDGE_BOUNDS = 20


class SurpriseCoverage(ShareCriterion):
    """The base class of criteria with `buckets` equal half-open buckets on [lower, upper).

    Values outside the bounds are counted, and hit no bucket.

    Attributes:
        score_name: The name under which a run keeps each input's surprise.
        min_surprise: The smallest value that the surprise can take.
    """

    needs_reference = True
    score_name: ClassVar[str]
    min_surprise: ClassVar[float] = -math.inf

    def __init__(self, buckets: int = 1000, lower: float | None = None, upper: float | None = None) -> None:
        super().__init__()
        self.buckets = buckets
        self.lower = lower
        self.upper = upper
        self._check("buckets", 1, 10_000_000)
        if lower is not None and upper is not None and not lower < upper:
            raise UsageError(f"{self.name}: lower ({lower}) must be less than upper ({upper}).")
        self._bounds: list[float] = []
        self._bounds_are_uncertain = False  # They were derived from few references for the trace's width.
        self._trace_layer = ""
        self._notes: list[str] = []
        self._missed = {"below": 0, "above": 0, "undefined": 0}

    @abstractmethod
    def _fit_surprise(self, reference: Reference) -> SurpriseFunction:
        """Fit the function that computes the surprise."""

    def _score_held_out(self, reference: Reference) -> Tensor:
        """Return the surprise of some reference traces against the others. It is needed to derive a bound."""
        raise NotImplementedError

    def fit(self, reference: Reference) -> None:
        self._surprise_function = self._fit_surprise(reference)
        self._trace_layer = reference.trace_layer
        self._ensure_counts(self._trace_layer, self.buckets, reference.classes.device)
        if reference.traced > len(reference.classes):
            self._notes.append(f"Fitted on a sample of {len(reference.classes):,} of {reference.traced:,} traces.")

        lower = self.lower
        upper = self.upper
        if lower is None or upper is None:
            default_lower, default_upper = self._derive_bounds(self._score_held_out(reference))
            if lower is None:
                lower = default_lower
            if upper is None:
                upper = default_upper
        if not lower < upper:
            raise CannotFit(f"lower ({lower}) is not below upper ({upper}); give both")
        self._bounds = [lower, upper]

    def scores(self, batch: Activations) -> Mapping[str, Tensor]:
        return {self.score_name: self._compute_surprise(batch)}

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        surprise = self._compute_surprise(batch)
        lower, upper = self._bounds
        buckets = ((surprise - lower) * self.buckets / (upper - lower)).floor().clamp(max=self.buckets - 1)
        buckets = torch.where((surprise >= lower) & (surprise < upper), buckets, -1)
        yield self._trace_layer, Hits.at(buckets.long()[:, None], self.buckets)

    def result(self) -> Result:
        result = super().result()
        lower, upper = self._bounds
        below = self._missed["below"]
        above = self._missed["above"]
        notes = list(self._notes)
        if below or above:
            notes.append(f"Outside [{lower:g}, {upper:g}): {below:,} below, {above:,} above.")
        warnings = []
        if self._missed["undefined"]:
            inputs = format_count(self._missed["undefined"], "input")
            message = f"Undefined for {inputs}: no comparable reference trace of the same class."
            warnings.append(ResultWarning("surprise-undefined", message))
        if self._bounds_are_unusable(result):
            message = (
                f"The default bounds do not suit these inputs: {below + above:,} of {self.inputs:,} fall outside them, "
                f"and the others hit {format_count(result.covered or 0, 'bucket')}. There are few references for so "
                f"wide a trace. Add some, choose a narrower layer with {option('trace')}, or give lower and upper."
            )
            warnings.append(ResultWarning("surprise-bounds-unusable", message))
        return replace(
            result,
            params={**self.params, "lower": lower, "upper": upper},
            details={**result.details, **self._missed},
            notes=tuple(notes),
            warnings=tuple(warnings),
        )

    def state(self) -> dict[str, Any]:
        return {
            **super().state(),
            "bounds": self._bounds,
            "bounds_are_uncertain": self._bounds_are_uncertain,
            "notes": self._notes,
            "missed": self._missed,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._bounds = list(state["bounds"])
        self._bounds_are_uncertain = state.get("bounds_are_uncertain", False)
        self._notes = list(state["notes"])
        self._missed = dict(state["missed"])

    def _update(self, batch: Activations) -> None:
        super()._update(batch)
        surprise = self._compute_surprise(batch)
        lower, upper = self._bounds
        self._missed["below"] += int((surprise < lower).sum())
        self._missed["above"] += int((surprise >= upper).sum())
        self._missed["undefined"] += int(surprise.isnan().sum())

    def _merge(self, other: Any) -> None:
        if other._bounds != self._bounds:
            raise NncovError(
                f"Cannot merge {self.label}: the bounds differ ({self._bounds} and {other._bounds}). "
                f"Measure the parts with the same {option('profile')}, or give lower and upper."
            )
        super()._merge(other)
        self._missed = {key: count + other._missed[key] for key, count in self._missed.items()}

    def _bounds_are_unusable(self, result: Result) -> bool:
        """Tell whether uncertain bounds leave most inputs outside, or crowd them into a few buckets."""
        if not self._bounds_are_uncertain or self.inputs < MIN_INPUTS_TO_JUDGE_BOUNDS:
            return False
        outside = self._missed["below"] + self._missed["above"]
        return outside > self.inputs / 2 or (result.covered or 0) < min(self.inputs, self.buckets) / 10

    def _compute_surprise(self, batch: Activations) -> Tensor:
        """Return each input's surprise, which is computed once for each batch."""
        trace = batch.trace
        if trace is None:
            return to_float64(torch.full((len(batch),), torch.nan, device=batch.device))
        return batch.memo(self._surprise_function, lambda: self._surprise_function(trace, batch.predicted))

    def _derive_bounds(self, held_out: Tensor) -> tuple[float, float]:
        """Choose bounds with room above the held-out values, since tests are more surprising than training data."""
        if len(held_out) < FEW_HELD_OUT:
            self._notes.append(f"The default bounds rest on only {format_count(len(held_out), 'held-out trace')}.")
        low = float(held_out.min())
        high = float(held_out.quantile(0.99))
        span = high - low
        if not span > 1e-6 * abs(high):
            span = max(1.0, abs(high))
        # Round outwards, so that the last bits of the reference do not show in the bounds.
        digits = 1 - math.floor(math.log10(span))
        lower = round(math.floor((low - span / 10) * 10.0**digits) / 10.0**digits, digits)
        upper = round(math.ceil((high + span) * 10.0**digits) / 10.0**digits, digits)
        return max(self.min_surprise, lower), upper


class DensityCoverage(SurpriseCoverage):
    """The base class of `lsc` and `mdsc`, which share one fit of each class's density."""

    def _fit_densities(self, reference: Reference) -> ClassDensities:
        densities = _cached_densities(reference)
        self._notes = densities.notes()
        return densities

    def _score_held_out(self, reference: Reference) -> Tensor:
        if len(reference.classes.unique()) == len(reference.classes):
            raise CannotFit("no class has two reference inputs to derive bounds from; give lower and upper")
        densities = _cached_densities(reference)
        self._bounds_are_uncertain = densities.has_few_references()
        if reference.leave_one_out:
            scores = reference.cached("held-out scores", lambda: densities.score_left_out(MAX_HELD_OUT))
        else:
            scores = reference.cached("held-out scores", lambda: _score_every_fifth(reference))
        return scores[self.score_name]


def _cached_densities(reference: Reference) -> ClassDensities:
    return reference.cached("densities", lambda: ClassDensities(reference.require_traces(), reference.classes))


def _score_every_fifth(reference: Reference) -> dict[str, Tensor]:
    """Return the surprise of every fifth trace of each class against the others."""
    # Starting at each class's second trace leaves every class something to be fitted on.
    held_out = torch.cat([rows[1::HOLD_OUT_EVERY] for _, rows in rows_by_class(reference.classes)])
    return score_held_out(reference.require_traces(), reference.classes, held_out.sort().values[:MAX_HELD_OUT])


@register
class LikelihoodCoverage(DensityCoverage):
    """Likelihood-based surprise coverage (`lsc`) is the share of the buckets of LSA that the inputs fall into.

    It is from Kim et al., "Guiding Deep Learning System Testing Using Surprise Adequacy", ICSE 2019.

        LSA(t) = -log of a Gaussian kernel density of the reference traces of t's class, at the trace t

    For n traces of d features, the kernel's covariance is n^(-2 / (d + 4)) times that of the class.

    Args:
        buckets: The number of equal buckets on [lower, upper).
        lower: The lower bound. By default it is derived from held-out reference traces.
        upper: The upper bound. By default it is derived likewise.

    Example:
        >>> train = Activations({}, trace=torch.linspace(-1, 1, 50)[:, None])
        >>> criterion = LikelihoodCoverage(buckets=10, lower=0, upper=100)
        >>> criterion.fit(Reference.from_activations(train))
        >>> criterion.update(Activations({}, trace=torch.tensor([[0.0], [0.1], [3.0]])))  # Two typical, one not.
        >>> criterion.value()
        0.2
    """

    name = "lsc"
    score_name = "lsa"
    title = "Likelihood surprise coverage"
    means = "Levels of unlikeliness, under the training traces of the class, that inputs span."
    caveat = "It depends on the bucket bounds, and one number stands for a whole input."

    def _fit_surprise(self, reference: Reference) -> SurpriseFunction:
        return self._fit_densities(reference).lsa


@register
class DistanceCoverage(SurpriseCoverage):
    """Distance-based surprise coverage (`dsc`) is the share of the buckets of DSA that the inputs fall into.

    It is from Kim et al., "Guiding Deep Learning System Testing Using Surprise Adequacy", ICSE 2019.

        DSA(t) = dist(t, r) / dist(r, r')

    r is the reference trace of the same class that is nearest to the trace t, and r' is the reference trace of another
    class that is nearest to r. So it needs a classifier.

    Args:
        buckets: The number of equal buckets on [lower, upper).
        lower: The lower bound.
        upper: The upper bound.

    Example:
        >>> train = Activations({}, trace=torch.tensor([[0.0], [4.0]]), outputs=torch.eye(2))
        >>> test = Activations({}, trace=torch.tensor([[1.0], [7.0]]), outputs=torch.eye(2))
        >>> criterion = DistanceCoverage(buckets=4)
        >>> criterion.fit(Reference.from_activations(train))
        >>> criterion.scores(test)["dsa"].tolist()
        [0.25, 0.75]
        >>> criterion.update(test)
        >>> criterion.value()
        0.5
    """

    name = "dsc"
    score_name = "dsa"
    title = "Distance surprise coverage"
    means = "Levels of closeness to a class boundary that inputs span."
    caveat = "It does not say which boundaries were approached."

    def __init__(self, buckets: int = 1000, lower: float = 0.0, upper: float = 2.0) -> None:
        super().__init__(buckets, lower, upper)

    def _fit_surprise(self, reference: Reference) -> SurpriseFunction:
        traces = reference.require_traces()
        if not reference.has_classes:
            raise CannotFit("it needs a classifier, and this model has no classes")
        if len(reference.classes.unique()) < 2:
            raise CannotFit("the model puts all reference inputs in one class; it needs two")
        return reference.cached("dsa", lambda: DistanceSurprise(traces, reference.classes))


@register
class MahalanobisCoverage(DensityCoverage):
    """Mahalanobis surprise coverage (`mdsc`) is the share of the buckets of MDSA that the inputs fall into.

    It is from Kim et al., "Reducing DNN Labelling Cost using Surprise Adequacy: An Industrial Case Study for
    Autonomous Driving", ESEC/FSE 2020.

        MDSA(t) = sqrt((t - m)^T S^-1 (t - m))

    m and S are the mean and the covariance (divisor n) of the reference traces of the same class as the trace t.

    Args:
        buckets: The number of equal buckets on [lower, upper).
        lower: The lower bound. By default it is derived from held-out reference traces.
        upper: The upper bound. By default it is derived likewise.

    Example:
        >>> train = Activations({}, trace=torch.tensor([[-2.0], [2.0]] * 5))  # The mean is 0 and the variance 4.
        >>> criterion = MahalanobisCoverage(buckets=4, lower=0, upper=4)
        >>> criterion.fit(Reference.from_activations(train))
        >>> criterion.update(Activations({}, trace=torch.tensor([[1.0], [3.0], [-5.0]])))  # MDSA: 0.5, 1.5 and 2.5.
        >>> criterion.value()
        0.75
    """

    name = "mdsc"
    score_name = "mdsa"
    min_surprise = 0.0
    title = "Mahalanobis surprise coverage"
    means = "Distances from the centre of the class that inputs span."
    caveat = "It depends on the bucket bounds, and takes each class to be one Gaussian cloud."

    def _fit_surprise(self, reference: Reference) -> SurpriseFunction:
        return self._fit_densities(reference).mdsa
