"""Defines the oracles, which decide whether a changed input has made the model fail.

An oracle may tell several failure modes apart, and numbers them from 0. For a classifier, each wrong class is a mode.
Other tasks number the ways in which an output can miss its target, such as the objects of an image.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.errors import NncovError, UsageError, describe_error, option, suggest_choice
from nncov.findings.rows import Rows, are_finite, is_matrix, join_rows
from nncov.findings.targets import compare_outputs, predicted_targets
from nncov.io.user_code import load_object
from nncov.tasks.base import Task
from nncov.tasks.classification import Classification
from nncov.tasks.fuzzing import Change
from nncov.tasks.other import Other

OracleFunction = Callable[[Any, Any, Any], Any]
OracleLike = str | OracleFunction

# This stands in place of a failure mode for an input that does not fail.
PASSED = -1
# This share of the outputs' size is well above what batch sizes and devices change in float32.
ROUNDING_MARGIN = 1e-4
# A part that all logits have in common costs only the last few bits of each.
_FLOAT32_RESOLUTION = 4 * torch.finfo(torch.float32).eps
BUILT_IN = ("label", "tolerance", "against", "finite")


def rounding_margins(logits: Tensor, original_logits: Tensor | None, rounding: float = ROUNDING_MARGIN) -> Tensor:
    """Return, for each input, the lead in logits that another batch size or device could undo.

    It is the share `rounding` of the logits' spread, so adding one number to all of them changes nothing. The
    original's spread counts too, because two logits have none at their decision boundary.
    """
    largest = logits.abs().amax(1)
    if rounding > ROUNDING_MARGIN:  # In half precision, the rounding of the logits themselves outweighs the rest.
        return rounding * largest
    spread = _spread(logits)
    if original_logits is not None:
        spread = spread.maximum(_spread(original_logits))
    return (rounding * spread).maximum(min(rounding, _FLOAT32_RESOLUTION) * largest)


def _spread(logits: Tensor) -> Tensor:
    return (logits - logits.mean(1, keepdim=True)).abs().amax(1)


@dataclass(frozen=True, eq=False)
class OracleInput:
    """Holds a batch of changed inputs, the model's outputs for them, and what is known of their originals."""

    task: Task
    batch: Batch
    outputs: Rows
    expected: Rows
    """Each input's class, or else its target, moved as the input was. A target is None if nothing is expected."""
    original_outputs: Rows
    rounding: float = 0.0
    """A failure by less than this share of the outputs' size does not count, because rounding could undo it."""

    @property
    def classification(self) -> Classification:
        """The task, once it is known to be classification."""
        assert isinstance(self.task, Classification)
        return self.task

    def rounding_margins(self, outputs: Tensor) -> Tensor:
        """Return, for each row of these outputs, the change that rounding alone could cause."""
        if isinstance(self.task, Classification):
            return rounding_margins(outputs, self.original_outputs, self.rounding)
        return self.rounding * outputs.abs().amax(1)

    def is_decisive(self, outputs: Tensor) -> Tensor:
        """Return whether the top class of these outputs leads by more than rounding could undo."""
        return self.classification.is_decisive(outputs, self.rounding_margins(outputs))


@dataclass(frozen=True, eq=False)
class Verdict:
    """This is one oracle's decision on a batch."""

    modes: Tensor
    """The failure mode of each input, or PASSED. If an input has several, `changes` holds them all."""
    margins: Tensor | None = None
    """How far each input is from each failure mode, as (inputs, modes). It is infinite for an impossible mode."""
    changes: Sequence[Change] | None = None
    """How each output departs from its target, if the task compared them. `margins` then has one column."""
    targets: Sequence[Any] | None = None
    """What each output was compared with, if that is not `OracleInput.expected`."""

    @classmethod
    def from_changes(cls, changes: Sequence[Change], targets: Sequence[Any] | None = None) -> "Verdict":
        """Make a verdict of a task's comparisons. Where it gives no margin, all inputs are equally far from failing."""
        modes = torch.tensor([min(change.failures, default=PASSED) for change in changes], dtype=torch.long)
        margins = torch.tensor([[1.0 if change.margin is None else float(change.margin)] for change in changes])
        return cls(modes, margins.nan_to_num(torch.inf, torch.inf), changes, targets)

    @classmethod
    def from_mask(cls, failed: Tensor, margins: Tensor | None = None) -> "Verdict":
        """Make the verdict of an oracle that has a single failure mode."""
        return cls(torch.where(failed, 0, PASSED), margins)

    @property
    def failed(self) -> Tensor:
        return self.modes != PASSED

    @classmethod
    def join(cls, parts: Sequence["Verdict"]) -> "Verdict":
        """Concatenate one oracle's verdicts on consecutive batches."""
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        joined: list[Any] = [None if column[0] is None else join_rows(column) for column in columns]
        return cls(*joined)


class Oracle(ABC):
    """This is the base class of all oracles."""

    name: str
    asks_task = False
    """Whether the task says what fails. For a classifier, the failure modes are then its classes."""
    reads_originals = False
    """Whether it compares outputs themselves with those for the originals, and not through the task."""

    @abstractmethod
    def judge(self, case: OracleInput) -> Verdict:
        """Decide which inputs fail."""


class LabelOracle(Oracle):
    """An input fails if the task calls its prediction a failure."""

    name = "label"
    asks_task = True

    def judge(self, case: OracleInput) -> Verdict:
        if not isinstance(case.task, Classification):
            return Verdict.from_changes(compare_outputs(case.task, case.expected, case.outputs))
        task = case.classification
        predictions = task.predict(case.outputs)
        failed = task.failed(predictions, case.expected) & case.is_decisive(case.outputs)
        margins = _exclude_expected_class(task.margins(case.outputs), case.expected)
        return Verdict(torch.where(failed, predictions, PASSED), margins)


class ToleranceOracle(Oracle):
    """An input fails if any output differs from the original's by more than the tolerance."""

    name = "tolerance"
    reads_originals = True

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def judge(self, case: OracleInput) -> Verdict:
        margins = self.tolerance - (case.outputs - case.original_outputs).abs().amax(1, keepdim=True)
        failed = margins[:, 0] < -case.rounding_margins(case.outputs)
        return Verdict.from_mask(failed, margins)


class DisagreementOracle(Oracle):
    """An input fails if a second model predicts something else or, with a tolerance, gives an output too far away."""

    name = "against"

    def __init__(self, second: ActivationExtractor, tolerance: float | None) -> None:
        self.second = second
        self.tolerance = tolerance
        self.asks_task = tolerance is None

    def judge(self, case: OracleInput) -> Verdict:
        second_outputs = self._run_second_model(case)
        if self.tolerance is not None:
            return ToleranceOracle(self.tolerance).judge(replace(case, original_outputs=second_outputs))
        if not isinstance(case.task, Classification):
            return self._compare_predictions(case, second_outputs)
        task = case.classification
        predictions = task.predict(case.outputs)
        second_predictions = task.predict(second_outputs)
        decisive = case.is_decisive(case.outputs) & case.is_decisive(second_outputs)
        failed = (predictions != second_predictions) & decisive
        wrong_classes = torch.where(task.failed(second_predictions, case.expected), second_predictions, predictions)
        # Two versions of a model disagree near a decision boundary, so the distance counts on both sides of it.
        margins = torch.minimum(task.margins(case.outputs).abs(), task.margins(second_outputs).abs())
        return Verdict(torch.where(failed, wrong_classes, PASSED), _exclude_expected_class(margins, case.expected))

    def _compare_predictions(self, case: OracleInput, second_outputs: Rows) -> Verdict:
        """Take each model's prediction as the target of the other, because a target may cover only a part of one."""
        task = case.task
        targets = predicted_targets(task, second_outputs)
        forwards = compare_outputs(task, targets, case.outputs)
        backwards = compare_outputs(task, predicted_targets(task, case.outputs), second_outputs)
        changes = []
        for forward, backward, is_finite in zip(forwards, backwards, are_finite(second_outputs), strict=True):
            reasons = [f"this model: {reason}" for reason in forward.failures.values()]
            reasons += [f"the second model: {reason}" for reason in backward.failures.values()]
            if not is_finite:
                reasons = ["the second model gives NaN or infinity"]
            margins = [change.margin for change in (forward, backward) if change.margin is not None]
            # A task's numbers would refer to each mutant's own prediction, so they cannot tell failures apart.
            changes.append(Change(dict(enumerate(reasons[:1])), min(margins, default=None)))
        return Verdict.from_changes(changes, targets)

    def _run_second_model(self, case: OracleInput) -> Rows:
        outputs = self.second.predict(case.batch).outputs
        if not is_matrix(case.outputs):
            return outputs
        if outputs.shape != case.outputs.shape:
            raise NncovError(
                f"{self.second.runner.model.name} gives {outputs.shape[1]:,} outputs, and the model under test "
                f"{case.outputs.shape[1]:,}. Compare two versions of one model."
            )
        # Every comparison with NaN is false, which would hide the disagreement.
        return outputs.nan_to_num(torch.finfo(outputs.dtype).max)


class FiniteOracle(Oracle):
    """An input fails if any output is NaN or infinite."""

    name = "finite"

    def judge(self, case: OracleInput) -> Verdict:
        return Verdict.from_mask(~are_finite(case.outputs))


class UserOracle(Oracle):
    """An input fails if the user's function says so."""

    reads_originals = True

    def __init__(self, function: OracleFunction) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self._takes_flat_outputs: bool | None = None

    def judge(self, case: OracleInput) -> Verdict:
        if not isinstance(case.task, Other) or self._takes_flat_outputs:
            return self._call(case, case.outputs, case.original_outputs)
        try:
            verdict = self._call(case, case.task.unflatten(case.outputs), case.task.unflatten(case.original_outputs))
        except NncovError as error:
            if self._takes_flat_outputs is not None:
                raise
            # A function that was written for nncov 0.1 takes one row of numbers for each input.
            try:
                verdict = self._call(case, case.outputs, case.original_outputs)
            except NncovError:
                raise error from error.__cause__
            self._takes_flat_outputs = True
        else:
            self._takes_flat_outputs = False
        return verdict

    def _call(self, case: OracleInput, outputs: Any, original_outputs: Any) -> Verdict:
        batch = case.batch
        # The function gets copies, so that it cannot change the findings.
        inputs = batch.inputs.clone() if batch.records is None else batch.records.to_user_input()
        try:
            failed = self.function(inputs, copy.deepcopy(outputs), copy.deepcopy(original_outputs))
            failed = torch.as_tensor(failed).cpu()
        except Exception as error:
            raise NncovError(
                f"The oracle {self.name} failed: {type(error).__name__}: {describe_error(error)}. "
                "It is called as oracle(inputs, outputs, seed_outputs)."
            ) from error
        if failed.dtype != torch.bool or failed.shape != (len(batch),):
            raise NncovError(
                f"The oracle {self.name} gave {failed.dtype} of shape {tuple(failed.shape)} for {len(batch)} "
                "inputs. Return one boolean for each, true where it fails."
            )
        return Verdict.from_mask(failed)


def list_oracle_specs(specs: OracleLike | Iterable[OracleLike] | None) -> list[OracleLike]:
    """Return the user's choice of none, one or several oracles as a list."""
    if isinstance(specs, str) or callable(specs):
        return [specs]
    return list(specs or ())


def choose_oracles(
    specs: OracleLike | Iterable[OracleLike] | None,
    second: ActivationExtractor | None,
    tolerance: float | None,
    task: Task,
) -> list[Oracle]:
    """Create the oracles. `finite` always comes first, and `label` is added only if nothing else defines a failure."""
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise UsageError(f"{option('tolerance')} must be 0 or more, not {tolerance}.")
    if task.has_outcomes and not task.tolerance_limits_movement:
        tolerance = None  # The task reads it, as a limit on the error.
    chosen = list_oracle_specs(specs)
    if second is not None:
        chosen.append("against")
    elif tolerance is not None:
        chosen.append("tolerance")
    elif not chosen:
        chosen.append("label")
    oracles = [_create_oracle(spec, second, tolerance) for spec in dict.fromkeys(["finite", *chosen])]
    if len({oracle.name for oracle in oracles}) < len(oracles):
        raise UsageError("Two oracles have the same name. Rename your function.")
    return oracles


def check_oracles(oracles: Iterable[Oracle], extractor: ActivationExtractor, outputs: Rows) -> None:
    """Raise an error if an oracle cannot judge outputs like these, which the model has given."""
    task = extractor.task
    limited = "the error" if task.has_outcomes and not task.tolerance_limits_movement else "how far an output may move"
    for oracle in oracles:
        if oracle.asks_task and not isinstance(task, Classification) and not task.can_compare:
            raise NncovError(
                f"{extractor.runner.model.name} has no classes, so say what a failure is. Give {option('tolerance')} "
                f"to limit {limited}, or {option('oracles', 'file.py:function')}, or say what the output means with "
                f"{option('task')}."
            )
        if getattr(oracle, "tolerance", None) is not None and not is_matrix(outputs):
            raise UsageError(
                f"{option('tolerance')} limits how far a row of numbers may move, and the task {task.name} has other "
                "outputs. Leave it out."
            )


def apply_oracles(oracles: Iterable[Oracle], case: OracleInput) -> list[Verdict]:
    """Return each oracle's verdict. An input whose output is not finite fails for that reason alone."""
    not_finite = ~are_finite(case.outputs)
    verdicts = []
    for oracle in oracles:
        verdict = oracle.judge(case)
        if not isinstance(oracle, FiniteOracle) and not_finite.any():
            margins = None if verdict.margins is None else verdict.margins.masked_fill(not_finite[:, None], torch.inf)
            verdict = replace(verdict, modes=verdict.modes.masked_fill(not_finite, PASSED), margins=margins)
        verdicts.append(verdict)
    return verdicts


def _create_oracle(spec: OracleLike, second: ActivationExtractor | None, tolerance: float | None) -> Oracle:
    if not isinstance(spec, str):
        return UserOracle(spec)
    if ":" in spec:
        return UserOracle(load_object(spec))
    if spec == "label":
        return LabelOracle()
    if spec == "finite":
        return FiniteOracle()
    if spec == "against" and second is not None:
        return DisagreementOracle(second, tolerance)
    if spec == "tolerance" and tolerance is not None:
        return ToleranceOracle(tolerance)
    if spec in BUILT_IN:
        raise UsageError(f"The oracle '{spec}' needs {option(spec)}.")
    raise UsageError(f"Unknown oracle '{spec}'. {suggest_choice(spec, [*BUILT_IN, 'file.py:function'])}")


def _exclude_expected_class(margins: Tensor, expected: Tensor) -> Tensor:
    """Make the margin of each input's expected class infinite, because reaching that class is no failure."""
    return margins.masked_fill(torch.arange(margins.shape[1]) == expected[:, None], torch.inf)
