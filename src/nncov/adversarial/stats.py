"""Accumulates what attacks achieve over the chunks of a suite: for each attack, in the worst case, and as findings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nncov.adversarial.attacks.auto import Auto
from nncov.adversarial.attacks.base import Attack, AttackGoal
from nncov.adversarial.metrics import AttackMetrics
from nncov.adversarial.norms import NORM_ORDERS, Ball
from nncov.adversarial.results import AttackResult
from nncov.data.batch import Batch
from nncov.data.input_range import InputRange
from nncov.findings.folder import MAX_BYTES, FindingInputs

# Once the top logit leads by this much, float32 rounds its probability to 1.
_SATURATION_LEAD = 16
_CURVE_POINTS = 100
# An example on the surface of its ball may be measured as this share outside it.
_BUDGET_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class CorrectInputs:
    """These are the inputs of one chunk that the model gets right. Only they are attacked."""

    chunk: Batch
    chunk_rows: Tensor
    """The rows of `chunk` that the other fields are about, on the CPU."""
    x: Tensor
    logits: Tensor
    goal: AttackGoal
    has_zero_gradient: Tensor


@dataclass(frozen=True, eq=False)
class AdversarialExamples:
    """These are the misclassified inputs that one attack made of some `CorrectInputs`. All tensors are on the CPU."""

    rows: Tensor
    """The rows of the correct inputs that the examples came from."""
    inputs: Tensor
    """The examples in the data's own type and layout."""
    predictions: Tensor
    confidences: Tensor
    distances: Mapping[str, Tensor]
    """For each norm, how far each example is from its clean input."""


class AttackStats:
    """This counts the outcomes of one attack."""

    def __init__(self, attack: Attack) -> None:
        self.attack = attack
        self.metrics = AttackMetrics()
        self.stage_successes = {stage.name: 0 for stage in attack.stages} if isinstance(attack, Auto) else {}
        self.unresponsive = 0
        """The number of unbroken inputs whose logits stayed exactly the same when a search changed the input."""
        self._attacked = 0
        self._successes = 0
        self._broken = 0
        self._undecided = 0
        self._seconds = 0.0

    def update(self, succeeded: Tensor, broken: Tensor, has_zero_gradient: Tensor, seconds: float) -> None:
        """Count some attacked inputs. A targeted attack that ends in a third class breaks one without succeeding."""
        self._attacked += len(succeeded)
        self._successes += int(succeeded.sum())
        self._broken += int(broken.sum())
        if self.attack.needs_gradients and not self.attack.searches_without_gradients:
            self._undecided += int((has_zero_gradient & ~broken).sum())
        self._seconds += seconds

    def count_stages(self, positions: Tensor) -> None:
        """Count some successes of `auto`, given the position of the stage that each came from."""
        for position, name in enumerate(self.stage_successes):
            self.stage_successes[name] += int((positions == position).sum())

    def result(self, inputs: int, correct: int) -> AttackResult:
        """Return the attack's figures, for a suite of `inputs` of which the model gets `correct` right."""
        robust_correct: int | None = correct - self._broken - self._undecided
        success_rate = None
        seconds_per_input = None
        if self._attacked:
            seconds_per_input = self._seconds / self._attacked
            if self._undecided == self._attacked:
                robust_correct = None  # Without any gradient, the attack has shown nothing.
            else:
                success_rate = self._successes / self._attacked
        return AttackResult(
            name=self.attack.name,
            label=self.attack.label,
            params=self.attack.params,
            attacked=self._attacked,
            successes=self._successes,
            undecided=self._undecided,
            robust_correct=robust_correct,
            robust_accuracy=None if robust_correct is None else robust_correct / inputs,
            median_l2=self.metrics.median_l2(),
            metrics={"mr": success_rate, **self.metrics.means(), "cc": seconds_per_input},
            stages=self.stage_successes or None,
        )


class WorstCaseStats:
    """This counts an input as broken if any attack breaks it, and keeps the distance of its closest example."""

    def __init__(self, attacks: Sequence[Attack]) -> None:
        self._relies_on_gradients = _rely_on_gradients(attacks)
        self.inputs = 0
        self.correct = 0
        self.broken = 0
        self.undecided = 0
        """The number of unbroken inputs at which the gradient is zero."""
        self.saturated = 0
        """The number of unbroken inputs whose probability float32 rounds to 1."""
        self._closest_distances: dict[str, list[np.ndarray]] = {norm: [] for norm in NORM_ORDERS}

    def update(self, correct: CorrectInputs, examples_by_attack: Mapping[int, AdversarialExamples]) -> None:
        """Count one chunk, after all attacks have run on it."""
        closest = {norm: torch.full((len(correct.x),), torch.inf) for norm in NORM_ORDERS}
        for examples in examples_by_attack.values():
            for norm, distances in examples.distances.items():
                closest[norm].scatter_reduce_(0, examples.rows, distances, "amin")
        broken = closest["2"].isfinite()
        for norm, distances in closest.items():
            self._closest_distances[norm].append(distances[broken].numpy())
        first, second = correct.logits.cpu().topk(2).values.unbind(1)
        self.inputs += len(correct.chunk)
        self.correct += len(correct.x)
        self.broken += int(broken.sum())
        if self._relies_on_gradients:
            self.undecided += int((correct.has_zero_gradient.cpu() & ~broken).sum())
        self.saturated += int(((first - second > _SATURATION_LEAD) & ~broken).sum())

    @property
    def robust_correct(self) -> int | None:
        """The number of inputs that every attack left right, or None if no input had a gradient."""
        if 0 < self.correct == self.undecided:
            return None
        return self.correct - self.broken - self.undecided

    def accuracy_curve(self, norm: str, budgets: Sequence[float]) -> dict[str, list[float]]:
        """Return the share of the inputs that no example breaks within each budget.

        Without budgets, they are spread evenly up to the largest distance that an input needed.
        """
        distances = np.sort(np.concatenate(self._closest_distances[norm]))
        if not budgets and len(distances):
            budgets = np.linspace(0, distances[-1], _CURVE_POINTS).tolist()
        budgets = sorted({0.0, *budgets})
        broken = np.searchsorted(distances, np.array(budgets) * (1 + _BUDGET_TOLERANCE), side="right")
        return {"budgets": budgets, "accuracy": ((self.correct - self.undecided - broken) / self.inputs).tolist()}


def _rely_on_gradients(attacks: Sequence[Attack]) -> bool:
    """Return whether a gradient attack has a budget that no untargeted search without gradients covers."""
    searched = [attack.ball for attack in attacks if attack.searches_without_gradients and attack.target is None]

    def is_covered(ball: Ball | None) -> bool:
        return any(ball and other and other.norm == ball.norm and other.radius >= ball.radius for other in searched)

    return any(
        attack.needs_gradients and not attack.searches_without_gradients and not is_covered(attack.ball)
        for attack in attacks
    )


class ExampleStore:
    """This collects adversarial examples as findings, until they fill the memory that a findings folder may take."""

    def __init__(self, keep_inputs: bool) -> None:
        self.left_out = 0
        """The number of examples past the limit."""
        self._keep_inputs = keep_inputs
        self._bytes = 0
        self._findings: list[dict[str, Any]] = []
        self._examples: list[np.ndarray] = []
        self._originals: list[np.ndarray] = []
        self._original_sources: list[np.ndarray] = []

    def update(self, correct: CorrectInputs, examples_by_attack: Mapping[int, AdversarialExamples]) -> None:
        """Add one chunk's examples, and the clean inputs that they came from."""
        has_finding = torch.zeros(len(correct.x), dtype=torch.bool)
        for attack_index, examples in examples_by_attack.items():
            self._bytes += examples.inputs.nbytes
            if self._bytes > MAX_BYTES:
                self.left_out += len(examples.rows)
                continue
            has_finding[examples.rows] = True
            self._findings += _describe_examples(correct, examples, attack_index)
            if self._keep_inputs:
                self._examples.append(examples.inputs.numpy())
        if self._keep_inputs:
            rows = correct.chunk_rows[has_finding]
            originals = correct.chunk.inputs[rows]
            dtype = correct.goal.input_range.dtype
            if originals.dtype != dtype:  # Unrounded examples are floats, and their originals are stored likewise.
                originals = InputRange.to_units(originals).to(dtype)
            self._originals.append(originals.numpy())
            self._original_sources.append(correct.chunk.indices[rows].numpy())

    def findings(self) -> tuple[tuple[dict[str, Any], ...], FindingInputs | None]:
        """Return the findings, ordered by clean input and then by attack, and their inputs if those were kept."""
        order = sorted(range(len(self._findings)), key=lambda row: self._findings[row]["source"])
        findings = tuple(self._findings[row] for row in order)
        if not self._keep_inputs:
            return findings, None

        def column(key: str) -> np.ndarray:
            return np.array([finding[key] for finding in findings], np.int64)

        originals = np.concatenate(self._originals)
        # The empty slice gives the array its shape and type when there is no example.
        examples = np.concatenate([originals[:0], *self._examples])
        return findings, FindingInputs(
            x=examples[order],
            y=column("expected"),
            predicted=column("predicted"),
            source=column("source"),
            original_x=originals,
            original_source=np.concatenate(self._original_sources),
        )


def _describe_examples(
    correct: CorrectInputs, examples: AdversarialExamples, attack_index: int
) -> list[dict[str, Any]]:
    """Return each example's entry in the manifest of a findings folder. The keys are a stored format."""
    columns = {
        "source": correct.goal.indices.cpu()[examples.rows],
        "expected": correct.goal.labels.cpu()[examples.rows],
        "predicted": examples.predictions,
        "confidence": examples.confidences,
        "l1": examples.distances["1"],
        "l2": examples.distances["2"],
        "linf": examples.distances["inf"],
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{"oracle": "label", "attack": attack_index, **dict(zip(columns, row, strict=True))} for row in rows]
