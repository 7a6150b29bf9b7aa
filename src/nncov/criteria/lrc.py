"""Layer-wise region coverage, which finds the kinds of reference input that a suite holds at each depth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.criteria.gaps import expected_coverage
from nncov.criteria.hits import Hits
from nncov.criteria.numerics.neighbours import NearestNeighbours
from nncov.criteria.reference import Reference
from nncov.criteria.registry import register
from nncov.criteria.result import Result
from nncov.criteria.share import ShareCriterion
from nncov.data.tensors import to_float64
from nncov.errors import CannotFit, NncovError, option

MAX_VIEWS = 3
# With fewer anchors for each component, the components describe these anchors and not their distribution.
ANCHORS_PER_COMPONENT = 10
# A component is rounding error if its variance is below this share of the largest.
MIN_RELATIVE_VARIANCE = 1e-8


@register
class LayerwiseRegionCoverage(ShareCriterion):
    """Layer-wise region coverage (`lrc`) is the share of reference inputs with a test near them, at three depths.

    A trained network has discarded lighting, blur and noise by its last layer, and earlier layers keep them. So the
    hidden layers are cut into three views: the first, middle and last third. Each is standardised and reduced to its
    principal components. The anchors are a seeded sample of up to 1,000 reference inputs.

        In each view, each anchor is the centre of a ball that reaches its k-th nearest other anchor.
        k = share * anchors, rounded, and at least 1
        lrc = (balls that hold a test input, boundary included) / (all balls of all views)

    The balls are large, so a few hundred inputs from the reference's distribution cover most of them, and an empty
    ball points to a missing kind of input. `details["expected"]` gives what as many reference inputs would reach.

    Args:
        share: The share of the anchors that each ball holds.
        components: The largest number of principal components in a view.

    Example:
        >>> train = torch.arange(10.0)[:, None]  # Every ball reaches the next anchor, at a distance of 1.
        >>> criterion = LayerwiseRegionCoverage()
        >>> criterion.fit(Reference.from_activations(Activations({"fc": train})))
        >>> criterion.update(Activations({"fc": torch.tensor([[4.5]])}))
        >>> criterion.value()
        0.2
    """

    name = "lrc"
    title = "Layer-wise region coverage"
    means = "Kinds of training input that the suite holds, as the early, middle and late layers see them."
    caveat = "It rises with suite size, and says nothing of inputs that the training data lacks too."
    needs_reference = True

    def __init__(self, share: float = 0.006, components: int = 32) -> None:
        super().__init__()
        self.share = share
        self.components = components
        self._check("share", 0, 0.5)
        self._check("components", 1, 100)
        self._views: list[_View] = []
        self._anchor_table: dict[str, Tensor] = {}

    def fit(self, reference: Reference) -> None:
        layers = _choose_hidden_layers(reference)
        num_anchors = len(reference.sample[layers[0]])
        if num_anchors < ANCHORS_PER_COMPONENT:
            remedy = "add reference data"
            if num_anchors < reference.count:
                remedy = f"measure fewer neurons with {option('layers')} or {option('reduce')}"
            raise CannotFit(f"it needs {ANCHORS_PER_COMPONENT} anchors and has {num_anchors}; {remedy}")

        # Profiles of format 1 sample in another order. Sorting gives the same anchors the same cells in both.
        order = torch.arange(num_anchors, device="cpu")
        if reference.traced == reference.count and len(reference.indices) >= num_anchors:
            indices, order = reference.indices[:num_anchors].cpu().sort()
            self._anchor_table = {"indices": indices}

        components = min(self.components, num_anchors // ANCHORS_PER_COMPONENT)
        self._views = []
        for names in np.array_split(np.array(layers, dtype=object), min(MAX_VIEWS, len(layers))):
            sample = {name: reference.sample[name] for name in names}
            view = _View.fit(sample, order, components, self._count_neighbours(num_anchors), reference.tolerance)
            if view is not None:
                self._views.append(view)
                self._ensure_counts(view.name, num_anchors, view.radii.device)
        if not self._views:
            raise CannotFit("no hidden neuron varies over the reference data; check that data, and the model")

    def hits(self, batch: Activations) -> Iterator[tuple[str, Hits]]:
        for view in self._views:
            # An input that takes another path through the model has no place in the view.
            if all(name in batch.layers for name in view.weights):
                points = _project(batch.layers, view.means, view.weights)
                rows, balls = view.anchors.within(points, view.radii)
                yield view.name, Hits(rows, balls, len(view.radii))

    def result(self) -> Result:
        result = super().result()
        num_anchors = len(next(iter(self.counts.values())))
        expected = expected_coverage(num_anchors, self.inputs, self._count_neighbours(num_anchors))
        return replace(result, details={**result.details, "expected": expected})

    def state(self) -> dict[str, Any]:
        return {**super().state(), "anchors": self._anchor_table}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._anchor_table = dict(state["anchors"])

    def _merge(self, other: Any) -> None:
        if self._anchor_table and other._anchor_table:
            indices = self._anchor_table["indices"]
            if not torch.equal(indices, other._anchor_table["indices"]):
                raise NncovError(
                    f"The parts of {self.label} have other anchors. Use the same {option('profile')} for all."
                )
        super()._merge(other)

    def _count_neighbours(self, num_anchors: int) -> int:
        """Return k, the number of other anchors that a ball holds."""
        return max(1, round(self.share * num_anchors))


@dataclass(frozen=True, eq=False)
class _View:
    """A view is a run of consecutive layers, with the anchors' balls in its principal components."""

    means: Mapping[str, Tensor]
    weights: Mapping[str, Tensor]
    """For each layer, the (neurons, components) matrix that its centred values are multiplied by."""
    anchors: NearestNeighbours
    radii: Tensor

    @property
    def name(self) -> str:
        """The name of the only layer, or of the first and the last."""
        names = list(self.weights)
        return names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"

    @staticmethod
    def fit(sample: Mapping[str, Tensor], order: Tensor, components: int, k: int, tolerance: float) -> "_View | None":
        """Fit a view on the anchors' values in its layers, or return None if none of those values varies.

        `order` puts the sampled rows into the order of the cells. `tolerance` is the model's relative rounding error.
        """
        means = {}
        scales = {}
        errors = {}
        for name, values in sample.items():
            values = to_float64(values)
            deviations = values.std(0, correction=0)
            means[name] = values.mean(0)
            errors[name] = tolerance * values.abs().amax(0)
            # Standardising a constant neuron would magnify its rounding error.
            scales[name] = torch.where(deviations > errors[name], 1 / deviations, 0)
        if not any(scale.any() for scale in scales.values()):
            return None

        weights = _fit_weights(sample, means, scales, components)
        points = _project(sample, means, weights)
        points = points[order.to(points.device)]
        anchors = NearestNeighbours(points)
        distances, _ = anchors.nearest(points, k + 1)  # An anchor is its own nearest point.
        # The k-th other anchor lies on the boundary, and must stay inside when its last bits differ.
        rounding_error = torch.stack([(errors[name][:, None] * weights[name]).norm() for name in sample]).norm()
        return _View(means, weights, anchors, distances[:, -1] + rounding_error)


def _choose_hidden_layers(reference: Reference) -> list[str]:
    """Return the layers that every reference input reached, without a classifier's last layer if it has others."""
    layers = [name for name, layer in reference.layers.items() if layer.count == reference.count]
    if not layers:
        raise CannotFit(f"no measured layer ran on every reference input; choose others with {option('layers')}")
    if reference.has_classes and len(layers) > 1:
        return layers[:-1]
    return layers


def _fit_weights(
    sample: Mapping[str, Tensor], means: Mapping[str, Tensor], scales: Mapping[str, Tensor], components: int
) -> dict[str, Tensor]:
    """Return each layer's part of the map from centred neuron values to principal components.

    Each component is divided by the square root of its standard deviation. Unscaled, the first few would decide every
    distance, and fully whitened, the last and noisiest would count as much as they do.
    """

    def standardise(name: str) -> Tensor:
        return (to_float64(sample[name]) - means[name]) * scales[name]

    widths = [values.shape[1] for values in sample.values()]
    num_anchors = len(next(iter(sample.values())))
    directions: Sequence[Tensor]
    if sum(widths) <= num_anchors:
        joined = torch.cat([standardise(name) for name in sample], dim=1)
        variances, vectors = _find_largest_eigenpairs(joined.T @ joined / num_anchors, components)
        directions = vectors.split(widths)
    else:
        # The anchors' Gram matrix has the covariance's eigenvalues, is smaller, and is summed one layer at a time.
        gram = next(iter(means.values())).new_zeros(num_anchors, num_anchors)
        for name in sample:
            standardised = standardise(name)
            gram.addmm_(standardised, standardised.T, alpha=1 / num_anchors)
        variances, vectors = _find_largest_eigenpairs(gram, components)
        vectors = vectors / (variances * num_anchors).sqrt()
        directions = [standardise(name).T @ vectors for name in sample]
    return {
        name: scales[name][:, None] * direction / variances**0.25
        for name, direction in zip(sample, directions, strict=True)
    }


def _find_largest_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return up to `count` of a symmetric matrix's largest eigenvalues, and their eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(matrix)
    count = min(count, int((values > MIN_RELATIVE_VARIANCE * values[-1]).sum()))
    return values[-count:], vectors[:, -count:]


def _project(layers: Mapping[str, Tensor], means: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Tensor:
    """Return the inputs' coordinates in a view, of shape (inputs, components)."""
    parts = [(to_float64(layers[name]) - means[name]) @ matrix for name, matrix in weights.items()]
    return sum(parts[1:], start=parts[0])
