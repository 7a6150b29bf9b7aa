"""Implements Auto-PGD (Croce and Hein 2020), on the cross-entropy and on the targeted difference-of-logits ratio."""

from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.attacks.search import NO_SUCCESS, BallSearch, search_in_turn
from nncov.adversarial.gradients import LogitsFunction, compute_gradients
from nncov.adversarial.norms import Ball, broadcast_rows

# The new step has this weight, and the last step has the rest.
_NEW_STEP_WEIGHT = 0.75
# The step size is halved unless this share of the steps since the last check raised the loss.
_MIN_RISING_SHARE = 0.75
# The intervals between checks are in percent of all steps.
_FIRST_INTERVAL = 22
_INTERVAL_DECREASE = 3
_MIN_INTERVAL = 6
# The ratio's denominator needs the four largest logits.
_MIN_CLASSES_FOR_RATIO = 4
_MIN_DENOMINATOR = 1e-12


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


def logit_ratio(logits: Tensor, lead: Tensor) -> Tensor:
    """Divide a lead in logits by how far the largest logit is above the mean of the third and the fourth.

    The result does not change when the logits are shifted or scaled. With under four classes it is the lead itself.
    """
    if logits.shape[1] < _MIN_CLASSES_FOR_RATIO:
        return lead
    first, _, third, fourth = logits.topk(_MIN_CLASSES_FOR_RATIO).values.unbind(1)
    return lead / (first - (third + fourth) / 2 + _MIN_DENOMINATOR)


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
        return self._ascend(logits_of, x, goal, batch_size, rank=0)

    def _loss(self, goal: AttackGoal, rank: int, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the loss to maximise in the run with the number `rank`."""
        # The log-odds rise and fall with the cross-entropy, so the steps are the same, but they never saturate.
        return goal.log_odds_loss(logits, rows)

    def _ascend(
        self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int, rank: int
    ) -> tuple[Tensor, Tensor]:
        """Make one run from a random start. Return each input's first success, or else its point of highest loss."""
        ball = self._usable_ball(goal.input_range)
        intervals = check_intervals(self.steps)
        adversarial = x.clone()
        succeeded = x.new_zeros(len(x), dtype=torch.bool)

        def evaluate(points: Tensor, goal: AttackGoal) -> tuple[Tensor, Tensor, Tensor]:
            loss = partial(self._loss, goal, rank)
            logits, (gradient,) = compute_gradients(logits_of, points, [loss], batch_size)
            return logits, loss(logits).nan_to_num(-torch.inf), gradient

        offsets = [ball.sample(rng, 1, x[0].numel()) for rng in goal.random_generators(f"{self.name} {rank}")]
        start = _project(x + torch.cat(offsets).to(x).view_as(x), x, ball, goal)
        logits, loss, gradient = evaluate(start, goal)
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
            logits, loss, gradient = evaluate(point, goal)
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


class TargetedApgd(Apgd):
    """This runs Auto-PGD on the difference-of-logits ratio towards each of the likeliest other classes in turn.

    Any wrong class is a success. With a `target`, there is one run, and only that class is a success.

    Args:
        eps: The radius of the ball, in input units.
        steps: The most steps towards each class.
        rivals: The number of other classes to try.
        norm: "inf" or "2".
        target: A class index, "next", "random", "second" or "least".
    """

    name = "apgd-t"

    def __init__(
        self, eps: float, steps: int = 100, rivals: int = 9, norm: str = "inf", target: str | None = None
    ) -> None:
        super().__init__(eps, steps, norm, target)
        self.rivals = rivals
        self._check("rivals", 1)

    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        assert goal.clean_logits is not None
        runs = min(self.rivals, goal.clean_logits.shape[1] - 1) if goal.targets is None else 1
        searches = [partial(self._ascend, logits_of, batch_size=batch_size, rank=rank) for rank in range(runs)]
        adversarial, positions = search_in_turn(searches, x, goal)
        return adversarial, positions != NO_SUCCESS

    def _loss(self, goal: AttackGoal, rank: int, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        if goal.targets is not None:
            return logit_ratio(logits, -goal.margin_loss(logits, rows))
        assert goal.clean_logits is not None
        labels = goal.labels[rows, None]
        rivals = goal.clean_logits[rows].scatter(1, labels, -torch.inf).topk(rank + 1).indices[:, rank:]
        return logit_ratio(logits, (logits.gather(1, rivals) - logits.gather(1, labels))[:, 0])
