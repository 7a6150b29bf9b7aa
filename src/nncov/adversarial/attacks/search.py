"""Holds what APGD, Square and `auto` share: each searches a ball, and finishes an input at its first success."""

import math
from abc import abstractmethod

from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.gradients import LogitsFunction, compute_logits
from nncov.adversarial.norms import Ball, parse_norm, project_to_valid
from nncov.data.input_range import InputRange
from nncov.errors import UsageError


class BallSearch(Attack):
    """This is an attack in the L-infinity or L2 ball that knows which of its proposals succeed."""

    ball: Ball

    def __init__(self, eps: float, norm: str, target: str | None) -> None:
        self.eps = eps
        self.norm = parse_norm(norm)
        self.target = target
        self._check("eps", 0)
        self._check_target()
        if self.norm == "1":
            raise UsageError(f"{self.name}: norm must be inf or 2, not 1. For the L1 norm, use pgd:norm=1.")
        self.ball = Ball(self.norm, eps)

    @abstractmethod
    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return a changed copy of each input, and whether it is a success even after rounding."""

    def propose(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> Tensor:
        return self.search(logits_of, x, goal, batch_size)[0]

    def _usable_ball(self, input_range: InputRange) -> Ball:
        """Return the ball without the part that rounding would take away, so that its corners are valid inputs."""
        if self.norm != "inf" or input_range.step is None:
            return self.ball
        # The slack keeps a radius such as 8/255 from coming out as just under 8 steps.
        return Ball("inf", math.floor(self.eps / input_range.step * (1 + 1e-6)) * input_range.step)

    def _confirm(
        self, logits_of: LogitsFunction, points: Tensor, logits: Tensor, x: Tensor, goal: AttackGoal, batch_size: int
    ) -> Tensor:
        """Return which points, whose `logits` are given, are successes that survive being rounded as the data is."""
        succeeded = goal.is_firmly_reached(logits)
        if goal.input_range.step is None or not succeeded.any():
            return succeeded
        rows = succeeded.nonzero()[:, 0]
        rounded = project_to_valid(points[rows], x[rows], goal.input_range, self.ball)
        succeeded[rows] = goal.take(rows).is_firmly_reached(compute_logits(logits_of, rounded, batch_size))
        return succeeded
