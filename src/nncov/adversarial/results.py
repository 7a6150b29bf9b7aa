"""The results of `attack`, `robustness` and `defence`. Free of torch."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nncov.findings.folder import FindingInputs, write_folder
from nncov.results import to_json_dict


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return to_json_dict({"format": 1, **values})


@dataclass(frozen=True)
class AttackResult:
    name: str
    label: str
    params: Mapping[str, Any]
    attacked: int
    """Inputs that the model got right and that are not of the target class."""
    successes: int
    undecided: int
    """Unbroken inputs at which the gradient is zero. They do not count as robust."""
    robust_correct: int | None
    robust_accuracy: float | None
    median_l2: float | None
    metrics: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, eq=False)
class AttackReport:
    """What `attack` returns. `examples.x[i]` is the input of `findings[i]`."""

    inputs: int
    correct: int
    robust_correct: int | None
    """The worst case: inputs that every attack left right."""
    attacks: tuple[AttackResult, ...]
    curves: Mapping[str, Mapping[str, list[float]]] = field(repr=False)
    """For each norm, the worst-case `accuracy` at some `budgets`."""
    classes: int = field(repr=False)
    class_names: Mapping[int, str] = field(repr=False)
    settings: Mapping[str, Any] = field(repr=False)
    warnings: tuple[str, ...]
    findings: tuple[Mapping[str, Any], ...] = field(repr=False)
    examples: FindingInputs | None = field(repr=False)

    @property
    def robust_accuracy(self) -> float | None:
        return None if self.robust_correct is None else self.robust_correct / self.inputs

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        keys = ("inputs", "correct", "robust_correct", "robust_accuracy", "curves", "classes", "settings", "warnings")
        values = {key: getattr(self, key) for key in keys}
        return _plain({**values, "accuracy": self.correct / self.inputs, "attacks": list(map(vars, self.attacks))})

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import attack_html

        return attack_html(self)

    def _save(self, folder: Path) -> None:
        manifest = {**self.to_dict(), "class_names": self.class_names, "findings": self.findings}
        write_folder(folder, "attack", {key: manifest[key] for key in manifest if key != "format"}, self.examples)


@dataclass(frozen=True)
class CleverScores:
    norm: str
    radius: float
    batches: int
    samples: int
    rivals: int
    target: int | None
    inputs: tuple[Mapping[str, Any], ...] = field(repr=False)
    """For each input, its score with the diagnostics of the fit that gave it."""

    @property
    def scores(self) -> list[float | None]:
        return [row["score"] for row in self.inputs]

    @property
    def mean(self) -> float | None:
        known = [score for score in self.scores if score is not None]
        return statistics.fmean(known) if known else None

    @property
    def capped(self) -> int:
        return sum(row["capped"] for row in self.inputs)

    @property
    def refuted(self) -> int:
        return sum(row["refuted"] for row in self.inputs)

    @property
    def fallbacks(self) -> int:
        return sum(row.get("fallback") is not None for row in self.inputs)


@dataclass(frozen=True)
class LipschitzBound:
    log10: float | None
    reason: str | None = None
    """Why it is undefined."""


@dataclass(frozen=True)
class RobustnessResult:
    model: str
    sources: tuple[str, ...]
    clever: CleverScores
    lipschitz: LipschitzBound
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        derived = {key: getattr(self.clever, key) for key in ("scores", "mean", "capped", "refuted", "fallbacks")}
        return _plain({**vars(self), "clever": {**derived, **vars(self.clever)}, "lipschitz": vars(self.lipschitz)})

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import robustness_html

        return robustness_html(self)


@dataclass(frozen=True)
class DefenceResult:
    models: tuple[str, str]
    inputs: int
    correct: int
    defended_correct: int
    cav: float
    crr: float
    csr: float
    ccv: float | None
    cos: float | None
    original: AttackReport | None = field(repr=False)
    """How each model fares under attack, if that was asked for."""
    defended: AttackReport | None = field(repr=False)
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain values, as `--json` writes it."""
        return _plain({key: v.to_dict() if isinstance(v, AttackReport) else v for key, v in vars(self).items()})

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import defence_html

        return defence_html(self)
