"""The L1, L2 and L-infinity balls. Everything works row by row."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nncov.data.input_range import InputRange
from nncov.errors import UsageError

NORMS = {"1": 1.0, "2": 2.0, "inf": math.inf}
# The share of the values that a step in L1 moves.
SPARSITY = 0.01


def norm_name(norm: object) -> str:
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in NORMS:
        raise UsageError(f"The norm is 1, 2 or inf, not '{norm}'.")
    return name


def lengths(rows: Tensor, order: float) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(rows.flatten(1), order, dim=1)
    return found


def per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


@dataclass(frozen=True, eq=False)
class Ball:
    norm: str
    radius: float

    @property
    def dual(self) -> float:
        return {"1": math.inf, "2": 2.0, "inf": 1.0}[self.norm]

    def sample(self, rng: np.random.Generator, count: int, size: int) -> Tensor:
        """Uniform points. The same come out however many are drawn at once."""
        if self.norm == "inf":
            return torch.from_numpy(rng.random((count, size), np.float32)).mul_(2 * self.radius).sub_(self.radius)
        # A uniform point of a sphere with one (L1) or two (L2) more dimensions, projected, is uniform in the ball.
        if self.norm == "2":
            points = torch.from_numpy(rng.standard_normal((count, size + 2), np.float32))
        else:
            draws = torch.from_numpy(rng.standard_exponential((count, 2, size + 1), np.float32))
            points = draws[:, 0] - draws[:, 1]
        return points[:, :size] * (self.radius / lengths(points, NORMS[self.norm]))[:, None]

    def steepest(self, gradient: Tensor, x: Tensor, scale: InputRange) -> Tensor:
        """A direction of length 1 along which a function with this gradient rises."""
        if self.norm == "inf":
            return gradient.sign()
        # Scaled first, because the square of a tiny gradient is zero.
        direction = gradient / per_row(lengths(gradient, math.inf).clamp(min=1e-37), gradient)
        if self.norm == "1":
            direction = direction * torch.where(direction > 0, x < scale.high, x > scale.low)
            sizes = direction.abs().flatten(1)
            least = sizes.topk(math.ceil(SPARSITY * sizes.shape[1])).values[:, -1]
            direction = direction * (direction.abs() >= per_row(least, x))
        return direction / per_row(lengths(direction, NORMS[self.norm]).clamp(min=1e-37), x)

    def project(self, change: Tensor) -> Tensor:
        if self.norm == "inf":
            return change.clamp(-self.radius, self.radius)
        if self.norm == "2":
            return change * per_row((self.radius / lengths(change, 2).clamp(min=1e-37)).clamp(max=1), change)
        ordered = change.abs().flatten(1).sort(descending=True).values
        counts = torch.arange(1, ordered.shape[1] + 1, device=change.device)
        excess = ((ordered.cumsum(1) - self.radius) / counts).amax(1).clamp(min=0)
        return change.sign() * (change.abs() - per_row(excess, change)).clamp(min=0)

    def whole_steps(self, change: Tensor, step: float) -> Tensor:
        """Rounded to multiples of `step`, without leaving the ball."""
        steps, radius = change / step, self.radius / step * (1 + 1e-6)
        if self.norm == "inf":
            return steps.round().clamp(-math.floor(radius), math.floor(radius)) * step
        # The largest factor at which the rounded change still fits.
        factor, move = steps.new_zeros(len(steps)), 1.0
        for _ in range(14):
            tried = (factor + move).clamp(max=1)
            fits = lengths((steps * per_row(tried, steps)).round(), NORMS[self.norm]) <= radius
            factor, move = torch.where(fits, tried, factor), move / 2
        return (steps * per_row(factor, steps)).round() * step
