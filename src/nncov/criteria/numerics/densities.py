"""Fits a density to the reference traces of each class, which gives the surprise values LSA and MDSA."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nncov.data.tensors import to_float64
from nncov.errors import format_count, format_list

# Features with a lower variance are dropped, and of the others those with the highest variance are kept.
MIN_VARIANCE = 1e-5
MAX_FEATURES = 300
MANY_FEATURES = 50
# Smaller classes share a pooled covariance.
MIN_CLASS_SIZE = 10
# A covariance is singular if the features before it explain all but this part of some feature's variance.
SINGULAR_THRESHOLD = 1e-10
# A singular covariance gets this part of its mean variance added to the diagonal.
RIDGE = 1e-2
# A trace with a higher leverage alone spans some direction, so that the covariance without it is singular.
MAX_LEVERAGE = 1 - 1e-6
CHUNK_VALUES = 2**19


def rows_by_class(classes: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each class that occurs, in ascending order, with the indices of its rows."""
    sorted_classes, order = classes.sort(stable=True)
    labels, sizes = sorted_classes.unique_consecutive(return_counts=True)
    return zip(labels.tolist(), order.split(sizes.tolist()), strict=True)


@dataclass(frozen=True, eq=False)
class Whitening:
    """Maps deviations from a mean to coordinates in which their covariance is the identity.

    Args:
        features: The indices of the features that are kept.
        matrix: The matrix that the kept features are multiplied by.
        log_determinant: The logarithm of the covariance's determinant.
        regularised: Whether the covariance was singular.
        degrees_of_freedom: The covariance's divisor.
    """

    features: Tensor
    matrix: Tensor
    log_determinant: float
    regularised: bool
    degrees_of_freedom: int

    @classmethod
    def fit(cls, deviations: Tensor, degrees_of_freedom: int) -> "Whitening":
        """Fit on deviations of shape (traces, features). The covariance has the divisor `degrees_of_freedom`."""
        variance = deviations.square().mean(0)
        by_variance = variance.argsort(descending=True, stable=True)[:MAX_FEATURES]
        features = by_variance[variance[by_variance] >= MIN_VARIANCE].sort().values
        selected = deviations[:, features]
        covariance = selected.T @ selected / max(1, degrees_of_freedom)

        factor, failed = torch.linalg.cholesky_ex(covariance)
        # A squared pivot is the variance that a feature has left, given the features before it.
        has_tiny_pivot = (factor.diagonal() ** 2 < SINGULAR_THRESHOLD * covariance.diagonal()).any()
        singular = bool(failed) or bool(has_tiny_pivot) or len(features) > degrees_of_freedom
        if singular:
            covariance.diagonal().add_(RIDGE * covariance.diagonal().mean())
            factor = torch.linalg.cholesky(covariance)
        identity = torch.eye(len(features), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return cls(features, inverse.T, 2 * float(factor.diagonal().log().sum()), singular, max(1, degrees_of_freedom))

    def transform(self, deviations: Tensor) -> Tensor:
        return deviations[:, self.features] @ self.matrix


@dataclass(frozen=True, eq=False)
class ClassDensity:
    """The distribution of one class's reference traces.

    Args:
        mean: The mean trace.
        whitening: The whitening by the class's covariance, or by the pooled one.
        points: The class's traces, whitened.
        pooled: Whether the class was too small for a covariance of its own.
    """

    mean: Tensor
    whitening: Whitening
    points: Tensor
    pooled: bool

    def mahalanobis(self, traces: Tensor) -> Tensor:
        """Return each trace's Mahalanobis distance to the mean, which is its MDSA."""
        n = len(self.points)
        # A class's whitening has the divisor n - 1, and MDSA is defined with n.
        scale = 1.0 if self.pooled else math.sqrt(n / (n - 1))
        distances: Tensor = self.whitening.transform(traces - self.mean).norm(dim=1) * scale
        return distances

    def negative_log_density(self, traces: Tensor) -> Tensor:
        """Return minus the logarithm of the Gaussian kernel density at each trace, which is its LSA."""
        n, d = self.points.shape
        kernel_variance = n ** (-2 / (d + 4))  # This is Scott's rule.
        normaliser = math.log(n) + (d * math.log(2 * math.pi * kernel_variance) + self.whitening.log_determinant) / 2
        # The exponent is -|q - p|^2 / (2 variance). Its term in |q|^2 is the same for all p, and is added last.
        point_terms = self.points.square().sum(1) / (-2 * kernel_variance)
        parts = []
        for queries in self.whitening.transform(traces - self.mean).split(max(1, CHUNK_VALUES // n)):
            exponents = torch.addmm(point_terms, queries, self.points.T, alpha=1 / kernel_variance)
            largest = exponents.amax(1, keepdim=True)
            # Terms below e^-100 of the largest change nothing, and exp is slow where it underflows.
            total = exponents.sub_(largest).clamp_(min=-100).exp_().sum(1)
            parts.append(queries.square().sum(1) / (2 * kernel_variance) - largest[:, 0] - total.log())
        return torch.cat(parts) + normaliser

    def score_left_out(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the LSA and the MDSA of each of these points against the class's other points.

        Leaving out a point changes the covariance by a matrix of rank one. So the Sherman-Morrison formula gives the
        result without another fit, with the features and any regularisation as they are.
        """
        n, d = self.points.shape
        divisor = self.whitening.degrees_of_freedom
        squared_norms = self.points.square().sum(1)
        # Without the point z, the whitened covariance is (I - weight z z^T) / shrinkage.
        shrinkage = max(1, divisor - 1) / divisor
        weight = n / (n - 1) / divisor
        leverages = weight * squared_norms[rows]
        leverages = torch.where(leverages < MAX_LEVERAGE, leverages, 0)
        gains = torch.where(leverages > 0, weight / (1 - leverages), 0)

        scale = 1.0 if self.pooled else math.sqrt((n - 1) / (n - 2))
        mdsa = scale * n / (n - 1) * (shrinkage * squared_norms[rows] / (1 - leverages)).sqrt()

        kernel_variance = (n - 1) ** (-2 / (d + 4))
        log_determinants = self.whitening.log_determinant + (1 - leverages).log() - d * math.log(shrinkage)
        normalisers = math.log(n - 1) + (d * math.log(2 * math.pi * kernel_variance) + log_determinants) / 2
        log_sums = []
        chunk_rows = max(1, CHUNK_VALUES // n)
        for chunk, chunk_gains in zip(rows.split(chunk_rows), gains.split(chunk_rows), strict=True):
            # For each pair, this is z . (z - p), and then the squared distance from z to p.
            along = squared_norms[chunk, None] - self.points[chunk] @ self.points.T
            distances = squared_norms - squared_norms[chunk, None] + along * (2 + chunk_gains[:, None] * along)
            exponents = distances.mul_(-shrinkage / (2 * kernel_variance)).scatter_(1, chunk[:, None], -math.inf)
            largest = exponents.amax(1, keepdim=True)
            log_sums.append(largest[:, 0] + exponents.sub_(largest).clamp_(min=-100).exp_().sum(1).log())
        return normalisers - torch.cat(log_sums), mdsa


class ClassDensities:
    """Holds a `ClassDensity` for each class of the reference traces."""

    def __init__(self, traces: Tensor, classes: Tensor) -> None:
        self._by_class = dict(_fit_each_class(traces, classes))

    def lsa(self, traces: Tensor, classes: Tensor) -> Tensor:
        """Return each trace's likelihood-based surprise, or NaN if its class has no reference."""
        return self._score(ClassDensity.negative_log_density, traces, classes)

    def mdsa(self, traces: Tensor, classes: Tensor) -> Tensor:
        """Return each trace's Mahalanobis surprise, or NaN if its class has no reference."""
        return self._score(ClassDensity.mahalanobis, traces, classes)

    def score_left_out(self, limit: int) -> dict[str, Tensor]:
        """Return the `lsa` and `mdsa` of about `limit` reference traces, each against the others of its class.

        The traces are spread evenly over their distances from the class's mean, so their order plays no part.
        """
        densities = [density for density in self._by_class.values() if len(density.points) > 1]
        share = min(1, limit / sum(len(density.points) for density in densities))
        lsa = []
        mdsa = []
        for density in densities:
            by_distance = density.points.norm(dim=1).argsort(stable=True)
            count = math.ceil(share * len(by_distance))
            ranks = (2 * torch.arange(count, device=by_distance.device) + 1) * len(by_distance) // (2 * count)
            class_lsa, class_mdsa = density.score_left_out(by_distance[ranks])
            lsa.append(class_lsa)
            mdsa.append(class_mdsa)
        return {"lsa": torch.cat(lsa), "mdsa": torch.cat(mdsa)}

    def has_few_references(self) -> bool:
        """Tell whether some class has many features, and fewer than two reference traces for each of them."""
        return any(
            len(density.whitening.features) >= max(MANY_FEATURES, density.whitening.degrees_of_freedom / 2)
            for density in self._by_class.values()
        )

    def notes(self) -> list[str]:
        """Say which classes needed special treatment."""
        pooled = []
        regularised = []
        constant = []
        partly_constant = []
        for label, density in self._by_class.items():
            num_features = len(density.whitening.features)
            if density.pooled:
                pooled.append(label)
            if density.whitening.regularised:
                regularised.append(label)
            if num_features == 0:
                constant.append(label)
            elif num_features < min(MAX_FEATURES, len(density.mean)):
                partly_constant.append(label)

        templates = {
            "Pooled covariance for {count} with under {minimum} references: {labels}.": pooled,
            "Singular covariance, regularised, for {count}: {labels}.": regularised,
            "Constant traces, so no surprise, for {count}: {labels}.": constant,
            "Constant features left out for {count}: {labels}.": partly_constant,
        }
        notes = []
        for template, labels in templates.items():
            if labels:
                count = format_count(len(labels), "class", "classes")
                notes.append(template.format(count=count, minimum=MIN_CLASS_SIZE, labels=format_list(labels)))
        return notes

    def _score(self, method: Callable[[ClassDensity, Tensor], Tensor], traces: Tensor, classes: Tensor) -> Tensor:
        traces = to_float64(traces)
        scores = traces.new_full((len(traces),), torch.nan)
        for label, rows in rows_by_class(classes.to(traces.device)):
            if label in self._by_class:
                scores[rows] = method(self._by_class[label], traces[rows])
        return scores


def score_held_out(traces: Tensor, classes: Tensor, held_out: Tensor) -> dict[str, Tensor]:
    """Return the `lsa` and `mdsa` of the rows `held_out` against the other rows, in the order of their classes."""
    is_fitted = torch.ones_like(classes, dtype=torch.bool).index_fill_(0, held_out, False)
    held_out_by_class = {label: held_out[rows] for label, rows in rows_by_class(classes[held_out])}
    lsa = []
    mdsa = []
    # To save memory, only one class's density exists at a time.
    for label, density in _fit_each_class(traces[is_fitted], classes[is_fitted], only=held_out_by_class):
        class_traces = to_float64(traces[held_out_by_class[label]])
        lsa.append(density.negative_log_density(class_traces))
        mdsa.append(density.mahalanobis(class_traces))
    return {"lsa": torch.cat(lsa), "mdsa": torch.cat(mdsa)}


def _fit_each_class(
    traces: Tensor, classes: Tensor, only: Container[int] | None = None
) -> Iterator[tuple[int, ClassDensity]]:
    """Yield each class with its density, or only the classes in `only`."""
    class_rows = dict(rows_by_class(classes))
    pooled_whitening = None
    for label, rows in class_rows.items():
        if only is not None and label not in only:
            continue
        class_traces = to_float64(traces[rows])
        mean = class_traces.mean(0)
        is_small = len(rows) < MIN_CLASS_SIZE
        if is_small:
            if pooled_whitening is None:
                pooled_whitening = _fit_pooled_whitening(traces, class_rows)
            whitening = pooled_whitening
        else:
            whitening = Whitening.fit(class_traces - mean, len(rows) - 1)
        yield label, ClassDensity(mean, whitening, whitening.transform(class_traces - mean), is_small)


def _fit_pooled_whitening(traces: Tensor, class_rows: dict[int, Tensor]) -> Whitening:
    """Fit on the covariance within classes, or on the overall one if the classes are too small even for that."""
    if len(traces) - len(class_rows) >= MIN_CLASS_SIZE:
        groups = [traces[rows] for rows in class_rows.values()]
    else:
        groups = [traces]
    deviations = torch.cat([to_float64(group) - to_float64(group).mean(0) for group in groups])
    return Whitening.fit(deviations, len(traces) - len(groups))
