"""Runs one attack over the data, and keeps its score."""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nncov.adversarial.attacks.base import Attack, AttackGoal, project_to_valid
from nncov.adversarial.classifier import Classifier
from nncov.adversarial.metrics import Metrics
from nncov.adversarial.results import AttackResult
from nncov.data.image_ops import from_channels_first


@dataclass(frozen=True, eq=False)
class Examples:
    """The misclassified inputs that one attack made of one chunk. All are on the CPU."""

    rows: Tensor
    stored: Tensor
    change: Tensor
    logits: Tensor


class Scorer:
    def __init__(self, attack: Attack) -> None:
        self.attack, self._metrics = attack, Metrics()
        self._attacked = self._successes = self._broken = self._undecided = 0
        self._seconds = 0.0

    def run(self, model: Classifier, x: Tensor, logits: Tensor, goal: AttackGoal, blind: Tensor) -> Examples | None:
        """On inputs that the model gets right. `blind` marks those at which its gradient is zero."""
        goal = self.attack.aim(goal, logits)
        rows = (goal.classes != goal.labels if goal.targets is not None else goal.labels >= 0).nonzero()[:, 0]
        if not len(rows):
            return None
        x, goal, scale, start = x[rows], goal.take(rows), goal.scale, time.perf_counter()
        proposed = project_to_valid(self.attack.propose(model, x, goal), x, scale, self.attack.ball)
        stored = scale.to_valid_input(from_channels_first(proposed, model.colour_axis).cpu()).contiguous()
        self._seconds += time.perf_counter() - start
        changed = model.floats(scale.to_units(stored))
        logits = model.logits(changed)
        success, wrong = goal.reached(logits), replace(goal, targets=None).reached(logits) | logits.isnan().any(1)
        if success.any():
            self._metrics.add(model, x[success], changed[success], logits[success], goal.take(success))
        self._attacked += len(rows)
        self._successes += int(success.sum())
        self._broken += int(wrong.sum())
        self._undecided += int((blind[rows] & ~wrong).sum()) * self.attack.needs_gradients
        return Examples(rows[wrong].cpu(), stored[wrong.cpu()], (changed - x)[wrong].cpu(), logits[wrong].cpu())

    def result(self, inputs: int, correct: int) -> AttackResult:
        attack, attacked = self.attack, self._attacked
        useless = 0 < attacked == self._undecided
        robust = None if useless else correct - self._broken - self._undecided
        rates = {"mr": self._successes / attacked, "cc": self._seconds / attacked} if attacked else {}
        return AttackResult(
            name=attack.name,
            label=attack.label,
            params=attack.params,
            attacked=attacked,
            successes=self._successes,
            undecided=self._undecided,
            robust_correct=robust,
            robust_accuracy=None if robust is None else robust / inputs,
            median_l2=self._metrics.median("distance2"),
            metrics={"mr": None if useless else rates.get("mr"), **self._metrics.means(), "cc": rates.get("cc")},
        )


def is_blind(gradient: Tensor) -> Tensor:
    return ~torch.any(gradient.flatten(1) != 0, dim=1)
