"""FGSM (Goodfellow et al.), BIM (Kurakin et al.) and PGD (Madry et al.)."""

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal, project_to_valid
from nncov.adversarial.classifier import Classifier
from nncov.adversarial.norms import Ball, norm_name


class Pgd(Attack):
    """`steps` steps of `step` (eps/4 by default) up the cross-entropy, each projected into the ball.

    With `stop`, an input is finished at its first success. That is faster, and its examples are less confident.
    With `exact`, the gradient does not suffer from the rounding of a probability to 1.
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
        self.eps, self.steps, self.step, self.random_start = eps, steps, step, random_start
        self.norm, self.target, self.stop, self.exact = norm_name(norm), target, stop, exact
        self._check("eps", 0)
        self._check("steps", 1, 1_000_000)
        if step is not None:
            self._check("step", 0)
        self._check_target()
        self.ball = Ball(self.norm, eps)

    def propose(self, model: Classifier, x: Tensor, goal: AttackGoal) -> Tensor:
        ball, scale = self.ball, goal.scale
        step = self.eps / 4 if self.step is None else self.step
        now, result, rows = x, x.clone(), torch.arange(len(x), device=x.device)
        if self.random_start:
            starts = torch.cat([ball.sample(rng, 1, x[0].numel()) for rng in goal.generators("start")])
            now = (x + starts.to(x).view_as(x)).clamp_(scale.low, scale.high)
        for _ in range(self.steps):
            tried = project_to_valid(now, x, scale, ball) if self.stop else now
            logits, (gradient,) = model.gradients(tried, goal.exact_entropy if self.exact else goal.usual_entropy)
            if self.stop and (done := goal.firmly_reached(logits)).any():
                result[rows[done]] = tried[done]
                now, x, gradient, rows, goal = now[~done], x[~done], gradient[~done], rows[~done], goal.take(~done)
                if not len(rows):
                    break
            moved = now.add(ball.steepest(gradient, now, scale), alpha=step)
            now = ball.project(moved.sub_(x)).add_(x).clamp_(scale.low, scale.high)
        result[rows] = now
        return result


class Bim(Pgd):
    """PGD from the input itself."""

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
        super().__init__(eps, steps, step, False, norm, target, stop, exact)


class Fgsm(Pgd):
    """One step of the whole budget."""

    name = "fgsm"

    def __init__(self, eps: float, norm: str = "inf", target: str | None = None, exact: bool = False) -> None:
        super().__init__(eps, 1, eps, False, norm, target, exact=exact)
