"""The Jacobian saliency map attack (Papernot et al.), with its search over pairs of features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal, project_to_valid, runner_up
from nncov.adversarial.classifier import Classifier
from nncov.errors import UsageError

MAX_CANDIDATES = 512
PAIRS_AT_ONCE = 2**22


class Jsma(Attack):
    """Adds `theta` of the range to the best pair of features, until success or until `gamma` of them have changed.

    The published rule weighs all other classes alike, however far behind they are. With `refine`, an input on
    which it fails is tried again with them weighed by their probability, and needless changes are undone.
    """

    name = "jsma"

    def __init__(self, theta: float = 1.0, gamma: float = 0.1, target: str | None = None, refine: bool = True) -> None:
        self.theta, self.gamma, self.target, self.refine = theta, gamma, target, refine
        self._check("theta", -1, 1)
        self._check("gamma", 0, 1)
        self._check_target()
        if abs(theta) < 1 / 255:
            raise UsageError(f"jsma: theta must be at least 1/255 in size, not {theta}.")

    def propose(self, model: Classifier, x: Tensor, goal: AttackGoal) -> Tensor:
        aims = runner_up(model.logits(x), goal.labels) if goal.targets is None else goal.targets
        found, done = self._grow(model, x, goal, aims, weighed=False)
        if self.refine:
            rest = ~done
            found[rest], done[rest] = self._grow(model, x[rest], goal.take(rest), aims[rest], weighed=True)
            found[done] = _pruned(model, x[done], found[done], goal.take(done))
        return found

    def _grow(
        self, model: Classifier, x: Tensor, goal: AttackGoal, aims: Tensor, weighed: bool
    ) -> tuple[Tensor, Tensor]:
        """The changed inputs, and which of them succeed."""
        scale, size, sign = goal.scale, x.shape[1:].numel(), 1 if self.theta > 0 else -1
        if (most := int(self.gamma * size + 1e-9)) < 2:
            raise UsageError(f"jsma changes pairs, and gamma allows {most} of {size} features. Raise it.")
        start, now = x.flatten(1), x.flatten(1).clone()
        step = sign * max(abs(self.theta) * scale.span, scale.step or 0)
        rows = torch.arange(len(x), device=x.device)
        done = torch.zeros_like(rows, dtype=torch.bool)
        while len(rows):
            values = now[rows]
            logits, a, b = _derivatives(model, values.view(-1, *x.shape[1:]), aims[rows], weighed)
            free = values < scale.high if sign > 0 else values > scale.low
            done[rows] = goal.take(rows).firmly_reached(logits)
            going = ~done[rows] & (free.sum(1) > 1) & ((values != start[rows]).sum(1) + 2 <= most)
            if len(rows := rows[going]):
                at = rows[:, None], best_pairs(sign * a[going], sign * b[going], free[going])
                now[at] = project_to_valid(now[at] + step, now[at], scale)
        return now.view(x.shape), done


def best_pairs(a: Tensor, b: Tensor, free: Tensor) -> Tensor:
    """For each row, the two free features with the largest -A B among those whose sums have A > 0 > B.

    If no pair qualifies, the two with the largest a - b. A feature that two others beat on both counts can be
    swapped for one of them, so only the rest are paired: few, and the search stays exact.
    """
    up, down = a.masked_fill(~free, -torch.inf), (-b).masked_fill(~free, -torch.inf)
    order = up.argsort(1, descending=True)
    rising = down.gather(1, order)
    best_before = F.pad(rising.cummax(1).values[:, :-1], (1, 0), value=-torch.inf)
    second_before = F.pad(rising.minimum(best_before).cummax(1).values[:, :-1], (1, 0), value=-torch.inf)
    kept = torch.zeros_like(free).scatter_(1, order, rising > second_before)
    count = max(2, min(MAX_CANDIDATES, int(kept.sum(1).max())))
    candidates = (up + down).masked_fill(~kept, -torch.inf).topk(count).indices
    pairs = (up + down).topk(2).indices
    for rows in torch.arange(len(a), device=a.device).split(max(1, PAIRS_AT_ONCE // count**2)):
        own = candidates[rows]
        sums = [
            (v[:, :, None] + v[:, None]).clamp_(min=0) for v in (up[rows].gather(1, own), down[rows].gather(1, own))
        ]
        saliency = sums[0].mul_(sums[1])
        saliency.diagonal(dim1=1, dim2=2).zero_()
        top, where = saliency.flatten(1).max(1)
        found = own.gather(1, torch.stack([where // count, where % count], dim=1))
        pairs[rows] = torch.where(top[:, None] > 0, found, pairs[rows])
    return pairs


def _derivatives(model: Classifier, x: Tensor, aims: Tensor, weighed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, and the derivatives of the aimed logit and of the others together."""

    def others(logits: Tensor, rows: slice) -> Tensor:
        rest = logits.scatter(1, aims[rows, None], -torch.inf if weighed else 0)
        return rest.logsumexp(1) if weighed else rest

    logits, (a, b) = model.gradients(x, lambda logits, rows: logits.gather(1, aims[rows, None]), others)
    return logits, a.flatten(1), b.flatten(1)


def _pruned(model: Classifier, x: Tensor, found: Tensor, goal: AttackGoal) -> Tensor:
    """Undoes the change that the gradient says matters least, for as long as the attack still succeeds."""
    start, best, tried = x.flatten(1), found.flatten(1).clone(), found.flatten(1).clone()
    rows = torch.arange(len(x), device=x.device)
    while len(rows):
        own = goal.take(rows)
        logits, (gradient,) = model.gradients(tried[rows].view(-1, *x.shape[1:]), own.margin)
        holds = own.firmly_reached(logits)
        rows, gradient = rows[holds], gradient[holds].flatten(1)
        best[rows] = tried[rows]
        back = start[rows] - best[rows]
        least = (gradient * back).masked_fill_(back == 0, torch.inf).argmin(1)
        tried[rows, least] = start[rows, least]
        rows = rows[(back != 0).sum(1) > 1]
    return best.view(x.shape)
