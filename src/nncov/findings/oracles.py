"""What counts as a failure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nncov.capture.extractor import ActivationExtractor
from nncov.data.batch import Batch
from nncov.errors import NncovError, UsageError, describe_error, suggest_choice
from nncov.io.user_code import load_object

OracleFunction = Callable[[Any, Tensor, Tensor], Any]
OracleLike = str | OracleFunction

PASSED = -1
# Of the largest output: well above what batch sizes and devices change in float32.
ROUNDING_MARGIN = 1e-4
BUILT_IN = ("label", "tolerance", "against", "finite")


@dataclass(frozen=True, eq=False)
class OracleInput:
    """Some inputs to be judged, each derived from an original."""

    batch: Batch
    outputs: Tensor
    expected: Tensor
    """The right class; -1 for a model without classes."""
    original_outputs: Tensor
    slack: float = 0.0
    """A failure by less than this share of the largest output does not count: rounding could undo it."""


@dataclass(frozen=True, eq=False)
class Verdict:
    way: Tensor
    """For each input, in which of the oracle's ways it fails (for a classifier, the wrong class), or PASSED."""
    gaps: Tensor | None = None
    """(inputs, ways): how far each input is from failing in each way. Infinite where it cannot."""


class Oracle(ABC):
    name: str
    by_class = False
    """Its ways of failing are the model's classes. Otherwise it has one way."""
    needs_classes = False

    @abstractmethod
    def judge(self, trial: OracleInput) -> Verdict: ...


class LabelChange(Oracle):
    name, by_class, needs_classes = "label", True, True

    def judge(self, trial: OracleInput) -> Verdict:
        predicted, firm, gaps = _decision(trial.outputs, trial.slack)
        way = torch.where((predicted != trial.expected) & firm, predicted, PASSED)
        return Verdict(way, _without(gaps, trial.expected))


class Tolerance(Oracle):
    name = "tolerance"

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def judge(self, trial: OracleInput) -> Verdict:
        gaps = self.limit - (trial.outputs - trial.original_outputs).abs().amax(1, keepdim=True)
        return Verdict(_failing(gaps[:, 0] < -trial.slack * trial.outputs.abs().amax(1)), gaps)


class Disagreement(Oracle):
    """Classifiers disagree on the class; other models by more than the tolerance."""

    name = "against"

    def __init__(self, second: ActivationExtractor, limit: float | None) -> None:
        self.second, self.limit, self.by_class = second, limit, limit is None
        self.needs_classes = limit is None

    def judge(self, trial: OracleInput) -> Verdict:
        theirs = self.second.predict(trial.batch).outputs
        if theirs.shape != trial.outputs.shape:
            raise NncovError(
                f"{self.second.runner.model.name} gives {theirs.shape[1]:,} outputs, and the model under test "
                f"{trial.outputs.shape[1]:,}. Compare two versions of one model."
            )
        theirs = theirs.nan_to_num(torch.finfo(theirs.dtype).max)
        if self.limit is not None:
            return Tolerance(self.limit).judge(
                OracleInput(trial.batch, trial.outputs, trial.expected, theirs, trial.slack)
            )
        (mine, firm, gaps), (other, also_firm, other_gaps) = (
            _decision(x, trial.slack) for x in (trial.outputs, theirs)
        )
        strayed = torch.where(other == trial.expected, mine, other)
        # Two versions of a model part at its boundaries, so being far past one is as bad as far before it.
        nearness = torch.minimum(gaps.abs(), other_gaps.abs())
        return Verdict(
            torch.where((mine != other) & firm & also_firm, strayed, PASSED), _without(nearness, trial.expected)
        )


class NotFinite(Oracle):
    name = "finite"

    def judge(self, trial: OracleInput) -> Verdict:
        return Verdict(_failing(~trial.outputs.isfinite().all(1)))


class UserOracle(Oracle):
    def __init__(self, function: OracleFunction) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)

    def judge(self, trial: OracleInput) -> Verdict:
        batch = trial.batch
        inputs = batch.inputs.clone() if batch.records is None else batch.records.to_user_input()
        try:
            failed = torch.as_tensor(self.function(inputs, trial.outputs.clone(), trial.original_outputs.clone())).cpu()
        except Exception as error:
            raise NncovError(
                f"The oracle {self.name} failed: {type(error).__name__}: {describe_error(error)}. "
                "It is called as oracle(inputs, outputs, seed_outputs)."
            ) from error
        if failed.dtype != torch.bool or failed.shape != (len(trial.batch),):
            raise NncovError(
                f"The oracle {self.name} gave {failed.dtype} of shape {tuple(failed.shape)} for {len(trial.batch)} "
                "inputs. Return one boolean for each, true where it fails."
            )
        return Verdict(_failing(failed))


def choose_oracles(
    asked: OracleLike | Iterable[OracleLike] | None, second: ActivationExtractor | None, tolerance: float | None
) -> list[Oracle]:
    """`finite` always comes first. `label` is the default only where nothing else says what fails."""
    wanted = [asked] if isinstance(asked, str) or callable(asked) else list(asked or ())
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise UsageError(f"--tolerance must be 0 or more, not {tolerance}.")
    wanted += ["against"] if second else ["tolerance"] if tolerance is not None else [] if wanted else ["label"]
    built = [_oracle(item, second, tolerance) for item in dict.fromkeys(["finite", *wanted])]
    if len({oracle.name for oracle in built}) < len(built):
        raise UsageError("Two oracles have the same name. Rename your function.")
    return built


def check_oracles(oracles: Iterable[Oracle], extractor: ActivationExtractor) -> None:
    """Once the model has run, and so has shown whether it has classes."""
    if extractor.task.classes is None and any(oracle.needs_classes for oracle in oracles):
        raise NncovError(
            f"{extractor.runner.model.name} has no classes, so say what a failure is: --tolerance X for an output that moves by "
            "more than X, or --oracle file.py:function."
        )


def apply_oracles(oracles: Iterable[Oracle], trial: OracleInput) -> list[Verdict]:
    """An output that is not finite fails for that reason alone."""
    finite, found = trial.outputs.isfinite().all(1), []
    for oracle in oracles:
        verdict = oracle.judge(trial)
        if not (isinstance(oracle, NotFinite) or finite.all()):
            gaps = None if verdict.gaps is None else verdict.gaps.masked_fill(~finite[:, None], torch.inf)
            verdict = Verdict(verdict.way.masked_fill(~finite, PASSED), gaps)
        found.append(verdict)
    return found


def _oracle(item: OracleLike, second: ActivationExtractor | None, tolerance: float | None) -> Oracle:
    if not isinstance(item, str) or ":" in item:
        return UserOracle(load_object(item) if isinstance(item, str) else item)
    if item not in BUILT_IN:
        raise UsageError(f"Unknown oracle '{item}'. {suggest_choice(item, [*BUILT_IN, 'file.py:function'])}")
    if item == "against" and second is not None:
        return Disagreement(second, tolerance)
    if item == "tolerance" and tolerance is not None:
        return Tolerance(tolerance)
    if item in ("against", "tolerance"):
        raise UsageError(f"The oracle '{item}' needs --{item}.")
    return LabelChange() if item == "label" else NotFinite()


def _decision(logits: Tensor, slack: float) -> tuple[Tensor, Tensor, Tensor]:
    """The class, whether it leads by more than rounding, and how far each class is behind the best other one."""
    top, predicted = logits.topk(2).values, logits.argmax(1)
    rival = torch.where(torch.arange(logits.shape[1]) == predicted[:, None], top[:, 1:], top[:, :1])
    return predicted, top[:, 0] - top[:, 1] >= slack * logits.abs().amax(1), rival - logits


def _without(gaps: Tensor, expected: Tensor) -> Tensor:
    return gaps.masked_fill(torch.arange(gaps.shape[1]) == expected[:, None], torch.inf)


def _failing(failed: Tensor) -> Tensor:
    return torch.where(failed, 0, PASSED)
