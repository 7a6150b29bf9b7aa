"""Estimates the distance from an input to another class with CLEVER (Weng et al.), and tests it with an attack.

The estimate rests on the end point of a reverse Weibull distribution, which is fitted by maximum likelihood.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.gradients import LogitsFunction, LossFunction, compute_gradients, compute_logits
from nncov.adversarial.norms import MIN_DIVISOR, Ball, broadcast_rows, row_norms
from nncov.data.input_range import InputRange
from nncov.tasks.classification import Classification

# The attack's budget is this share of the score, so that rounding cannot refute an exact score.
_ATTACK_BUDGET_SHARE = 0.99
_ATTACK_STEPS = 20

CleverEstimate = dict[str, Any]
"""One input's entry in `CleverScores.inputs`. Its keys are part of the JSON of `robustness`."""

_SIGNIFICANCE = 0.05
# An end point is tried at 10^exponent times the samples' range beyond the largest sample.
# Farther out than these, the likelihood is so flat that a peak is noise.
_EXPONENTS = np.linspace(-3, 0.6, 37)
_REFINEMENTS = 3
_NEWTON_STEPS = 12
# A Weibull distribution's shape is about this, divided by the standard deviation of its logarithm.
_SHAPE_TIMES_LOG_DEVIATION = 1.28


@dataclass(frozen=True)
class CleverEstimator:
    """CLEVER divides an input's margin over a rival class by an estimate of the margin's local Lipschitz constant.

    That estimate is the end point of a reverse Weibull distribution, fitted to the largest gradient norm in each of
    `batches` sets of `samples_per_batch` random points of the ball.
    """

    logits_of: LogitsFunction
    task: Classification
    batch_size: int
    """The number of points that the model runs at a time, which has no effect on the scores."""
    ball: Ball
    batches: int
    samples_per_batch: int
    rivals: int
    """The number of other classes to look at, unless there is a `target`."""
    target: int | None
    seed: int

    def estimate(self, x: Tensor, index: int, input_range: InputRange) -> CleverEstimate:
        """Score one input, which is given with a batch axis. Its `index` in the data seeds the random points."""
        outputs = compute_logits(self.logits_of, x, self.batch_size)
        predicted = int(self.task.predict(outputs))
        logits = outputs[0]
        undefined = {"index": index, "predicted": predicted, "score": None, "capped": False, "refuted": False}
        if predicted == self.target:
            return {**undefined, "reason": "it is of the target class"}
        if not logits.isfinite().all():
            return {**undefined, "reason": "its output is not finite"}

        rivals = self._choose_rivals(logits, predicted)
        maxima = self._sample_maxima(x, index, input_range, predicted, rivals)
        fits = [fit_end_point(rival_maxima) for rival_maxima in maxima]
        if not any(fit.end_point > 0 for fit in fits):
            return {**undefined, "reason": "the gradient is zero all around it"}

        margins = [float(logits[predicted] - logits[rival]) for rival in rivals]
        distances = [
            margin / fit.end_point if fit.end_point else np.inf for margin, fit in zip(margins, fits, strict=True)
        ]
        nearest = int(np.argmin(distances))
        fit = fits[nearest]
        return {
            **undefined,
            "score": min(self.ball.radius, distances[nearest]),
            "capped": distances[nearest] >= self.ball.radius,
            "rival": rivals[nearest],
            "margin": margins[nearest],
            "lipschitz": fit.end_point,
            "largest": float(maxima[nearest].max()),
            "shape": fit.shape,
            "ks_p": fit.p_value,
            "fallback": fit.fallback,
        }

    def mark_refuted(self, x: Tensor, estimates: list[CleverEstimate], input_range: InputRange) -> None:
        """Set `refuted` in the estimates of those inputs whose class an attack changes within less than the score."""
        rows = [row for row, estimate in enumerate(estimates) if estimate["score"]]
        scored = [estimates[row] for row in rows]
        labels = x.new_tensor([estimate["predicted"] for estimate in scored], dtype=torch.long)
        indices = x.new_tensor([estimate["index"] for estimate in scored], dtype=torch.long)
        targets = None if self.target is None else torch.full_like(labels, self.target)
        goal = AttackGoal(self.task, labels, targets, input_range, indices, self.seed)
        radii = x.new_tensor([_ATTACK_BUDGET_SHARE * estimate["score"] for estimate in scored]).clamp(min=MIN_DIVISOR)
        for row in self._attack_within(x[rows], goal, broadcast_rows(radii, x)):
            scored[row]["refuted"] = True

    def _choose_rivals(self, logits: Tensor, predicted: int) -> list[int]:
        if self.target is not None:
            return [self.target]
        ranking = logits.argsort(descending=True, stable=True).tolist()
        return [rival for rival in ranking if rival != predicted][: self.rivals]

    def _sample_maxima(
        self, x: Tensor, index: int, input_range: InputRange, predicted: int, rivals: list[int]
    ) -> np.ndarray:
        """Return the largest dual norm of each margin's gradient in each set of points, as (rivals, batches)."""
        rng = np.random.default_rng([self.seed, index])
        total = self.batches * self.samples_per_batch
        maxima = np.zeros((self.batches, len(rivals)))
        losses = [_margin_over(predicted, rival) for rival in rivals]
        for start in range(0, total, self.batch_size):
            count = min(self.batch_size, total - start)
            points = self.ball.sample(rng, count, x.numel()).to(x).view(count, *x.shape[1:])
            points.add_(x).clamp_(input_range.low, input_range.high)
            _, gradients = compute_gradients(self.logits_of, points, losses, self.batch_size)
            norms = torch.stack([row_norms(gradient, self.ball.dual_order) for gradient in gradients], dim=1)
            set_of_point = np.arange(start, start + count) // self.samples_per_batch
            np.maximum.at(maxima, set_of_point, norms.cpu().numpy())
        return maxima.T

    def _attack_within(self, x: Tensor, goal: AttackGoal, radii: Tensor) -> list[int]:
        """Return the rows on which BIM succeeds, each within its own radius.

        The `Bim` attack has one radius for all inputs, and running it on one at a time would cost as much as CLEVER.
        """
        input_range = goal.input_range
        unit_ball = Ball(self.ball.norm, 1)
        broken_rows = []
        rows = torch.arange(len(x), device=x.device)
        current = x
        for _ in range(_ATTACK_STEPS + 1):  # The last pass only judges the last step.
            if not len(rows):
                break
            logits, (gradient,) = compute_gradients(self.logits_of, current, [goal.log_odds_loss], self.batch_size)
            step = unit_ball.ascent_direction(gradient, current, input_range) / 4
            perturbation = radii * unit_ball.project((current - x) / radii + step)
            current = (x + perturbation).clamp_(input_range.low, input_range.high)
            remaining = ~goal.is_firmly_reached(logits)
            broken_rows += rows[~remaining].tolist()
            rows = rows[remaining]
            x = x[remaining]
            current = current[remaining]
            radii = radii[remaining]
            goal = goal.take(remaining)
        return broken_rows


def _margin_over(predicted: int, rival: int) -> LossFunction:
    return lambda logits, rows: logits[:, predicted] - logits[:, rival]


@dataclass(frozen=True)
class WeibullFit:
    """This is an estimate of the largest value that the sampled quantity can take."""

    end_point: float
    """It is never below the largest sample."""
    shape: float | None = None
    p_value: float | None = None
    """The p-value of the Kolmogorov-Smirnov test."""
    fallback: str | None = None
    """Why the end point is just the largest sample, if it is: "equal", "no maximum" or "rejected"."""


def fit_end_point(maxima: np.ndarray) -> WeibullFit:
    """Fit a reverse Weibull distribution to the maxima, or fall back to the largest of them.

    The best shape and scale follow from the end point, so a grid of end points covers every starting shape. The
    likelihood may rise without limit at either side, so only a peak inside the grid counts.
    """
    largest = float(maxima.max())
    spread = float(np.ptp(maxima))
    if spread <= 1e-5 * largest:
        return WeibullFit(largest, fallback="equal")
    gaps = (largest - maxima.astype(np.float64)) / spread

    likelihood, _, _ = _profile_likelihood(gaps, _EXPONENTS)
    inner = likelihood[1:-1]
    peaks = 1 + np.flatnonzero((inner > likelihood[:-2]) & (inner >= likelihood[2:]))
    if not len(peaks):
        return WeibullFit(largest, fallback="no maximum")

    exponent = _EXPONENTS[peaks[likelihood[peaks].argmax()]]
    spacing = _EXPONENTS[1] - _EXPONENTS[0]
    for _ in range(_REFINEMENTS):  # Each grid is ten times finer than the one before.
        exponents = np.linspace(exponent - spacing, exponent + spacing, 21)
        spacing /= 10
        likelihood, shapes, hazards = _profile_likelihood(gaps, exponents)
        best = int(likelihood.argmax())
        exponent = exponents[best]

    shape = float(shapes[best])
    p_value = _kolmogorov_smirnov(-np.expm1(-hazards[best]))
    if p_value < _SIGNIFICANCE:
        return WeibullFit(largest, shape, p_value, fallback="rejected")
    return WeibullFit(largest + spread * 10**exponent, shape, p_value)


def _profile_likelihood(gaps: np.ndarray, exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the shape and the scale for each end point. `gaps` are the samples' distances below the largest one.

    Returns:
        For each end point: the mean log-likelihood, the shape, and each sample's (distance / scale)^shape.
    """
    logs = np.log(gaps + 10.0 ** exponents[:, None])
    shifted_logs = logs - logs.max(1, keepdims=True)  # This keeps the powers below from overflowing.
    mean_log = shifted_logs.mean(1)
    shapes = _SHAPE_TIMES_LOG_DEVIATION / shifted_logs.std(1)
    for _ in range(_NEWTON_STEPS):  # The shape's likelihood equation is monotone, so Newton's method solves it.
        weights = np.exp(shapes[:, None] * shifted_logs)
        weights /= weights.sum(1, keepdims=True)
        weighted_mean = (weights * shifted_logs).sum(1)
        slope = (weights * shifted_logs**2).sum(1) - weighted_mean**2 + 1 / shapes**2
        shapes = np.clip(shapes - (weighted_mean - mean_log - 1 / shapes) / slope, shapes / 2, shapes * 2)
    powers = np.exp(shapes[:, None] * shifted_logs)
    mean_power = powers.mean(1)
    likelihood = np.log(shapes / mean_power) + shapes * mean_log - logs.mean(1) - 1
    return likelihood, shapes, powers / mean_power[:, None]


def _kolmogorov_smirnov(cdf_values: np.ndarray) -> float:
    """Return the p-value of a fit, given its cumulative distribution function at each sample."""
    count = len(cdf_values)
    ordered = np.sort(cdf_values)
    ranks = np.arange(count)
    statistic = np.maximum((ranks + 1) / count - ordered, ordered - ranks / count).max()
    return float(stats.kstwo.sf(statistic, count))
