"""Implements the Jacobian saliency map attack (Papernot et al.), with its search over pairs of features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal, best_other_class
from nncov.adversarial.gradients import LogitsFunction, LossFunction, compute_gradients, compute_logits
from nncov.adversarial.norms import project_to_valid
from nncov.errors import UsageError

# At most this many features of an input are paired with each other.
_MAX_CANDIDATES = 512
# This bounds the memory of the saliency maps.
_MAX_PAIRS_AT_ONCE = 2**22


class Jsma(Attack):
    """This keeps changing the most salient pair of features, until it succeeds or has changed too many.

    Args:
        theta: The share of the input range that is added to both features. It may be negative.
        gamma: The largest share of the features that may change.
        target: A class index, "next", "random", "second" or "least". Without one, any other class will do, and
            the attack aims at the runner-up.
        refine: The published rule weighs all other classes alike, however far behind they are. With `refine`, an
            input on which it fails is tried again with them weighed by their probability, and needless changes are
            undone.
    """

    name = "jsma"

    def __init__(self, theta: float = 1.0, gamma: float = 0.1, target: str | None = None, refine: bool = True) -> None:
        self.theta = theta
        self.gamma = gamma
        self.target = target
        self.refine = refine
        self._check("theta", -1, 1)
        self._check("gamma", 0, 1)
        self._check_target()
        if abs(theta) < 1 / 255:
            raise UsageError(f"jsma: theta must be at least 1/255 in size, not {theta}.")

    def propose(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> Tensor:
        targets = goal.targets
        if targets is None:
            targets = best_other_class(compute_logits(logits_of, x, batch_size), goal.labels)
        adversarial, succeeded = self._change_pairs(logits_of, x, goal, targets, batch_size, by_probability=False)
        if self.refine:
            failed = ~succeeded
            adversarial[failed], succeeded[failed] = self._change_pairs(
                logits_of, x[failed], goal.take(failed), targets[failed], batch_size, by_probability=True
            )
            adversarial[succeeded] = _undo_needless_changes(
                logits_of, x[succeeded], adversarial[succeeded], goal.take(succeeded), batch_size
            )
        return adversarial

    def _change_pairs(
        self,
        logits_of: LogitsFunction,
        x: Tensor,
        goal: AttackGoal,
        targets: Tensor,
        batch_size: int,
        by_probability: bool,
    ) -> tuple[Tensor, Tensor]:
        """Change one pair of features at a time, and return the changed inputs and which of them succeed."""
        input_range = goal.input_range
        features = x.shape[1:].numel()
        max_changed = int(self.gamma * features + 1e-9)
        if max_changed < 2:
            raise UsageError(
                f"jsma changes pairs of features, and gamma allows {max_changed} of {features}. Raise gamma."
            )
        sign = 1 if self.theta > 0 else -1
        step = sign * max(abs(self.theta) * input_range.span, input_range.step or 0)
        clean = x.flatten(1)
        adversarial = clean.clone()
        rows = torch.arange(len(x), device=x.device)
        succeeded = torch.zeros_like(rows, dtype=torch.bool)
        while len(rows):
            current = adversarial[rows]
            losses = _saliency_losses(targets[rows], by_probability)
            logits, gradients = compute_gradients(logits_of, current.view(-1, *x.shape[1:]), losses, batch_size)
            succeeded[rows] = goal.take(rows).is_firmly_reached(logits)
            unsaturated = current < input_range.high if sign > 0 else current > input_range.low
            within_budget = (current != clean[rows]).sum(1) + 2 <= max_changed
            remaining = ~succeeded[rows] & (unsaturated.sum(1) > 1) & within_budget
            rows = rows[remaining]
            if not len(rows):
                break
            target_gradient, others_gradient = (sign * gradient.flatten(1)[remaining] for gradient in gradients)
            pairs = find_salient_pairs(target_gradient, others_gradient, unsaturated[remaining])
            values = adversarial[rows[:, None], pairs]
            adversarial[rows[:, None], pairs] = project_to_valid(values + step, values, input_range)
        return adversarial.view(x.shape), succeeded


def _saliency_losses(targets: Tensor, by_probability: bool) -> list[LossFunction]:
    """Return the two functions whose gradients make the saliency map: the target's logit, and all the others."""

    def target_logit(logits: Tensor, rows: slice) -> Tensor:
        return logits.gather(1, targets[rows, None])

    def other_logits(logits: Tensor, rows: slice) -> Tensor:
        if by_probability:
            return logits.scatter(1, targets[rows, None], -torch.inf).logsumexp(1)
        return logits.scatter(1, targets[rows, None], 0).sum(1)

    return [target_logit, other_logits]


def find_salient_pairs(target_gradient: Tensor, others_gradient: Tensor, unsaturated: Tensor) -> Tensor:
    """Return the indices of each input's most salient pair of unsaturated features, as (inputs, 2).

    Let A be a pair's summed gradient of the target's logit, and B that of the other logits. The most salient pair
    has the largest -A B among those with A > 0 > B. If no pair qualifies, it has the largest A - B.
    """
    target_rise = target_gradient.masked_fill(~unsaturated, -torch.inf)
    others_fall = (-others_gradient).masked_fill(~unsaturated, -torch.inf)
    gain = target_rise + others_fall
    undominated = _find_undominated(target_rise, others_fall)
    count = max(2, min(_MAX_CANDIDATES, int(undominated.sum(1).max())))
    all_candidates = gain.masked_fill(~undominated, -torch.inf).topk(count).indices
    pairs = gain.topk(2).indices
    inputs_at_once = max(1, _MAX_PAIRS_AT_ONCE // count**2)
    for rows in torch.arange(len(pairs), device=pairs.device).split(inputs_at_once):
        candidates = all_candidates[rows]
        saliency = _positive_pair_sums(target_rise[rows].gather(1, candidates))
        saliency.mul_(_positive_pair_sums(others_fall[rows].gather(1, candidates)))
        saliency.diagonal(dim1=1, dim2=2).zero_()
        highest, position = saliency.flatten(1).max(1)
        best_pairs = candidates.gather(1, torch.stack([position // count, position % count], dim=1))
        pairs[rows] = torch.where(highest[:, None] > 0, best_pairs, pairs[rows])
    return pairs


def _find_undominated(first_score: Tensor, second_score: Tensor) -> Tensor:
    """Mark the features that fewer than two others beat on both scores.

    In a pair, any other feature could be swapped for one that beats it. So pairing only these few keeps the search
    exact.
    """
    order = first_score.argsort(1, descending=True)
    scores = second_score.gather(1, order)
    largest_before = _max_before(scores)
    second_largest_before = _max_before(scores.minimum(largest_before))
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, order, scores > second_largest_before)


def _max_before(values: Tensor) -> Tensor:
    """Return, for each column, the largest value to its left."""
    return F.pad(values.cummax(1).values[:, :-1], (1, 0), value=-torch.inf)


def _positive_pair_sums(values: Tensor) -> Tensor:
    """Return the sum of every two columns as (rows, columns, columns), with zero for a negative sum."""
    return (values[:, :, None] + values[:, None]).clamp_(min=0)


def _undo_needless_changes(
    logits_of: LogitsFunction, x: Tensor, adversarial: Tensor, goal: AttackGoal, batch_size: int
) -> Tensor:
    """Keep undoing the change that matters least by the gradient, for as long as the attack still succeeds."""
    clean = x.flatten(1)
    best = adversarial.flatten(1).clone()
    candidates = best.clone()
    rows = torch.arange(len(x), device=x.device)
    while len(rows):
        remaining_goal = goal.take(rows)
        logits, (gradient,) = compute_gradients(
            logits_of, candidates[rows].view(-1, *x.shape[1:]), [remaining_goal.margin_loss], batch_size
        )
        succeeded = remaining_goal.is_firmly_reached(logits)
        rows = rows[succeeded]
        best[rows] = candidates[rows]
        reversal = clean[rows] - best[rows]
        cost = (gradient[succeeded].flatten(1) * reversal).masked_fill_(reversal == 0, torch.inf)
        cheapest = cost.argmin(1)
        candidates[rows, cheapest] = clean[rows, cheapest]
        rows = rows[(reversal != 0).sum(1) > 1]
    return best.view(x.shape)
