"""Estimates the distance from an input to another class with CLEVER (Weng et al.), and tests it with an attack."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.gradients import LogitsFunction, LossFunction, compute_gradients, compute_logits
from nncov.adversarial.norms import MIN_DIVISOR, Ball, broadcast_rows, row_norms
from nncov.adversarial.weibull import fit_end_point
from nncov.data.input_range import InputRange
from nncov.tasks.classification import Classification

# The attack's budget is this share of the score, so that rounding cannot refute an exact score.
_ATTACK_BUDGET_SHARE = 0.99
_ATTACK_STEPS = 20

CleverEstimate = dict[str, Any]
"""One input's entry in `CleverScores.inputs`. Its keys are part of the JSON of `robustness`."""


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
