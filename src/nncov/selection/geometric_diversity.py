"""Geometric diversity: the log of the squared volume that a suite's traces span."""

import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.data.tensors import to_float64

MAX_FEATURES = 8192
_FLAT = 1e-6


class GeometricDiversity:
    """log det(V V^T), V being the traces with each feature scaled to [0, 1] over the suite.

    With more inputs than features that determinant is 0. The product of its other eigenvalues, which is
    det(V^T V), is used instead. Features that are constant over the suite are dropped.
    """

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._ends: Tensor | None = None
        self._origin = self._factor = torch.zeros(0)

    def add(self, batch: Activations) -> None:
        trace = batch.only_finite().trace
        if trace is None or not trace.numel() or trace.shape[1] > MAX_FEATURES:
            return
        rows = to_float64(trace)
        if self._ends is None:
            self._ends, self._origin, self._factor = rows[:1], rows[0], rows.new_zeros(0, rows.shape[1] + 1)
        self._ends = torch.stack(torch.cat([self._ends, rows]).aminmax(dim=0))
        # The scaling is known only at the end. A column of ones lets it be applied to the factor then.
        self._waiting.append(torch.cat([rows - self._origin, torch.ones_like(rows[:, :1])], dim=1))
        if sum(map(len, self._waiting)) > 2 * rows.shape[1]:
            self._compress()

    def value(self) -> float | None:
        """None if the traces span no volume, as when an input occurs twice in a small suite."""
        if self._ends is None:
            return None
        self._compress()
        low, high = self._ends
        varying = high - low > _FLAT * self._ends.abs().amax(0)
        scaled = (self._factor[:, :-1] + self._factor[:, -1:] * (self._origin - low))[:, varying] / (high - low)[
            varying
        ]
        lengths = torch.linalg.svdvals(scaled)
        return 2 * float(lengths.log().sum()) if len(lengths) and lengths[-1] > _FLAT * lengths[0] else None

    def _compress(self) -> None:
        """The triangular factor of a QR decomposition has the same singular values, in at most d + 1 rows."""
        self._factor = torch.linalg.qr(torch.cat([self._factor, *self._waiting]), mode="r").R
        self._waiting = []
