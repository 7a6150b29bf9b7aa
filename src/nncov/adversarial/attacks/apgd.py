"""Implements Auto-PGD (Croce and Hein 2020), which is PGD with a step size that adapts."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.attacks.search import BallSearch
from nncov.adversarial.gradients import LogitsFunction, compute_gradients
from nncov.adversarial.norms import Ball, broadcast_rows

RowLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps the logits of some inputs, and the positions of those inputs in a run, to the losses to maximise."""

# The new step has this weight, and the last step has the rest.
_NEW_STEP_WEIGHT = 0.75
# The step size is halved unless this share of the steps since the last check raised the loss.
_MIN_RISING_SHARE = 0.75
# The intervals between checks are in percent of all steps.
_FIRST_INTERVAL = 22
_INTERVAL_DECREASE = 3
_MIN_INTERVAL = 6


def check_intervals(steps: int) -> dict[int, int]:
    """Return the steps after which progress is checked, each with the number of steps since the check before it."""
    intervals = {}
    last_check = 0
    percent = interval = _FIRST_INTERVAL
    while (check := -(-percent * steps // 100)) < steps:
        if check > last_check:
            intervals[check] = check - last_check
        last_check = check
        interval = max(interval - _INTERVAL_DECREASE, _MIN_INTERVAL)
        percent += interval
    return intervals


@dataclass
class _AscentState:
    """Every tensor here has a row for each input that is still under attack."""

    rows: Tensor
    """The inputs' positions among all that are attacked."""
    x: Tensor
    current: Tensor
    previous: Tensor
    gradient: Tensor
    loss: Tensor
    best: Tensor
    """The point with the highest loss so far."""
    best_gradient: Tensor
    best_loss: Tensor
    step_size: Tensor
    rising_steps: Tensor
    """The number of steps since the last check that raised the loss."""
    best_loss_at_check: Tensor
    halved_at_check: Tensor

    @classmethod
    def at_start(cls, x: Tensor, start: Tensor, loss: Tensor, gradient: Tensor, step_size: float) -> "_AscentState":
        return cls(
            rows=torch.arange(len(x), device=x.device),
            x=x,
            current=start,
            previous=start,
            gradient=gradient,
            loss=loss,
            best=start,
            best_gradient=gradient,
            best_loss=loss,
            step_size=torch.full_like(loss, step_size),
            rising_steps=torch.zeros_like(loss),
            best_loss_at_check=loss,
            halved_at_check=torch.zeros_like(loss, dtype=torch.bool),
        )

    def take(self, rows: Tensor) -> "_AscentState":
        """Return the state of some of the inputs."""
        return _AscentState(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def move_to(self, point: Tensor, loss: Tensor, gradient: Tensor) -> None:
        self.rising_steps += loss > self.loss
        self.previous = self.current
        self.current = point
        self.loss = loss
        self.gradient = gradient
        is_best = loss > self.best_loss
        self.best = _choose_rows(is_best, point, self.best)
        self.best_gradient = _choose_rows(is_best, gradient, self.best_gradient)
        self.best_loss = torch.where(is_best, loss, self.best_loss)

    def check_progress(self, interval: int) -> None:
        """Halve the step and go back to the best point, where the last `interval` steps did too little."""
        oscillates = self.rising_steps < _MIN_RISING_SHARE * interval
        is_stuck = ~self.halved_at_check & (self.best_loss <= self.best_loss_at_check)
        halve = oscillates | is_stuck
        self.step_size = torch.where(halve, self.step_size / 2, self.step_size)
        self.current = _choose_rows(halve, self.best, self.current)
        self.gradient = _choose_rows(halve, self.best_gradient, self.gradient)
        self.loss = torch.where(halve, self.best_loss, self.loss)
        self.rising_steps.zero_()
        self.best_loss_at_check = self.best_loss
        self.halved_at_check = halve


def _choose_rows(condition: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    return torch.where(broadcast_rows(condition, chosen), chosen, others)


class Apgd(BallSearch):
    """Auto-PGD climbs the cross-entropy with momentum, and halves each input's step size when its progress stalls.

    Args:
        eps: The radius of the ball, in input units.
        steps: The most steps for an input.
        norm: "inf" or "2".
        target: A class index, "next", "random", "second" or "least". Without one, any other class will do.
    """

    name = "apgd"

    def __init__(self, eps: float, steps: int = 100, norm: str = "inf", target: str | None = None) -> None:
        super().__init__(eps, norm, target)
        self.steps = steps
        self._check("steps", 1, 1_000_000)

    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        # The log-odds rise and fall with the cross-entropy, so the steps are the same, but they never saturate.
        def log_odds(logits: Tensor, rows: Tensor) -> Tensor:
            return goal.take(rows).log_odds_loss(logits, slice(None))

        return self._ascend(logits_of, x, self._draw_start(x, goal, run=0), goal, log_odds, batch_size)

    def _draw_start(self, x: Tensor, goal: AttackGoal, run: int) -> Tensor:
        """Return a uniform point of the ball around each input. Every run has other points."""
        ball = self._usable_ball(goal.input_range)
        offsets = [ball.sample(rng, 1, x[0].numel()) for rng in goal.random_generators(f"{self.name} {run}")]
        return _project(x + torch.cat(offsets).to(x).view_as(x), x, ball, goal)

    def _ascend(
        self, logits_of: LogitsFunction, x: Tensor, start: Tensor, goal: AttackGoal, loss_of: RowLoss, batch_size: int
    ) -> tuple[Tensor, Tensor]:
        """Make one run. Return each input's first success, or else its point of highest loss, and which succeeded."""
        ball = self._usable_ball(goal.input_range)
        intervals = check_intervals(self.steps)
        adversarial = x.clone()
        succeeded = x.new_zeros(len(x), dtype=torch.bool)

        def evaluate(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            losses = [lambda logits, batch: loss_of(logits, rows[batch])]
            logits, (gradient,) = compute_gradients(logits_of, points, losses, batch_size)
            return logits, loss_of(logits, rows).nan_to_num(-torch.inf), gradient

        logits, loss, gradient = evaluate(start, torch.arange(len(x), device=x.device))
        state = _AscentState.at_start(x, start, loss, gradient, step_size=2 * ball.radius)
        for step in range(self.steps + 1):
            finished = self._confirm(logits_of, state.current, logits, state.x, goal, batch_size)
            if finished.any():
                adversarial[state.rows[finished]] = state.current[finished]
                succeeded[state.rows[finished]] = True
                state = state.take(~finished)
                goal = goal.take(~finished)
            if step == self.steps or not len(state.rows):
                break
            if step in intervals:
                state.check_progress(intervals[step])
            point = _next_point(state, ball, goal, with_momentum=step > 0)
            logits, loss, gradient = evaluate(point, state.rows)
            state.move_to(point, loss, gradient)
        adversarial[state.rows] = state.best
        return adversarial, succeeded


def _next_point(state: _AscentState, ball: Ball, goal: AttackGoal, with_momentum: bool) -> Tensor:
    direction = ball.ascent_direction(state.gradient, state.current, goal.input_range)
    step_size = broadcast_rows(state.step_size, direction).to(direction)
    point = _project(state.current.addcmul(direction, step_size), state.x, ball, goal)
    if not with_momentum:
        return point
    point = state.current.lerp(point, _NEW_STEP_WEIGHT).add_(state.current - state.previous, alpha=1 - _NEW_STEP_WEIGHT)
    return _project(point, state.x, ball, goal)


def _project(point: Tensor, x: Tensor, ball: Ball, goal: AttackGoal) -> Tensor:
    """Move a point, which is overwritten, into the ball around `x` and into the bounds."""
    return ball.project(point.sub_(x)).add_(x).clamp_(goal.input_range.low, goal.input_range.high)
