"""Implements the standard evaluation of Croce and Hein 2020, without its FAB attack."""

from functools import partial

from torch import Tensor

from nncov.adversarial.attacks.apgd import Apgd, TargetedApgd
from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.attacks.search import NO_SUCCESS, BallSearch, search_in_turn
from nncov.adversarial.attacks.square import Square
from nncov.adversarial.gradients import LogitsFunction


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
        """Return the changed inputs, and for each the position of the stage that succeeded, or `NO_SUCCESS`."""
        searches = [partial(stage.search, logits_of, batch_size=batch_size) for stage in self.stages]
        return search_in_turn(searches, x, goal)

    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        adversarial, positions = self.search_in_stages(logits_of, x, goal, batch_size)
        return adversarial, positions != NO_SUCCESS
