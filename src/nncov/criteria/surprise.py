"""Surprise coverage: the share of equal buckets of a surprise value that inputs fall into."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.densities import Densities, held_out_scores, rows_by_class
from nncov.criteria.dsa import DistanceSurprise
from nncov.criteria.hits import Hits
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import to_float64
from nncov.errors import CannotFit, NncovError, UsageError, format_count

Scorer = Callable[[Tensor, Tensor], Tensor]

HOLD_OUT_EVERY = 5
MAX_HELD_OUT = 2000
FEW_HELD_OUT = 20


class SurpriseCoverage(ShareCriterion):
    """`buckets` equal half-open buckets on [lower, upper). Values outside are counted, and hit none."""

    needs_reference = True
    score_name: ClassVar[str]
    floor: ClassVar[float] = -math.inf

    def __init__(self, buckets: int = 1000, lower: float | None = None, upper: float | None = None) -> None:
        super().__init__()
        self.buckets, self.lower, self.upper = buckets, lower, upper
        self._check("buckets", 1, 10_000_000)
        if lower is not None and upper is not None and not lower < upper:
            raise UsageError(f"{self.name}: lower ({lower}) must be less than upper ({upper}).")
        self._bounds: list[float] = []
        self._layer = ""
        self._notes: list[str] = []
        self._missed = {"below": 0, "above": 0, "undefined": 0}

    @abstractmethod
    def scorer(self, reference: Reference) -> Scorer:
        """The function from traces and their classes to surprise values, NaN where undefined."""

    def held_out_values(self, reference: Reference) -> Tensor:
        raise NotImplementedError

    def fit(self, reference: Reference) -> None:
        self._score = self.scorer(reference)
        self._layer = reference.trace_layer
        self._counter(self._layer, self.buckets, reference.classes.device)
        if reference.traced > len(reference.classes):
            self._notes.append(f"Fitted on a sample of {len(reference.classes):,} of {reference.traced:,} traces.")
        lower, upper = self.lower, self.upper
        if lower is None or upper is None:
            low, high = self._derive_bounds(self.held_out_values(reference))
            lower, upper = low if lower is None else lower, high if upper is None else upper
        if not lower < upper:
            raise CannotFit(f"lower ({lower}) is not below upper ({upper}); give both")
        self._bounds = [lower, upper]

    def values(self, batch: Activations) -> Tensor:
        trace = batch.trace
        if trace is None:
            return to_float64(torch.full((len(batch),), torch.nan, device=batch.device))
        return batch.memo(self._score, lambda: self._score(trace, batch.predicted))

    def scores(self, batch: Activations) -> Mapping[str, Tensor]:
        return {self.score_name: self.values(batch)}

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        values, (lower, upper) = self.values(batch), self._bounds
        bucket = ((values - lower) * self.buckets / (upper - lower)).floor().clamp(max=self.buckets - 1)
        bucket = torch.where((values >= lower) & (values < upper), bucket, -1)
        yield self._layer, Hits.at(bucket.long()[:, None], self.buckets)

    def _update(self, batch: Activations) -> None:
        super()._update(batch)
        values, (lower, upper) = self.values(batch), self._bounds
        for key, mask in {
            "below": values < lower,
            "above": values >= upper,
            "undefined": values.isnan(),
        }.items():
            self._missed[key] += int(mask.sum())

    def _merge(self, other: Any) -> None:
        if other._bounds != self._bounds:
            raise NncovError(
                f"Cannot merge {self.label}: the bounds differ ({self._bounds} and {other._bounds}). "
                "Measure the parts with one --profile, or give lower and upper."
            )
        super()._merge(other)
        self._missed = {key: count + other._missed[key] for key, count in self._missed.items()}

    def result(self) -> Result:
        result, (lower, upper) = super().result(), self._bounds
        below, above, undefined = (self._missed[key] for key in ("below", "above", "undefined"))
        notes = list(self._notes)
        if below or above:
            notes.append(f"Outside [{lower:g}, {upper:g}): {below:,} below, {above:,} above.")
        warning = f"Undefined for {format_count(undefined, 'input')}: no comparable reference trace of the same class."
        return replace(
            result,
            params={**self.params, "lower": lower, "upper": upper},
            details={**result.details, **self._missed},
            notes=tuple(notes),
            warnings=(warning,) if undefined else (),
        )

    def state(self) -> dict[str, Any]:
        return {**super().state(), "bounds": self._bounds, "notes": self._notes, "missed": self._missed}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._bounds, self._notes, self._missed = (
            list(state["bounds"]),
            list(state["notes"]),
            dict(state["missed"]),
        )

    def _derive_bounds(self, values: Tensor) -> tuple[float, float]:
        """Room above the held-out values, since tests are more surprising than training data."""
        if len(values) < FEW_HELD_OUT:
            self._notes.append(f"The default bounds rest on only {format_count(len(values), 'held-out trace')}.")
        low, high = float(values.min()), float(values.quantile(0.99))
        span = high - low if high - low > 1e-6 * abs(high) else max(1.0, abs(high))
        # Round outwards, so that the last bits of the reference do not show in the bounds.
        digits = 1 - math.floor(math.log10(span))
        lower = round(math.floor((low - span / 10) * 10.0**digits) / 10.0**digits, digits)
        upper = round(math.ceil((high + span) * 10.0**digits) / 10.0**digits, digits)
        return max(self.floor, lower), upper


class DensityCoverage(SurpriseCoverage):
    def scorer(self, reference: Reference) -> Scorer:
        densities = reference.cached("densities", lambda: Densities(reference.require_traces(), reference.classes))
        self._notes = densities.notes()
        score: Scorer = getattr(densities, self.score_name)
        return score

    def held_out_values(self, reference: Reference) -> Tensor:
        traces, classes = reference.require_traces(), reference.classes
        # Starting at each class's second trace leaves every class something to be fitted on.
        held = torch.cat([rows[1::HOLD_OUT_EVERY] for _, rows in rows_by_class(classes)]).sort().values
        held = held[:MAX_HELD_OUT]
        if not len(held):
            raise CannotFit("no class has two reference inputs to derive bounds from; give lower and upper")
        return reference.cached("held-out scores", lambda: held_out_scores(traces, classes, held))[self.score_name]


@register
class LikelihoodCoverage(DensityCoverage):
    """Buckets of LSA: minus the log of a Gaussian kernel density of the class's reference traces."""

    name = "lsc"
    score_name = "lsa"
    title = "Likelihood surprise coverage"
    means = "Levels of unlikeliness, under the training traces of the class, that inputs span."
    caveat = "It depends on the bucket bounds, and one number stands for a whole input."


@register
class DistanceCoverage(SurpriseCoverage):
    """Buckets of DSA: the distance to the class's nearest reference, over that one's to another class."""

    name = "dsc"
    score_name = "dsa"
    title = "Distance surprise coverage"
    means = "Levels of closeness to a class boundary that inputs span."
    caveat = "It does not say which boundaries were approached."

    def __init__(self, buckets: int = 1000, lower: float = 0.0, upper: float = 2.0) -> None:
        super().__init__(buckets, lower, upper)

    def scorer(self, reference: Reference) -> Scorer:
        traces = reference.require_traces()
        if not reference.has_classes:
            raise CannotFit("it needs a classifier, and this model has no classes")
        if len(reference.classes.unique()) < 2:
            raise CannotFit("the model puts all reference inputs in one class; it needs two")
        return reference.cached("dsa", lambda: DistanceSurprise(traces, reference.classes))


@register
class MahalanobisCoverage(DensityCoverage):
    """Buckets of MDSA: the Mahalanobis distance (not squared) to the class's mean trace."""

    name = "mdsc"
    score_name = "mdsa"
    floor = 0.0
    title = "Mahalanobis surprise coverage"
    means = "Distances from the centre of the class that inputs span."
    caveat = "It depends on the bucket bounds, and takes each class to be one Gaussian cloud."
