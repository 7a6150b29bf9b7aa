"""Computes a covariance matrix in float64 over a stream of batches."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nncov.data.tensors import to_device, to_float64

# Stored states hold panels of this height, so it cannot change.
PANEL_ROWS = 256
CHUNK_VALUES = 2**18


@dataclass(eq=False)
class RunningCovariance:
    """The count, mean and scatter matrix of the rows seen so far. The scatter matrix is n times the covariance.

    The matrix is symmetric, so only its upper part is kept, which halves both memory and arithmetic. That part is
    cut into panels: bands of 256 rows that run from the diagonal to the last column.

    The mean is subtracted before any product is taken, so a large mean does not cancel a small variance.
    """

    count: int
    mean: Tensor
    panels: list[Tensor]

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "RunningCovariance":
        """Start the covariance of rows with `width` columns."""
        mean = to_float64(torch.zeros(width, device=device))
        starts = range(0, width, PANEL_ROWS)
        return cls(0, mean, [mean.new_zeros(min(PANEL_ROWS, width - start), width - start) for start in starts])

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "RunningCovariance":
        """Rebuild a covariance from a copy of what `state` returned."""
        return cls(state["count"], state["mean"], list(state["panels"])).copy()

    @staticmethod
    def bytes_for(width: int) -> int:
        """Return the memory that the panels take for rows with `width` columns."""
        return 4 * width * (width + min(width, PANEL_ROWS))

    @property
    def width(self) -> int:
        return len(self.mean)

    def state(self) -> dict[str, Any]:
        """Return what runs, profiles and checkpoints store."""
        return {"count": self.count, "mean": self.mean, "panels": self.panels}

    def copy(self) -> "RunningCovariance":
        return RunningCovariance(self.count, self.mean.clone(), [panel.clone() for panel in self.panels])

    def move_to(self, device: torch.device) -> "RunningCovariance":
        """Move the tensors to `device` in place, and return self."""
        self.mean = to_device(self.mean, device)
        self.panels = [to_device(panel, device) for panel in self.panels]
        return self

    def add(self, values: Tensor) -> "RunningCovariance":
        """Add rows in place, and return self."""
        rows = to_float64(values)
        mean = rows.mean(0)
        # The correction for the shift of the mean enters the product as one more row.
        deviations = rows.new_empty(len(rows) + 1, len(mean))
        torch.sub(rows.detach(), mean.detach(), out=deviations[:-1])
        deviations[-1] = self._merge_mean(mean, len(rows))
        for start, panel in self._enumerate_panels():
            panel.addmm_(deviations[:, start : start + len(panel)].T, deviations[:, start:])
        return self

    def merge(self, other: "RunningCovariance") -> "RunningCovariance":
        """Add the rows that `other` has seen in place, and return self."""
        if other.count:
            correction = self._merge_mean(other.mean.to(self.mean.device), other.count)
            for (start, panel), other_panel in zip(self._enumerate_panels(), other.panels, strict=True):
                panel.add_(other_panel.to(panel.device))
                panel.addr_(correction[start : start + len(panel)], correction[start:])
        return self

    def mean_abs(self) -> float:
        """Return the mean absolute entry of the covariance matrix, with divisor n."""
        return float(self.mean_abs_on_device())

    def mean_abs_on_device(self) -> Tensor:
        """Return `mean_abs` as a tensor, for which the CPU need not wait."""
        total = functools.reduce(torch.add, (_sum_with_mirror_image(panel.abs()) for panel in self.panels))
        mean: Tensor = total / (max(1, self.count) * self.width**2)
        return mean

    def mean_abs_with_each(self, values: Tensor) -> Tensor:
        """Return for each row what `mean_abs` would be if that row alone were added."""
        # One more row adds the outer product of this vector to the scatter matrix.
        deviations = (to_float64(values) - self.mean) * (self.count / (self.count + 1)) ** 0.5
        totals = deviations.new_zeros(len(deviations))
        for start, panel in self._enumerate_panels():
            step = max(1, CHUNK_VALUES // panel.numel())
            for rows, chunk_totals in zip(deviations[:, start:].split(step), totals.split(step), strict=True):
                chunk_totals += _sum_with_mirror_image(
                    torch.addcmul(panel, rows[:, : len(panel), None], rows[:, None]).abs_()
                )
        means: Tensor = totals / ((self.count + 1) * self.width**2)
        return means

    def signed_deviations(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's deviation u from the mean, and the product u G.

        G holds the signs of the scatter matrix, with ones on the diagonal. No entry of G exceeds 1 in magnitude, so
        u G u^T gives a lower bound on what a row would add to the sum of the absolute entries.
        """
        deviations = to_float64(values) - self.mean
        products = torch.zeros_like(deviations)
        for start, panel in self._enumerate_panels():
            stop = start + len(panel)
            signs = panel.sign().fill_diagonal_(1)
            products[:, start:].addmm_(deviations[:, start:stop], signs)
            if stop < self.width:  # The part to the right of the diagonal block also stands for its mirror image.
                products[:, start:stop].addmm_(deviations[:, stop:], signs[:, len(panel) :].T)
        return deviations, products

    def _enumerate_panels(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each panel with the index of its first row, which is also that of its first column."""
        for number, panel in enumerate(self.panels):
            yield number * PANEL_ROWS, panel

    def _merge_mean(self, mean: Tensor, count: int) -> Tensor:
        """Take in the mean and count of new rows, and return the vector whose outer product corrects the scatter."""
        shift = mean - self.mean
        total = self.count + count
        weight: float = (self.count * count / total) ** 0.5
        self.mean = self.mean + shift * (count / total)
        self.count = total
        return shift * weight


def mean_abs_of_each(covariances: Iterable[RunningCovariance]) -> list[float]:
    """Return `mean_abs` of each covariance, with one wait for the device."""
    means = [covariance.mean_abs_on_device() for covariance in covariances]
    return torch.stack([mean.to(means[0].device) for mean in means]).tolist() if means else []


def _sum_with_mirror_image(panel: Tensor) -> Tensor:
    """Sum a panel, counting twice the entries to the right of its diagonal block, as the full matrix has them."""
    column_sums = panel.sum(-2)
    return column_sums.sum(-1) + column_sums[..., panel.shape[-2] :].sum(-1)
