"""What an attack is given, and what it gives back: only proposals, which are clipped, rounded and judged anew."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from nncov.adversarial.classifier import Classifier
from nncov.adversarial.norms import Ball
from nncov.config.parameters import Parameterised
from nncov.data.input_range import InputRange
from nncov.errors import NncovError, UsageError, describe_error
from nncov.findings.oracles import ROUNDING_MARGIN

AttackFunction = Callable[[nn.Module, Tensor, Tensor], Any]

TARGETS = ("next", "random", "second", "least")
# Leads of the top logit at which float32 rounds its probability to 1, and at which the rest nearly underflow.
ROUNDING_LEAD, UNDERFLOW = 16, 70


@dataclass(frozen=True, eq=False)
class AttackGoal:
    """For each input, a class to leave or a class to reach."""

    labels: Tensor
    targets: Tensor | None
    scale: InputRange
    indices: Tensor
    seed: int

    @property
    def classes(self) -> Tensor:
        return self.labels if self.targets is None else self.targets

    def take(self, rows: Tensor | slice) -> "AttackGoal":
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, labels=self.labels[rows], targets=targets, indices=self.indices[rows])

    def generators(self, purpose: str) -> list[np.random.Generator]:
        """One for each input, so that no result depends on the batch."""
        key = xxhash.xxh3_64_intdigest(purpose.encode())
        return [np.random.default_rng([self.seed, key, index]) for index in self.indices.tolist()]

    def reached(self, logits: Tensor) -> Tensor:
        hit = logits.argmax(1) == self.classes
        return (~hit if self.targets is None else hit) & ~logits.isnan().any(1)

    def firmly_reached(self, logits: Tensor, kappa: float = 0.0) -> Tensor:
        """By more than another batch size or device could undo."""
        return self.margin(logits) < -kappa - ROUNDING_MARGIN * logits.abs().amax(1)

    def margin(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        """Negative once the goal is reached."""
        own, others = self._split(logits, rows)
        return (own - others.amax(1)) * (1 if self.targets is None else -1)

    def exact_entropy(self, logits: Tensor, rows: slice) -> Tensor:
        """Its gradient has the direction of the cross-entropy's, however sure the model is."""
        own, others = self._split(logits, rows)
        return (others.logsumexp(1) - own) * (1 if self.targets is None else -1)

    def usual_entropy(self, logits: Tensor, rows: slice) -> Tensor:
        """The cross-entropy as other tools compute it, except where its gradient would vanish altogether."""
        usual = F.cross_entropy(logits, self.classes[rows], reduction="none") * (1 if self.targets is None else -1)
        exact = self.exact_entropy(logits, rows)
        return torch.where(exact.abs() < UNDERFLOW, usual, exact)

    def _split(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        at = self.classes[rows, None]
        return logits.gather(1, at)[:, 0], logits.scatter(1, at, -torch.inf)


class Attack(Parameterised, ABC):
    target: str | None = None
    ball: Ball | None = None
    """The budget, if it has one."""
    needs_gradients = True

    @abstractmethod
    def propose(self, model: Classifier, x: Tensor, goal: AttackGoal) -> Tensor: ...

    def aim(self, goal: AttackGoal, logits: Tensor) -> AttackGoal:
        classes = logits.shape[1]
        if self.target is None:
            return goal
        if self.target.isdecimal():
            if int(self.target) >= classes:
                raise UsageError(f"{self.name}: target {self.target} is outside the classes, 0 to {classes - 1}.")
            return replace(goal, targets=torch.full_like(goal.labels, int(self.target)))
        if self.target in ("second", "least"):
            return replace(goal, targets=runner_up(logits if self.target == "second" else -logits, goal.labels))
        ahead = [int(rng.integers(1, classes)) if self.target == "random" else 1 for rng in goal.generators("target")]
        return replace(goal, targets=(goal.labels + goal.labels.new_tensor(ahead)) % classes)

    def _check_target(self) -> None:
        if self.target is not None and not (self.target.isdecimal() or self.target in TARGETS):
            raise UsageError(f"{self.name}: target is a class index or one of {', '.join(TARGETS)}, not {self.target}.")


class UserAttack(Attack):
    needs_gradients = False

    def __init__(self, function: AttackFunction) -> None:
        if not callable(function):
            raise UsageError(f"{function!r} is not an attack. Give a name, or a function of (model, x, y).")
        self.function = function
        vars(self)["name"] = getattr(function, "__name__", type(function).__name__)

    @property
    def params(self) -> dict[str, Any]:
        return {}

    def propose(self, model: Classifier, x: Tensor, goal: AttackGoal) -> Tensor:
        try:
            with torch.enable_grad():
                pairs = zip(x.clone().split(model.batch_size), goal.labels.clone().split(model.batch_size), strict=True)
                found = torch.cat([torch.as_tensor(self.function(model, *pair)).to(x) for pair in pairs])
        except Exception as error:
            raise NncovError(
                f"The attack {self.name} failed: {type(error).__name__}: {describe_error(error)}. "
                "It is called as attack(model, x, y), and returns the changed x."
            ) from error
        if found.shape != x.shape:
            raise NncovError(f"The attack {self.name} gave shape {tuple(found.shape)} for {tuple(x.shape)}. Return x'.")
        return found.detach()


def runner_up(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf).argmax(1)


def project_to_valid(proposed: Tensor, x: Tensor, scale: InputRange, ball: Ball | None = None) -> Tensor:
    """Within the bounds and the budget, and a whole number of steps from `x` if the data has steps."""
    change = torch.where(proposed.isnan(), x, proposed).clamp(scale.low, scale.high) - x
    change = ball.project(change) if ball else change
    if scale.step is not None:
        change = ball.whole_steps(change, scale.step) if ball else (change / scale.step).round() * scale.step
    return (x + change).clamp_(scale.low, scale.high)
