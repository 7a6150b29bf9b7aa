"""Implements projected gradient descent (Madry et al.), and its special cases BIM and FGSM."""

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.gradients import LogitsFunction, compute_gradients
from nncov.adversarial.norms import Ball, parse_norm, project_to_valid


class Pgd(Attack):
    """Projected gradient descent takes steps up the cross-entropy, and projects each into the ball.

    Args:
        eps: The radius of the ball, in input units.
        steps: The number of steps.
        step: The length of a step. By default it is a quarter of `eps`.
        random_start: Whether to start from a uniform point of the ball, rather than from the input.
        norm: "inf", "2" or "1".
        target: A class index, "next", "random", "second" or "least". Without one, any other class will do.
        stop: Whether to finish an input at its first success. That is faster, and gives less confident examples.
        exact: Whether to use a loss whose gradient does not suffer when a probability is rounded to 1.
    """

    name = "pgd"
    ball: Ball

    def __init__(
        self,
        eps: float,
        steps: int = 20,
        step: float | None = None,
        random_start: bool = True,
        norm: str = "inf",
        target: str | None = None,
        stop: bool = False,
        exact: bool = False,
    ) -> None:
        self.eps = eps
        self.steps = steps
        self.step = step
        self.random_start = random_start
        self.norm = parse_norm(norm)
        self.target = target
        self.stop = stop
        self.exact = exact
        self._check("eps", 0)
        self._check("steps", 1, 1_000_000)
        if step is not None:
            self._check("step", 0)
        self._check_target()
        self.ball = Ball(self.norm, eps)

    def propose(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> Tensor:
        input_range = goal.input_range
        step_size = self.eps / 4 if self.step is None else self.step
        adversarial = x.clone()
        current = self._draw_start(x, goal) if self.random_start else x
        # With `stop`, finished inputs are dropped from `x`, `current` and `goal`. These rows are the remaining ones.
        rows = torch.arange(len(x), device=x.device)
        for _ in range(self.steps):
            # A success only counts after rounding, so with `stop` the model sees the rounded input.
            candidates = project_to_valid(current, x, input_range, self.ball) if self.stop else current
            loss = goal.log_odds_loss if self.exact else goal.cross_entropy_loss
            logits, (gradient,) = compute_gradients(logits_of, candidates, [loss], batch_size)
            if self.stop:
                succeeded = goal.is_firmly_reached(logits)
                if succeeded.any():
                    adversarial[rows[succeeded]] = candidates[succeeded]
                    if succeeded.all():
                        return adversarial
                    remaining = ~succeeded
                    rows = rows[remaining]
                    x = x[remaining]
                    current = current[remaining]
                    gradient = gradient[remaining]
                    goal = goal.take(remaining)
            moved = current.add(self.ball.ascent_direction(gradient, current, input_range), alpha=step_size)
            current = self.ball.project(moved.sub_(x)).add_(x).clamp_(input_range.low, input_range.high)
        adversarial[rows] = current
        return adversarial

    def _draw_start(self, x: Tensor, goal: AttackGoal) -> Tensor:
        """Return a uniform point of the ball around each input, clipped to the bounds."""
        offsets = torch.cat([self.ball.sample(rng, 1, x[0].numel()) for rng in goal.random_generators("start")])
        return (x + offsets.to(x).view_as(x)).clamp_(goal.input_range.low, goal.input_range.high)


class Bim(Pgd):
    """The basic iterative method (Kurakin et al.) is PGD that starts from the input itself."""

    name = "bim"

    def __init__(
        self,
        eps: float,
        steps: int = 10,
        step: float | None = None,
        norm: str = "inf",
        target: str | None = None,
        stop: bool = False,
        exact: bool = False,
    ) -> None:
        super().__init__(eps, steps, step, random_start=False, norm=norm, target=target, stop=stop, exact=exact)


class Fgsm(Pgd):
    """The fast gradient sign method (Goodfellow et al.) spends the whole budget in one step."""

    name = "fgsm"

    def __init__(self, eps: float, norm: str = "inf", target: str | None = None, exact: bool = False) -> None:
        super().__init__(eps, steps=1, step=eps, random_start=False, norm=norm, target=target, exact=exact)
