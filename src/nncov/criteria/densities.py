"""Per-class Gaussian models of the reference traces, which give LSA and MDSA."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nncov.data.tensors import to_float64
from nncov.errors import format_count, format_list

MIN_VARIANCE = 1e-5
MAX_FEATURES = 300
MIN_CLASS_SIZE = 10
SINGULAR = 1e-10
RIDGE = 1e-2
CHUNK_VALUES = 2**19


def rows_by_class(classes: Tensor) -> Iterator[tuple[int, Tensor]]:
    ordered, order = classes.sort(stable=True)
    labels, sizes = ordered.unique_consecutive(return_counts=True)
    return zip(labels.tolist(), order.split(sizes.tolist()), strict=True)


@dataclass(frozen=True, eq=False)
class Whitening:
    """Maps deviations to coordinates in which their covariance is the identity."""

    features: Tensor
    matrix: Tensor
    log_determinant: float
    regularised: bool

    @classmethod
    def of(cls, deviations: Tensor, freedom: int) -> "Whitening":
        variance = deviations.square().mean(0)
        ranked = variance.argsort(descending=True, stable=True)[:MAX_FEATURES]
        features = ranked[variance[ranked] >= MIN_VARIANCE].sort().values
        kept = deviations[:, features]
        covariance = kept.T @ kept / max(1, freedom)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        # A squared pivot is the variance that a feature has left, given the features before it.
        singular = bool(failed) or bool((factor.diagonal() ** 2 < SINGULAR * covariance.diagonal()).any())
        singular |= len(features) > freedom
        if singular:
            covariance.diagonal().add_(RIDGE * covariance.diagonal().mean())
            factor = torch.linalg.cholesky(covariance)
        identity = torch.eye(len(features), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return cls(features, inverse.T, 2 * float(factor.diagonal().log().sum()), singular)

    def __call__(self, deviations: Tensor) -> Tensor:
        return deviations[:, self.features] @ self.matrix


@dataclass(frozen=True, eq=False)
class ClassDensity:
    mean: Tensor
    whitening: Whitening
    points: Tensor
    """The class's reference traces, whitened."""
    pooled: bool

    def mahalanobis(self, traces: Tensor) -> Tensor:
        n = len(self.points)
        # The whitening has divisor n - 1; MDSA is defined with n.
        scale = 1.0 if self.pooled else math.sqrt(n / (n - 1))
        distance: Tensor = self.whitening(traces - self.mean).norm(dim=1) * scale
        return distance

    def negative_log_density(self, traces: Tensor) -> Tensor:
        n, d = self.points.shape
        bandwidth = n ** (-2 / (d + 4))
        constant = math.log(n) + (d * math.log(2 * math.pi * bandwidth) + self.whitening.log_determinant) / 2
        offset = self.points.square().sum(1) / (-2 * bandwidth)
        parts = []
        for white in self.whitening(traces - self.mean).split(max(1, CHUNK_VALUES // n)):
            exponents = torch.addmm(offset, white, self.points.T, alpha=1 / bandwidth)
            top = exponents.amax(1, keepdim=True)
            # Terms below e^-100 of the largest change nothing, and exp is slow where it underflows.
            total = exponents.sub_(top).clamp_(min=-100).exp_().sum(1)
            parts.append(white.square().sum(1) / (2 * bandwidth) - top[:, 0] - total.log())
        return torch.cat(parts) + constant


class Densities:
    """One density for each class of the reference."""

    def __init__(self, traces: Tensor, classes: Tensor) -> None:
        self.classes = dict(_fitted(traces, classes))

    def lsa(self, traces: Tensor, classes: Tensor) -> Tensor:
        return self._score(ClassDensity.negative_log_density, traces, classes)

    def mdsa(self, traces: Tensor, classes: Tensor) -> Tensor:
        return self._score(ClassDensity.mahalanobis, traces, classes)

    def notes(self) -> list[str]:
        remarks: dict[str, Callable[[ClassDensity], bool]] = {
            f"Pooled covariance for {{}} with under {MIN_CLASS_SIZE} references": lambda c: c.pooled,
            "Singular covariance, regularised, for {}": lambda c: c.whitening.regularised,
            "Constant traces, so no surprise, for {}": lambda c: not len(c.whitening.features),
            "Constant features left out for {}": lambda c: 0 < len(c.whitening.features) < _width(c),
        }
        found = {text: [label for label, c in self.classes.items() if test(c)] for text, test in remarks.items()}
        return [
            f"{text.format(format_count(len(labels), 'class', 'classes'))}: {format_list(labels)}."
            for text, labels in found.items()
            if labels
        ]

    def _score(self, method: Callable[[ClassDensity, Tensor], Tensor], traces: Tensor, classes: Tensor) -> Tensor:
        exact = to_float64(traces)
        values = exact.new_full((len(traces),), torch.nan)
        for label, rows in rows_by_class(classes.to(exact.device)):
            if label in self.classes:
                values[rows] = method(self.classes[label], exact[rows])
        return values


def held_out_scores(traces: Tensor, classes: Tensor, held: Tensor) -> dict[str, Tensor]:
    """LSA and MDSA of the rows `held` against the others, by class. Only one class's density exists at a time."""
    rest = torch.ones_like(classes, dtype=torch.bool).index_fill_(0, held, False)
    wanted = {label: held[rows] for label, rows in rows_by_class(classes[held])}
    lsa, mdsa = [], []
    for label, density in _fitted(traces[rest], classes[rest], wanted):
        own = to_float64(traces[wanted[label]])
        lsa.append(density.negative_log_density(own))
        mdsa.append(density.mahalanobis(own))
    return {"lsa": torch.cat(lsa), "mdsa": torch.cat(mdsa)}


def _fitted(traces: Tensor, classes: Tensor, only: Container[int] | None = None) -> Iterator[tuple[int, ClassDensity]]:
    members, pooled = dict(rows_by_class(classes)), None
    for label, rows in members.items():
        if only is not None and label not in only:
            continue
        own = to_float64(traces[rows])
        mean, small = own.mean(0), len(rows) < MIN_CLASS_SIZE
        if small:
            whitening = pooled = pooled or _pooled(traces, members)
        else:
            whitening = Whitening.of(own - mean, len(rows) - 1)
        yield label, ClassDensity(mean, whitening, whitening(own - mean), small)


def _width(density: ClassDensity) -> int:
    return min(MAX_FEATURES, len(density.mean))


def _pooled(traces: Tensor, members: dict[int, Tensor]) -> Whitening:
    """The covariance within classes; if classes are too small even for that, the overall one."""
    freedom = len(traces) - len(members)
    groups = [traces[rows] for rows in members.values()] if freedom >= MIN_CLASS_SIZE else [traces]
    deviations = torch.cat([to_float64(group) - to_float64(group).mean(0) for group in groups])
    return Whitening.of(deviations, len(traces) - len(groups))
