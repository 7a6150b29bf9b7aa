"""Whiten a sample of features, so that a faint but consistent change weighs as much as a strong one."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_INPUTS_PER_COMPONENT = 6  # With fewer, the weakest components are mostly sampling noise.
_MIN_VARIANCE = 1e-4  # Of a component of standardised features. Below it lies the rounding of float16.


class Whitener:
    """The standardised features of a sample and their correlations, from which any columns can be whitened.

    Args:
        features: The sample, with shape (inputs, features).
    """

    def __init__(self, features: NDArray[np.floating]) -> None:
        standardised = features.astype(np.float32)
        self.mean = standardised.mean(axis=0, dtype=np.float64).astype(np.float32)
        standardised -= self.mean
        self.scale = np.sqrt(np.einsum("ij,ij->j", standardised, standardised) / len(features))
        self.scale[self.scale == 0] = np.inf  # A constant feature gets no weight.
        standardised /= self.scale
        self.standardised = standardised
        self.correlation = standardised.T @ standardised / np.float32(len(features))

    def projection(self, columns: slice, max_components: int) -> Floats:
        """Return the matrix that maps standardised `columns` to their leading principal components, of variance 1."""
        variances, axes = np.linalg.eigh(self.correlation[columns, columns])
        limit = min(max_components, len(self.standardised) // _INPUTS_PER_COMPONENT)
        leading = np.flatnonzero(variances > _MIN_VARIANCE)[::-1][:limit]
        projection: Floats = axes[:, leading] / np.sqrt(variances[leading])
        return projection

    def whiten(self, columns: slice, max_components: int) -> Floats:
        """Return the sample's leading principal components in `columns`, of variance 1."""
        return self.standardised[:, columns] @ self.projection(columns, max_components)

    def explained_variance(self, columns: slice, members: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Say how well `columns` alone tell each group from the rest, as the adjusted R² of a linear regression.

        Args:
            columns: The features of one layer or view.
            members: The members of each group, with shape (groups, inputs).
        """
        inputs = members.shape[1]
        projection = self.projection(columns, inputs)
        covariances = members.astype(np.float32) @ self.standardised[:, columns] @ projection / inputs
        r_squared = np.square(covariances).sum(axis=1) / np.maximum(members.var(axis=1), 1e-12)
        adjusted: NDArray[np.float64] = 1 - (1 - r_squared) * (inputs - 1) / (inputs - 1 - projection.shape[1])
        return adjusted.clip(0, 1)


def normalise_rows(points: Floats) -> Floats:
    """Scale whitened points to one length and whiten them again, so that a few outliers cannot pass for a group."""
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return Whitener(points / np.maximum(lengths, 1e-12)).whiten(slice(None), points.shape[1])
