"""Computes geometric diversity: the log of the squared volume that a suite's traces span."""

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.data.tensors import to_float64

MAX_FEATURES = 8192
# A range or a singular value below this share of the largest counts as zero.
_RELATIVE_TOLERANCE = 1e-6


class GeometricDiversity:
    """Accumulates log det(V V^T), where V holds the traces with each feature scaled to [0, 1] over the suite.

    With more inputs than features that determinant is 0. The product of its other eigenvalues, which is
    det(V^T V), is used instead. Features that are constant over the suite are dropped.
    """

    def __init__(self) -> None:
        self._pending: list[Tensor] = []
        self._extremes: Tensor | None = None
        self._origin = torch.zeros(0)
        self._factor = torch.zeros(0)

    def add(self, batch: Activations) -> None:
        """Take in the traces of a batch."""
        trace = batch.only_finite().trace
        if trace is None or not trace.numel() or trace.shape[1] > MAX_FEATURES:
            return
        rows = to_float64(trace)
        if self._extremes is None:
            self._extremes = rows[:1]
            self._origin = rows[0]
            self._factor = rows.new_zeros(0, rows.shape[1] + 1)
        self._extremes = torch.stack(torch.cat([self._extremes, rows]).aminmax(dim=0))
        # The scaling is known only at the end. A column of ones lets it be applied to the factor then.
        self._pending.append(torch.cat([rows - self._origin, torch.ones_like(rows[:, :1])], dim=1))
        if sum(map(len, self._pending)) > 2 * rows.shape[1]:
            self._compress()

    def value(self) -> float | None:
        """Return the diversity, or None if the traces span no volume, as in a small suite with duplicates."""
        if self._extremes is None:
            return None
        self._compress()
        low, high = self._extremes
        varying = high - low > _RELATIVE_TOLERANCE * self._extremes.abs().amax(0)
        shifted = self._factor[:, :-1] + self._factor[:, -1:] * (self._origin - low)
        scaled = shifted[:, varying] / (high - low)[varying]
        singular_values = torch.linalg.svdvals(scaled)
        if len(singular_values) and singular_values[-1] > _RELATIVE_TOLERANCE * singular_values[0]:
            return 2 * float(singular_values.log().sum())
        return None

    def _compress(self) -> None:
        """Replace the rows by the triangular factor of their QR decomposition, which has the same singular values."""
        self._factor = torch.linalg.qr(torch.cat([self._factor, *self._pending]), mode="r").R
        self._pending = []
