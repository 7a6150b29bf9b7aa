"""Holds the results of `attack`, `robustness` and `defence`. Reports read them, so this module needs no torch."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nncov.errors import ResultWarning
from nncov.findings.folder import FindingInputs
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_to_json,
)

if TYPE_CHECKING:
    import pandas as pd

_CLEVER_COLUMNS = (
    "index",
    "predicted",
    "score",
    "capped",
    "refuted",
    "rival",
    "margin",
    "lipschitz",
    "largest",
    "shape",
    "ks_p",
    "fallback",
    "reason",
)


@dataclass(frozen=True)
class AttackResult:
    """These are the figures of one attack."""

    name: str
    label: str
    """The name, with the parameters that differ from their defaults."""
    params: Mapping[str, Any]
    attacked: int
    """The number of inputs that the model got right and that are not of the target class."""
    successes: int
    undecided: int
    """The number of unbroken inputs at which the gradient is zero. They do not count as robust."""
    robust_correct: int | None
    """The number of inputs that are still right, or None if all attacked inputs are undecided."""
    robust_accuracy: float | None
    median_l2: float | None
    """The median L2 distance of the successes."""
    metrics: Mapping[str, Any] = field(repr=False)
    """The attack metrics of docs/reference/attacks.md. `ald` and `distance` hold a value for each norm."""
    stages: Mapping[str, int] | None = field(default=None, kw_only=True)
    """For `auto`, the successes of each attack that it ran, in their order."""

    def to_dict(self) -> dict[str, Any]:
        """Return the attack's entry in the JSON of `attack`."""
        return {
            "name": self.name,
            "label": self.label,
            "params": self.params,
            "attacked": self.attacked,
            "successes": self.successes,
            "undecided": self.undecided,
            "robust_correct": self.robust_correct,
            "robust_accuracy": self.robust_accuracy,
            "median_l2": self.median_l2,
            "metrics": self.metrics,
            **({} if self.stages is None else {"stages": self.stages}),
        }


@dataclass(frozen=True, eq=False)
class AttackReport(BaseResult):
    """This is what `nncov.attack` returns: each attack's figures, the worst case over all, and the examples.

    Example:
        report = nncov.attack(model, test_loader, attacks=["fgsm", "pgd"], eps=8 / 255)
        report.robust_accuracy, report.attacks[0].metrics["mr"]
    """

    inputs: int
    correct: int
    robust_correct: int | None
    """The number of inputs that every attack left right, or None if the gradient is zero at all of them."""
    attacks: tuple[AttackResult, ...]
    curves: Mapping[str, Mapping[str, list[float]]] = field(repr=False)
    """For each norm, the worst-case `accuracy` at some `budgets`."""
    classes: int = field(repr=False)
    class_names: Mapping[int, str] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""
    quick_look: bool = field(default=False, kw_only=True, repr=False)
    """Whether the attack was the default one, which is fast and leaves the robust accuracy too high."""
    findings: tuple[Mapping[str, Any], ...] = field(repr=False)
    examples: FindingInputs | None = field(repr=False)
    """`examples.x[i]` is the input of `findings[i]`. It is None if no samples are kept."""

    @property
    def robust_accuracy(self) -> float | None:
        """The share of all inputs that every attack left right."""
        return None if self.robust_correct is None else self.robust_correct / self.inputs

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values = {
            "format": JSON_FORMAT,
            "inputs": self.inputs,
            "correct": self.correct,
            "accuracy": self.correct / self.inputs,
            "robust_correct": self.robust_correct,
            "robust_accuracy": self.robust_accuracy,
            "attacks": [attack.to_dict() for attack in self.attacks],
            "quick_look": self.quick_look,
            "curves": self.curves,
            "classes": self.classes,
            "settings": self.settings,
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each attack. A metric with a value for each norm has columns such as `ald_2`."""
        rows = []
        for attack in self.attacks:
            row = attack.to_dict()
            for name, value in row.pop("metrics").items():
                if isinstance(value, Mapping):
                    row |= {f"{name}_{norm}": value[norm] for norm in value}
                else:
                    row[name] = value
            rows.append(row)
        return data_frame(rows)


@dataclass(frozen=True)
class CleverScores:
    """These are the CLEVER scores of some inputs, with the settings that gave them."""

    norm: str
    radius: float
    batches: int
    samples: int
    """The number of points in each batch."""
    rivals: int
    """The number of other classes that were looked at."""
    target: int | None
    inputs: tuple[Mapping[str, Any], ...] = field(repr=False)
    """For each input, its score and the diagnostics of the fit that gave it."""

    @property
    def scores(self) -> list[float | None]:
        """Each input's score, or None where it is undefined."""
        return [row["score"] for row in self.inputs]

    @property
    def mean(self) -> float | None:
        """The mean of the scores that are defined."""
        defined = [score for score in self.scores if score is not None]
        return statistics.fmean(defined) if defined else None

    @property
    def capped(self) -> int:
        """The number of scores that the radius cut off."""
        return sum(row["capped"] for row in self.inputs)

    @property
    def refuted(self) -> int:
        """The number of scores within which an attack changed the class."""
        return sum(row["refuted"] for row in self.inputs)

    @property
    def fallbacks(self) -> int:
        """The number of scores that rest on the largest sampled gradient, because no Weibull distribution fitted."""
        return sum(row.get("fallback") is not None for row in self.inputs)


@dataclass(frozen=True)
class LipschitzBound:
    """This is an upper bound on the model's Lipschitz constant in the L-infinity norm."""

    log10: float | None
    reason: str | None = None
    """Why the bound is undefined, if it is."""


@dataclass(frozen=True)
class RobustnessResult(BaseResult):
    """This is what `nncov.robustness` returns.

    Example:
        result = nncov.robustness(model, images, limit=20)
        result.clever.mean, result.lipschitz.log10
    """

    model: str
    sources: tuple[str, ...]
    clever: CleverScores
    lipschitz: LipschitzBound
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        clever = self.clever
        values = {
            "format": JSON_FORMAT,
            "model": self.model,
            "sources": self.sources,
            "clever": {
                "scores": clever.scores,
                "mean": clever.mean,
                "capped": clever.capped,
                "refuted": clever.refuted,
                "fallbacks": clever.fallbacks,
                "norm": clever.norm,
                "radius": clever.radius,
                "batches": clever.batches,
                "samples": clever.samples,
                "rivals": clever.rivals,
                "target": clever.target,
                "inputs": clever.inputs,
            },
            "lipschitz": {"log10": self.lipschitz.log10, "reason": self.lipschitz.reason},
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each input, with its CLEVER score and the diagnostics of its fit."""
        return data_frame(list(self.clever.inputs), _CLEVER_COLUMNS)


@dataclass(frozen=True)
class DefenceResult(BaseResult):
    """This is what `nncov.defence` returns. All counts and metrics are over the labelled clean inputs.

    Example:
        result = nncov.defence(model, test_loader, defended=hardened_model, attacks="pgd:eps=8/255")
        result.cav, result.defended.robust_accuracy
    """

    models: tuple[str, str]
    """The names of the original and the defended model."""
    inputs: int
    correct: int
    defended_correct: int
    cav: float
    """The change in accuracy, which is `crr` - `csr`."""
    crr: float
    """The share of the inputs that only the defended model gets right."""
    csr: float
    """The share of the inputs that only the original model gets right."""
    ccv: float | None
    """The mean absolute change in the label's probability, where both models are right."""
    cos: float | None
    """The mean Jensen-Shannon divergence of the two outputs, where both models are right."""
    original: AttackReport | None = field(repr=False)
    """How the original model fares under attack, if that was asked for."""
    defended: AttackReport | None = field(repr=False)
    """How the defended model fares under attack, if that was asked for."""
    warnings: tuple[ResultWarning, ...]
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as `--json` writes it."""
        values = {
            "format": JSON_FORMAT,
            "models": self.models,
            **self._clean_figures(),
            "original": None if self.original is None else self.original.to_dict(),
            "defended": None if self.defended is None else self.defended.to_dict(),
            **warnings_to_json(self.warnings),
            **assumptions_to_json(self.assumptions),
        }
        return to_json_dict(values)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row with the counts and the five metrics, and both robust accuracies if attacks were run."""
        row = self._clean_figures()
        if self.original is not None and self.defended is not None:
            row["robust_accuracy"] = self.original.robust_accuracy
            row["defended_robust_accuracy"] = self.defended.robust_accuracy
        return data_frame([row])

    def _clean_figures(self) -> dict[str, float | None]:
        return {
            "inputs": self.inputs,
            "correct": self.correct,
            "defended_correct": self.defended_correct,
            "cav": self.cav,
            "crr": self.crr,
            "csr": self.csr,
            "ccv": self.ccv,
            "cos": self.cos,
        }
