"""Defines the oracles, which decide whether a changed input has made the model fail.

An oracle may tell several failure modes apart, and numbers them from 0. For a classifier, each wrong class is a mode.
What a prediction is, and when it is wrong, is decided by the task.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.errors import NncovError, UsageError, describe_error, option, suggest_choice
from nncov.io.user_code import load_object
from nncov.tasks.base import Task
from nncov.tasks.classification import Classification

OracleFunction = Callable[[Any, Tensor, Tensor], Any]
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
    outputs: Tensor
    expected: Tensor
    """What the task expects as the prediction for each input."""
    original_outputs: Tensor
    rounding: float = 0.0
    """A failure by less than this share of the outputs' size does not count, because rounding could undo it."""

    @property
    def classification(self) -> Classification:
        """The task, for the oracles that `check_oracles` allows only on classifiers."""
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
    """The failure mode of each input, or PASSED."""
    margins: Tensor | None = None
    """How far each input is from each failure mode, as (inputs, modes). It is infinite for an impossible mode."""

    @classmethod
    def from_mask(cls, failed: Tensor, margins: Tensor | None = None) -> "Verdict":
        """Make the verdict of an oracle that has a single failure mode."""
        return cls(torch.where(failed, 0, PASSED), margins)

    @property
    def failed(self) -> Tensor:
        return self.modes != PASSED


class Oracle(ABC):
    """This is the base class of all oracles."""

    name: str
    by_class = False
    """Whether the failure modes are the model's classes. Otherwise there is a single mode."""

    @abstractmethod
    def judge(self, case: OracleInput) -> Verdict:
        """Decide which inputs fail."""


class LabelOracle(Oracle):
    """An input fails if the task calls its prediction a failure."""

    name = "label"
    by_class = True

    def judge(self, case: OracleInput) -> Verdict:
        task = case.classification
        predictions = task.predict(case.outputs)
        failed = task.failed(predictions, case.expected) & case.is_decisive(case.outputs)
        margins = _exclude_expected_class(task.margins(case.outputs), case.expected)
        return Verdict(torch.where(failed, predictions, PASSED), margins)


class ToleranceOracle(Oracle):
    """An input fails if any output differs from the original's by more than the tolerance."""

    name = "tolerance"

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def judge(self, case: OracleInput) -> Verdict:
        margins = self.tolerance - (case.outputs - case.original_outputs).abs().amax(1, keepdim=True)
        failed = margins[:, 0] < -case.rounding_margins(case.outputs)
        return Verdict.from_mask(failed, margins)


class DisagreementOracle(Oracle):
    """An input fails if a second model predicts another class or, with a tolerance, gives an output too far away."""

    name = "against"

    def __init__(self, second: ActivationExtractor, tolerance: float | None) -> None:
        self.second = second
        self.tolerance = tolerance
        self.by_class = tolerance is None

    def judge(self, case: OracleInput) -> Verdict:
        second_outputs = self._run_second_model(case)
        if self.tolerance is not None:
            return ToleranceOracle(self.tolerance).judge(replace(case, original_outputs=second_outputs))
        task = case.classification
        predictions = task.predict(case.outputs)
        second_predictions = task.predict(second_outputs)
        decisive = case.is_decisive(case.outputs) & case.is_decisive(second_outputs)
        failed = (predictions != second_predictions) & decisive
        wrong_classes = torch.where(task.failed(second_predictions, case.expected), second_predictions, predictions)
        # Two versions of a model disagree near a decision boundary, so the distance counts on both sides of it.
        margins = torch.minimum(task.margins(case.outputs).abs(), task.margins(second_outputs).abs())
        return Verdict(torch.where(failed, wrong_classes, PASSED), _exclude_expected_class(margins, case.expected))

    def _run_second_model(self, case: OracleInput) -> Tensor:
        outputs = self.second.predict(case.batch).outputs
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
        return Verdict.from_mask(~case.outputs.isfinite().all(1))


class UserOracle(Oracle):
    """An input fails if the user's function says so."""

    def __init__(self, function: OracleFunction) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def judge(self, case: OracleInput) -> Verdict:
        batch = case.batch
        # The function gets copies, so that it cannot change the findings.
        inputs = batch.inputs.clone() if batch.records is None else batch.records.to_user_input()
        try:
            failed = torch.as_tensor(self.function(inputs, case.outputs.clone(), case.original_outputs.clone())).cpu()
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
    specs: OracleLike | Iterable[OracleLike] | None, second: ActivationExtractor | None, tolerance: float | None
) -> list[Oracle]:
    """Create the oracles. `finite` always comes first, and `label` is added only if nothing else defines a failure."""
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise UsageError(f"{option('tolerance')} must be 0 or more, not {tolerance}.")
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


def check_oracles(oracles: Iterable[Oracle], extractor: ActivationExtractor) -> None:
    """Raise an error if an oracle needs classes and the model has none. Call this once the model has run."""
    if extractor.task.classes is None and any(oracle.by_class for oracle in oracles):
        raise NncovError(
            f"{extractor.runner.model.name} has no classes, so say what a failure is. Give {option('tolerance')} "
            f"to limit how far an output may move, or {option('oracles', 'file.py:function')}."
        )


def apply_oracles(oracles: Iterable[Oracle], case: OracleInput) -> list[Verdict]:
    """Return each oracle's verdict. An input whose output is not finite fails for that reason alone."""
    not_finite = ~case.outputs.isfinite().all(1)
    verdicts = []
    for oracle in oracles:
        verdict = oracle.judge(case)
        if not isinstance(oracle, FiniteOracle) and not_finite.any():
            margins = None if verdict.margins is None else verdict.margins.masked_fill(not_finite[:, None], torch.inf)
            verdict = Verdict(verdict.modes.masked_fill(not_finite, PASSED), margins)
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
