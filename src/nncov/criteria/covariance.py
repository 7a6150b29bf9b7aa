"""A streaming covariance matrix in float64."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nncov.data.tensors import to_device, to_float64

PANEL = 256
GAIN_VALUES = 2**18


@dataclass(eq=False)
class Covariance:
    """The count, mean and scatter matrix (n times the covariance) of some rows.

    The matrix is symmetric, so it is kept as panels of 256 rows that start at the diagonal. That halves
    memory and arithmetic. Deviations are taken before products, so a large mean cancels nothing.
    """

    count: int
    mean: Tensor
    panels: list[Tensor]

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "Covariance":
        mean = to_float64(torch.zeros(width, device=device))
        starts = range(0, width, PANEL)
        return cls(0, mean, [mean.new_zeros(min(PANEL, width - start), width - start) for start in starts])

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "Covariance":
        return cls(tree["count"], tree["mean"], list(tree["panels"])).copy()

    @staticmethod
    def bytes_for(width: int) -> int:
        return 4 * width * (width + min(width, PANEL))

    def copy(self) -> "Covariance":
        return Covariance(self.count, self.mean.clone(), [panel.clone() for panel in self.panels])

    def move(self, device: torch.device) -> "Covariance":
        self.mean = to_device(self.mean, device)
        self.panels = [to_device(panel, device) for panel in self.panels]
        return self

    def add(self, values: Tensor) -> "Covariance":
        rows = to_float64(values)
        mean = rows.mean(0)
        # The step between the two means enters the scatter as one more row.
        deviations = rows.new_empty(len(rows) + 1, len(mean))
        torch.sub(rows.detach(), mean.detach(), out=deviations[:-1])
        deviations[-1] = self._shift_to(mean, len(rows))
        for start, panel in self._panels():
            panel.addmm_(deviations[:, start : start + len(panel)].T, deviations[:, start:])
        return self

    def merge(self, other: "Covariance") -> "Covariance":
        if other.count:
            shift = self._shift_to(other.mean.to(self.mean.device), other.count)
            for (start, panel), theirs in zip(self._panels(), other.panels, strict=True):
                panel.add_(theirs.to(panel.device)).addr_(shift[start : start + len(panel)], shift[start:])
        return self

    def term(self) -> float:
        """The mean absolute entry of the covariance matrix."""
        total = sum(float(_whole_sum(panel.abs())) for panel in self.panels)
        return total / (max(1, self.count) * len(self.mean) ** 2)

    def terms_with(self, values: Tensor) -> Tensor:
        """For each row, what `term` would be if that row alone were added."""
        u = (to_float64(values) - self.mean) * (self.count / (self.count + 1)) ** 0.5
        totals = u.new_zeros(len(u))
        for start, panel in self._panels():
            step = max(1, GAIN_VALUES // panel.numel())
            for rows, total in zip(u[:, start:].split(step), totals.split(step), strict=True):
                total += _whole_sum(torch.addcmul(panel, rows[:, : len(panel), None], rows[:, None]).abs_())
        terms: Tensor = totals / ((self.count + 1) * len(self.mean) ** 2)
        return terms

    def signed_products(self, values: Tensor) -> Tensor:
        """u G v^T for each pair of rows' deviations, G being the signs of the matrix, with ones on the diagonal.

        No entry of G exceeds 1 in size, so these bound from below what rows add to the sum of absolute entries.
        """
        u = to_float64(values) - self.mean
        half = u.new_zeros(len(u), len(u))
        for start, panel in self._panels():
            signs = panel.sign().fill_diagonal_(1)
            signs[:, : len(panel)] /= 2  # The diagonal block has no mirror image.
            half += u[:, start : start + len(panel)] @ (signs @ u[:, start:].T)
        return half + half.T

    def _panels(self) -> Iterator[tuple[int, Tensor]]:
        return ((number * PANEL, panel) for number, panel in enumerate(self.panels))

    def _shift_to(self, mean: Tensor, count: int) -> Tensor:
        """Take in the count and mean of new rows. Returns s such that s s^T completes the scatter."""
        step, total = mean - self.mean, self.count + count
        weight: float = (self.count * count / total) ** 0.5
        self.mean, self.count = self.mean + step * (count / total), total
        return step * weight


def _whole_sum(panel: Tensor) -> Tensor:
    """The sum over a panel and its mirror image: what lies right of the diagonal block counts twice."""
    columns = panel.sum(-2)
    return columns.sum(-1) + columns[..., panel.shape[-2] :].sum(-1)
