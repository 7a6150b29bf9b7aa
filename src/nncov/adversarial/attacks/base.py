"""Defines what an attack is given and what it returns, and runs a user's function as an attack."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from nncov.adversarial.gradients import LogitsFunction
from nncov.adversarial.norms import Ball
from nncov.config.specs import Parameterised
from nncov.data.input_range import InputRange
from nncov.errors import NncovError, UsageError, describe_error
from nncov.findings.oracles import rounding_margins
from nncov.tasks.base import NO_LABEL
from nncov.tasks.classification import Classification

AttackFunction = Callable[[nn.Module, Tensor, Tensor], Any]
"""A user's attack maps a model, inputs and labels to the changed inputs."""

TARGET_RULES = ("next", "random", "second", "least")
# Once a logit leads by this much, the probabilities of the other classes nearly underflow in float32.
_UNDERFLOW_LEAD = 70


@dataclass(frozen=True, eq=False)
class AttackGoal:
    """This says, for each input, which class an attack has to leave, or which class it has to reach.

    The methods that take `logits` and `rows` are losses for `compute_gradients`.
    """

    task: Classification
    labels: Tensor
    targets: Tensor | None
    """The classes to reach, or None for an untargeted attack."""
    input_range: InputRange
    indices: Tensor
    """The inputs' positions in the data, which seed their random generators."""
    seed: int
    clean_logits: Tensor | None = None
    """The logits of the unchanged inputs, once they are known."""

    @property
    def classes(self) -> Tensor:
        """The class that each input's loss is about: its target, or else its label."""
        return self.labels if self.targets is None else self.targets

    def take(self, rows: Tensor) -> "AttackGoal":
        """Return the goal of some of the inputs."""
        targets = None if self.targets is None else self.targets[rows]
        clean_logits = None if self.clean_logits is None else self.clean_logits[rows]
        return replace(
            self, labels=self.labels[rows], targets=targets, indices=self.indices[rows], clean_logits=clean_logits
        )

    def random_generators(self, purpose: str) -> list[np.random.Generator]:
        """Return a generator for each input, so that no result depends on the rest of the batch."""
        key = xxhash.xxh3_64_intdigest(purpose.encode())
        return [np.random.default_rng([self.seed, key, index]) for index in self.indices.tolist()]

    def is_reached(self, logits: Tensor) -> Tensor:
        """Return whether the attack succeeds on each input. An output without a prediction is no success."""
        predictions = self.task.predict(logits)
        if self.targets is not None:
            return predictions == self.targets
        return self.task.failed(predictions, self.labels) & (predictions != NO_LABEL)

    def is_firmly_reached(self, logits: Tensor, kappa: float = 0.0) -> Tensor:
        """Return whether the attack succeeds by `kappa`, and by more than another batch size or device could undo."""
        behind = self.task.margins(logits).gather(1, self.classes[:, None])[:, 0]
        return self._negate_if_targeted(behind) > kappa + rounding_margins(logits, self.clean_logits)

    def margin_loss(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the gap in logits that is left to close. It is negative once the goal is reached."""
        class_logits, other_logits = self._split_logits(logits, rows)
        return self._negate_if_targeted(class_logits - other_logits.amax(1))

    def log_odds_loss(self, logits: Tensor, rows: slice) -> Tensor:
        """Return a loss to maximise whose gradient has the cross-entropy's direction, however sure the model is."""
        class_logits, other_logits = self._split_logits(logits, rows)
        return self._negate_if_targeted(other_logits.logsumexp(1) - class_logits)

    def cross_entropy_loss(self, logits: Tensor, rows: slice) -> Tensor:
        """Return the cross-entropy to maximise as other tools compute it, except where its gradient would vanish."""
        cross_entropy = self._negate_if_targeted(F.cross_entropy(logits, self.classes[rows], reduction="none"))
        log_odds = self.log_odds_loss(logits, rows)
        return torch.where(log_odds.abs() < _UNDERFLOW_LEAD, cross_entropy, log_odds)

    def _split_logits(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Return the logit of each input's class, and the logits with minus infinity in its place."""
        classes = self.classes[rows, None]
        return logits.gather(1, classes)[:, 0], logits.scatter(1, classes, -torch.inf)

    def _negate_if_targeted(self, values: Tensor) -> Tensor:
        return values if self.targets is None else -values


class Attack(Parameterised, ABC):
    """An attack proposes adversarial inputs. The caller clips and rounds them, and decides which are successes."""

    target: str | None = None
    """A class index or one of `TARGET_RULES`, or None for an untargeted attack."""
    ball: Ball | None = None
    """The budget, if the attack has one."""
    needs_gradients = True
    searches_without_gradients = False
    """Whether the attack is a real test even of an input at which the gradient is zero."""

    @abstractmethod
    def propose(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> Tensor:
        """Return a changed copy of each input. `logits_of` takes at most `batch_size` inputs at a time."""

    def choose_targets(self, goal: AttackGoal, logits: Tensor) -> AttackGoal:
        """Return the goal with the target classes that this attack's `target` stands for, given the clean logits."""
        goal = replace(goal, clean_logits=logits)
        if self.target is None:
            return goal
        classes = logits.shape[1]
        if self.target == "next":
            targets = (goal.labels + 1) % classes
        elif self.target == "random":
            offsets = [int(rng.integers(1, classes)) for rng in goal.random_generators("target")]
            targets = (goal.labels + goal.labels.new_tensor(offsets)) % classes
        elif self.target == "second":
            targets = best_other_class(logits, goal.labels)
        elif self.target == "least":
            targets = best_other_class(-logits, goal.labels)
        elif int(self.target) < classes:
            targets = torch.full_like(goal.labels, int(self.target))
        else:
            raise UsageError(f"{self.name}: target {self.target} is outside the classes, 0 to {classes - 1}.")
        return replace(goal, targets=targets)

    def _check_target(self) -> None:
        if self.target is None or self.target.isdecimal() or self.target in TARGET_RULES:
            return
        raise UsageError(
            f"{self.name}: target must be a class index or one of {', '.join(TARGET_RULES)}, not {self.target}."
        )


def best_other_class(scores: Tensor, labels: Tensor) -> Tensor:
    """Return each input's class with the highest score, apart from its label."""
    return scores.scatter(1, labels[:, None], -torch.inf).argmax(1)


class UserAttack(Attack):
    """This runs a function of (model, x, y), such as another library's attack."""

    needs_gradients = False

    def __init__(self, function: AttackFunction) -> None:
        if not callable(function):
            raise UsageError(f"{function!r} is not an attack. Give a name, or a function of (model, x, y).")
        self.function = function
        # Built-in attacks have one name for the class, and this one has a name for each function.
        self.name = getattr(function, "__name__", type(function).__name__)  # type: ignore[misc]

    @property
    def params(self) -> dict[str, Any]:
        return {}

    def propose(self, logits_of: LogitsFunction, x: Tensor, goal: AttackGoal, batch_size: int) -> Tensor:
        model = _FunctionModule(logits_of).eval()
        # The function gets copies, because it may change its arguments.
        batches = zip(x.clone().split(batch_size), goal.labels.clone().split(batch_size), strict=True)
        try:
            with torch.enable_grad():
                parts = [torch.as_tensor(self.function(model, inputs, labels)).to(x) for inputs, labels in batches]
                proposed = torch.cat(parts)
        except Exception as error:
            raise NncovError(
                f"The attack {self.name} failed: {type(error).__name__}: {describe_error(error)}. "
                "It is called as attack(model, x, y), and must return the changed x."
            ) from error
        if proposed.shape != x.shape:
            raise NncovError(
                f"The attack {self.name} gave shape {tuple(proposed.shape)} for inputs of shape {tuple(x.shape)}. "
                "It must return the changed x."
            )
        return proposed.detach()


class _FunctionModule(nn.Module):
    """Other libraries need a module. This one has no parameters, so nothing done to it reaches the user's model."""

    def __init__(self, logits_of: LogitsFunction) -> None:
        super().__init__()
        self._logits_of = logits_of

    def forward(self, x: Tensor) -> Tensor:
        return self._logits_of(x)
