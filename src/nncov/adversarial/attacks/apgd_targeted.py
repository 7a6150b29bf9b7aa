"""Implements Auto-PGD on the targeted difference-of-logits ratio (Croce and Hein 2020)."""

import torch
from torch import Tensor

from nncov.adversarial.attacks.apgd import Apgd
from nncov.adversarial.attacks.base import AttackGoal
from nncov.adversarial.gradients import LogitsFunction, compute_logits

# The ratio's denominator needs the four largest logits.
_MIN_CLASSES_FOR_RATIO = 4
_MIN_DENOMINATOR = 1e-12
# A run is a near miss if it left less than this share of the clean margin.
_NEAR_MISS_SHARE = 0.05
# When few inputs are left, their runs are made side by side up to this many, because tiny batches are slow.
_SIDE_BY_SIDE = 12
_NO_RUN = -1


def logit_ratio(logits: Tensor, lead: Tensor) -> Tensor:
    """Divide a lead in logits by how far the largest logit is above the mean of the third and the fourth.

    The result does not change when the logits are shifted or scaled. With under four classes it is the lead itself.
    """
    if logits.shape[1] < _MIN_CLASSES_FOR_RATIO:
        return lead
    first, _, third, fourth = logits.topk(_MIN_CLASSES_FOR_RATIO).values.unbind(1)
    return lead / (first - (third + fourth) / 2 + _MIN_DENOMINATOR)


class TargetedApgd(Apgd):
    """This runs Auto-PGD on the difference-of-logits ratio towards each of the likeliest other classes in turn.

    Any wrong class is a success. With a `target`, that is the only class to be tried, and the only success.
    Whether a run that comes very close succeeds depends on its random start, so near misses are tried again.

    Args:
        eps: The radius of the ball, in input units.
        steps: The most steps in a run.
        rivals: The number of other classes to try.
        retries: The most further runs for an input that had near misses. With 0, this is the published attack.
        norm: "inf" or "2".
        target: A class index, "next", "random", "second" or "least".
    """

    name = "apgd-t"

    def __init__(
        self,
        eps: float,
        steps: int = 100,
        rivals: int = 9,
        retries: int = 9,
        norm: str = "inf",
        target: str | None = None,
    ) -> None:
        super().__init__(eps, steps, norm, target)
        self.rivals = rivals
        self.retries = retries
        self._check("rivals", 1)
        self._check("retries", 0, 1000)

    def search(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> tuple[Tensor, Tensor]:
        assert goal.clean_logits is not None
        if goal.targets is None:
            others = goal.clean_logits.scatter(1, goal.labels[:, None], -torch.inf)
            rivals = others.topk(min(self.rivals, others.shape[1] - 1)).indices
        else:
            rivals = goal.targets[:, None]
        adversarial, succeeded, margins = self._make_runs(logits_of, x, goal, rivals, 0, batch_size)

        is_near = (margins < _NEAR_MISS_SHARE * goal.margin_loss(goal.clean_logits)[:, None]) & ~succeeded[:, None]
        # An input's near misses take turns, starting with the nearest.
        counts = is_near.sum(1, keepdim=True)
        turns = torch.arange(self.retries, device=x.device) % counts.clamp(min=1)
        plan = rivals.gather(1, margins.argsort(dim=1).gather(1, turns)).masked_fill(counts == 0, _NO_RUN)
        retried, retry_succeeded, _ = self._make_runs(logits_of, x, goal, plan, rivals.shape[1], batch_size)
        adversarial[retry_succeeded] = retried[retry_succeeded]
        return adversarial, succeeded | retry_succeeded

    def _make_runs(
        self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, plan: Tensor, first_run: int, batch_size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run towards the classes in each input's row of `plan`, until one of those runs succeeds.

        Returns:
            Each input's earliest success or else its first try, which inputs succeeded, and the margin after each run.
        """
        adversarial = x.clone()
        succeeded = x.new_zeros(len(x), dtype=torch.bool)
        margins = x.new_full(plan.shape, torch.inf)
        column = 0
        while column < plan.shape[1]:
            rows = (~succeeded & (plan[:, column] != _NO_RUN)).nonzero()[:, 0]
            if not len(rows):
                break
            # The first run succeeds most often, so the others wait for it.
            width = max(1, _SIDE_BY_SIDE // len(rows)) if first_run + column else 1
            columns = range(column, min(column + width, plan.shape[1]))
            start = torch.cat([self._draw_start(x[rows], goal.take(rows), first_run + each) for each in columns])
            rivals = torch.cat([plan[rows, each] for each in columns])
            repeated = rows.repeat(len(columns))
            outcomes = self._ascend_towards(logits_of, x[repeated], start, goal.take(repeated), rivals, batch_size)
            for each, points, reached, margin in zip(
                columns, *(part.split(len(rows)) for part in outcomes), strict=True
            ):
                is_kept = (reached & ~succeeded[rows]) | (each == 0)
                adversarial[rows[is_kept]] = points[is_kept]
                succeeded[rows] |= reached
                margins[rows, each] = margin.to(margins)
            column = columns.stop
        return adversarial, succeeded, margins

    def _ascend_towards(
        self, logits_of: LogitsFunction, x: Tensor, start: Tensor, goal: AttackGoal, rivals: Tensor, batch_size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Make one run towards each input's rival. Return the points, which succeeded, and the margins that remain."""

        def ratio(logits: Tensor, rows: Tensor) -> Tensor:
            if goal.targets is not None:
                return logit_ratio(logits, -goal.take(rows).margin_loss(logits))
            lead = logits.gather(1, rivals[rows, None]) - logits.gather(1, goal.labels[rows, None])
            return logit_ratio(logits, lead[:, 0])

        points, succeeded = self._ascend(logits_of, x, start, goal, ratio, batch_size)
        return points, succeeded, goal.margin_loss(compute_logits(logits_of, points, batch_size))
