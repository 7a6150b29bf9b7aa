"""The L2 attack of Carlini and Wagner."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal, project_to_valid
from nncov.adversarial.classifier import Classifier

# Values at a bound start a little inside tanh's range, where they can still move.
EDGE = 0.9
# Progress is reviewed twenty times a search, but at most every ten steps.
REVIEWS, WINDOW = 20, 10
STALL = 0.003
SETTLED = 0.002
# The rate is halved after a success if one step is more than this share of the distance.
COARSE = 0.2
BETAS = 0.9, 0.999


@dataclass
class _Lanes:
    """A row for each input that is still under attack. Each is in a search, and at a step, of its own."""

    row: Tensor
    x: Tensor
    base: Tensor
    w: Tensor
    first: Tensor
    second: Tensor
    age: Tensor
    """Adam's steps since its moments were reset."""
    rate: Tensor
    c: Tensor
    too_low: Tensor
    enough: Tensor
    step: Tensor
    search: Tensor
    found: Tensor
    loss: Tensor
    """The lowest of this search."""
    checked_loss: Tensor
    closest: Tensor
    checked_closest: Tensor

    def take(self, rows: Tensor) -> "_Lanes":
        return _Lanes(*(getattr(self, field.name)[rows] for field in fields(self)))


class CarliniWagner(Attack):
    """Adam on |x' - x|^2 + c max(margin, -kappa) in tanh space; the closest success is kept.

    For each input, `c` grows tenfold until it succeeds and is then bisected, in up to `searches` searches of up to
    `steps` steps. A search ends when its loss stalls, and the next goes on from there. An input is dropped when a
    whole search has brought it no closer.
    """

    name = "cw"

    def __init__(
        self,
        steps: int = 200,
        searches: int = 9,
        c: float = 0.1,
        rate: float = 0.01,
        kappa: float = 0.0,
        target: str | None = None,
    ) -> None:
        self.steps, self.searches, self.c, self.rate, self.kappa, self.target = steps, searches, c, rate, kappa, target
        self._check("steps", 1, 1_000_000)
        self._check("searches", 1, 30)
        self._check("c", 1e-9, 1e9)
        self._check("rate", 1e-9, 10)
        self._check("kappa", 0)
        self._check_target()

    def propose(self, model: Classifier, x: Tensor, goal: AttackGoal) -> Tensor:
        scale, best = goal.scale, x.flatten(1).clone()
        lanes, half, ticks = self._start(x.flatten(1), scale.low, scale.span), scale.span / 2, 0
        window = min(self.steps, max(WINDOW, self.steps // REVIEWS))
        while len(lanes.row):
            tanh = lanes.w.tanh()
            change = (tanh - lanes.base).mul_(half)
            # The model sees the rounded candidate, and its gradient is passed straight through the rounding.
            tried = project_to_valid(lanes.x + change, lanes.x, scale)
            logits, (gradient,) = model.gradients(tried.view(-1, *x.shape[1:]), goal.margin)
            success, distance = goal.firmly_reached(logits, self.kappa), (tried - lanes.x).square_().sum(1)
            closer = success & (distance < lanes.closest)
            best[lanes.row[closer]] = tried[closer]
            lanes.closest = torch.where(closer, distance, lanes.closest)
            lanes.found |= success
            loss = change.square().sum(1) + lanes.c * (goal.margin(logits) + self.kappa).clamp(min=0)
            lanes.loss = lanes.loss.minimum(loss)
            pull = gradient.flatten(1).mul_((lanes.c * ~success)[:, None]).add_(change, alpha=2)
            _adam(lanes, pull.mul_(tanh.square_().neg_().add_(1)))
            lanes.step += 1
            ticks += 1
            if ticks % window == 0 and not (going := self._review(lanes, half)).all():
                lanes, goal = lanes.take(going), goal.take(going)
        return best.view_as(x)

    def _start(self, x: Tensor, low: float, span: float) -> _Lanes:
        def each(value: float) -> Tensor:
            return x.new_full((len(x),), value)

        base = ((x - low) * (2 / span) - 1).clamp(-EDGE, EDGE)
        return _Lanes(
            row=torch.arange(len(x), device=x.device),
            **{"x": x, "base": base, "w": base.atanh(), "first": torch.zeros_like(x), "second": torch.zeros_like(x)},
            **{"rate": each(self.rate), "c": each(self.c), "found": each(0).bool()},
            **{key: each(0) for key in ("age", "too_low", "step", "search")},
            **{key: each(torch.inf) for key in ("enough", "loss", "checked_loss", "closest", "checked_closest")},
        )

    def _review(self, lanes: _Lanes, half: float) -> Tensor:
        """Starts the next search where one has ended. Returns which inputs go on."""
        ended = (lanes.step >= self.steps) | ~(lanes.loss < (1 - STALL) * lanes.checked_loss)
        won, lost = ended & lanes.found, ended & ~lanes.found
        settled = won & (lanes.closest > (1 - 2 * SETTLED) * lanes.checked_closest)
        lanes.enough = torch.where(won, lanes.c, lanes.enough)
        lanes.too_low = torch.where(lost, lanes.c, lanes.too_low)
        growing = lanes.enough.isinf()
        lanes.c = torch.where(ended, torch.where(growing, 10 * lanes.c, (lanes.too_low + lanes.enough) / 2), lanes.c)
        coarse = lanes.rate * half * lanes.x.shape[1] ** 0.5 > COARSE * lanes.closest.sqrt()
        lanes.rate = torch.where(won & coarse, lanes.rate / 2, lanes.rate)
        for moments in (lanes.first, lanes.second, lanes.age):
            moments[lost & growing] = 0
        lanes.search += ended
        lanes.step[ended], lanes.found[ended], lanes.loss[ended] = 0, False, torch.inf
        lanes.checked_loss = lanes.loss.clone()
        lanes.checked_closest = torch.where(won, lanes.closest, lanes.checked_closest)
        return ~settled & (lanes.search < self.searches)


def _adam(lanes: _Lanes, gradient: Tensor) -> None:
    lanes.age += 1
    lanes.first.lerp_(gradient, 1 - BETAS[0])
    lanes.second.lerp_(gradient.square_(), 1 - BETAS[1])
    rate = lanes.rate * (1 - BETAS[1] ** lanes.age).sqrt() / (1 - BETAS[0] ** lanes.age)
    lanes.w.addcdiv_(lanes.first * rate[:, None], lanes.second.sqrt().add_(1e-12), value=-1)
