"""Implements the standard evaluation of Croce and Hein 2020, without its FAB attack."""

import torch
from torch import Tensor

from nncov.adversarial.attacks.apgd import Apgd
from nncov.adversarial.attacks.apgd_targeted import TargetedApgd
from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.attacks.search import BallSearch
from nncov.adversarial.attacks.square import Square
from nncov.adversarial.gradients import LogitsFunction

NO_SUCCESS = -1


class Auto(BallSearch):
    """This runs APGD, targeted APGD and Square, each on the inputs that the earlier ones left right.

    Args:
        eps: The radius of the ball, in input units.
        steps: The most steps in each run of APGD.
        queries: The most queries of Square.
        norm: "inf" or "2".
        target: A class index, "next", "random", "second" or "least". Without one, any other class will do.
    """

    name = "auto"
    searches_without_gradients = True

    def __init__(
        self, eps: float, steps: int = 100, queries: int = 5000, norm: str = "inf", target: str | None = None
    ) -> None:
        super().__init__(eps, norm, target)
        self.steps = steps
        self.queries = queries
        self._check("steps", 1, 1_000_000)
        self._check("queries", 1, 1_000_000)
        self.stages: tuple[BallSearch, ...] = (
            Apgd(eps, steps, norm=norm, target=target),
            TargetedApgd(eps, steps, norm=norm, target=target),
            Square(eps, queries, norm=norm, target=target),
        )

    def without_gradients(self) -> "Auto":
        """Return a copy that has only the stages which a model without gradients allows."""
        reduced = Auto(self.eps, self.steps, self.queries, self.norm, self.target)
        reduced.stages = tuple(stage for stage in self.stages if not stage.needs_gradients)
        reduced.needs_gradients = False
        return reduced

    def search_in_stages(
        self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int
    ) -> tuple[Tensor, Tensor]:
        """Return the changed inputs, and for each the position of the stage that succeeded, or `NO_SUCCESS`.

        Where no stage succeeded, the changed input is the first stage's best try.
        """
        adversarial, succeeded = self.stages[0].search(logits_of, x, goal, batch_size)
        positions = torch.where(succeeded, 0, NO_SUCCESS)
        for position, stage in enumerate(self.stages[1:], 1):
            rows = (positions == NO_SUCCESS).nonzero()[:, 0]
            if not len(rows):
                break
            proposed, succeeded = stage.search(logits_of, x[rows], goal.take(rows), batch_size)
            adversarial[rows[succeeded]] = proposed[succeeded]
            positions[rows[succeeded]] = position
        return adversarial, positions

    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        adversarial, positions = self.search_in_stages(logits_of, x, goal, batch_size)
        return adversarial, positions != NO_SUCCESS
