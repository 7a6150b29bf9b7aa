"""Samples from, projects onto and steps within the L1, L2 and L-infinity balls. Each input is a row of its own."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nncov.data.input_range import InputRange
from nncov.errors import UsageError

NORM_ORDERS = {"1": 1.0, "2": 2.0, "inf": math.inf}
# Divisors are kept above this, which is near the smallest normal float32.
MIN_DIVISOR = 1e-37

_DUAL_ORDERS = {"1": math.inf, "2": 2.0, "inf": 1.0}
# A step in L1 moves this share of an input's values.
_L1_STEP_SHARE = 0.01
_BISECTION_STEPS = 14


def parse_norm(norm: object) -> str:
    """Return "1", "2" or "inf" for any usual spelling of a norm, such as 2.0 or "Linf"."""
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in NORM_ORDERS:
        raise UsageError(f"The norm must be 1, 2 or inf, not '{norm}'.")
    return name


def row_norms(x: Tensor, order: float) -> Tensor:
    """Return the norm of each input."""
    norms: Tensor = torch.linalg.vector_norm(x.flatten(1), order, dim=1)
    return norms


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """Add axes to one value for each input, so that the values broadcast over the inputs `like`."""
    trailing_axes = (1,) * (like.ndim - 1)
    return values.view(-1, *trailing_axes)


@dataclass(frozen=True, eq=False)
class Ball:
    """A ball holds the perturbations whose norm is at most `radius`."""

    norm: str
    radius: float

    @property
    def order(self) -> float:
        return NORM_ORDERS[self.norm]

    @property
    def dual_order(self) -> float:
        return _DUAL_ORDERS[self.norm]

    def sample(self, rng: np.random.Generator, count: int, size: int) -> Tensor:
        """Draw `count` uniform points of `size` values each. The points do not depend on how many are drawn at once."""
        if self.norm == "inf":
            return torch.from_numpy(rng.random((count, size), np.float32)).mul_(2 * self.radius).sub_(self.radius)
        # A uniform point of a sphere with one (L1) or two (L2) more dimensions, projected, is uniform in the ball.
        if self.norm == "2":
            points = torch.from_numpy(rng.standard_normal((count, size + 2), np.float32))
        else:
            draws = torch.from_numpy(rng.standard_exponential((count, 2, size + 1), np.float32))
            points = draws[:, 0] - draws[:, 1]
        return points[:, :size] * (self.radius / row_norms(points, self.order))[:, None]

    def ascent_direction(self, gradient: Tensor, x: Tensor, input_range: InputRange) -> Tensor:
        """Return a direction of norm 1 along which a function with this gradient at `x` rises steeply."""
        if self.norm == "inf":
            return gradient.sign()
        # The gradient is scaled first, because the square of a tiny one is zero.
        direction = gradient / broadcast_rows(row_norms(gradient, math.inf).clamp(min=MIN_DIVISOR), gradient)
        if self.norm == "1":
            can_move = torch.where(direction > 0, x < input_range.high, x > input_range.low)
            direction = direction * can_move
            magnitudes = direction.abs().flatten(1)
            threshold = magnitudes.topk(math.ceil(_L1_STEP_SHARE * magnitudes.shape[1])).values[:, -1]
            direction = direction * (direction.abs() >= broadcast_rows(threshold, x))
        return direction / broadcast_rows(row_norms(direction, self.order).clamp(min=MIN_DIVISOR), x)

    def project(self, perturbation: Tensor) -> Tensor:
        """Return the nearest point of the ball."""
        if self.norm == "inf":
            return perturbation.clamp(-self.radius, self.radius)
        if self.norm == "2":
            factors = self.radius / row_norms(perturbation, 2).clamp(min=MIN_DIVISOR)
            return perturbation * broadcast_rows(factors.clamp(max=1), perturbation)
        # In L1, every value shrinks towards zero by one threshold (Duchi et al. 2008).
        magnitudes = perturbation.abs().flatten(1).sort(descending=True).values
        counts = torch.arange(1, magnitudes.shape[1] + 1, device=perturbation.device)
        threshold = ((magnitudes.cumsum(1) - self.radius) / counts).amax(1).clamp(min=0)
        return perturbation.sign() * (perturbation.abs() - broadcast_rows(threshold, perturbation)).clamp(min=0)

    def round_within(self, perturbation: Tensor, step: float) -> Tensor:
        """Round a perturbation to multiples of `step`, without leaving the ball."""
        steps = perturbation / step
        # The slack keeps a radius such as 8/255 from coming out as just under 8 steps.
        radius = self.radius / step * (1 + 1e-6)
        if self.norm == "inf":
            return steps.round().clamp(-math.floor(radius), math.floor(radius)) * step
        # Bisection finds the largest factor at which the rounded perturbation still fits.
        factors = steps.new_zeros(len(steps))
        for iteration in range(_BISECTION_STEPS):
            larger = (factors + 0.5**iteration).clamp(max=1)
            fits = row_norms((steps * broadcast_rows(larger, steps)).round(), self.order) <= radius
            factors = torch.where(fits, larger, factors)
        return (steps * broadcast_rows(factors, steps)).round() * step


def project_to_valid(proposed: Tensor, x: Tensor, input_range: InputRange, ball: Ball | None = None) -> Tensor:
    """Move proposed inputs into the bounds and into the ball around `x`, and round them as the data is rounded.

    A value that is NaN goes back to that of `x`.
    """
    perturbation = torch.where(proposed.isnan(), x, proposed).clamp(input_range.low, input_range.high) - x
    step = input_range.step
    if ball is not None:
        perturbation = ball.project(perturbation)
        if step is not None:
            perturbation = ball.round_within(perturbation, step)
    elif step is not None:
        perturbation = (perturbation / step).round() * step
    return (x + perturbation).clamp_(input_range.low, input_range.high)
