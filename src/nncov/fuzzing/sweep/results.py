"""The result of a sweep, and its stored form. The keys are spelled out, so that a rename cannot change them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nncov.errors import NncovError, option
from nncov.io.files import PathLike, read_text
from nncov.io.formats import FORMATS, check_format
from nncov.io.storage import report_damage
from nncov.results import (
    Assumption,
    BaseResult,
    assumptions_from_json,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_from_json,
    warnings_to_json,
)
from nncov.runs.gates import Gate
from nncov.runs.paired_test import ALPHA
from nncov.tasks.outcomes import Metric
from nncov.version import __version__

if TYPE_CHECKING:
    import pandas as pd

SWEEP_FILE = "sweep.json"
CLEAN = "clean"
STRENGTHS = (0.2, 0.4, 0.6, 0.8, 1.0)
# These are the metrics of inputs without labels.
AGREEMENT = Metric("agreement")
OUTPUT_CHANGE = Metric("output_change", higher_is_better=False, is_fraction=False)

Bounds = tuple[float, float] | None
"""The ends of a 95% interval, or None if there is none."""


@dataclass(frozen=True)
class PairedDifference:
    """This is the difference in the main metric between two sets of outcomes of the same inputs."""

    value: float | None
    interval: Bounds
    p: float | None
    """The two-sided p-value, corrected by Holm's method for the number of conditions."""
    newly_failing: int | None
    """The number of inputs that fail only here. It is None for a task whose inputs cannot fail."""
    newly_passing: int | None

    @property
    def is_significant(self) -> bool:
        """Whether chance does not explain the difference."""
        return self.p is not None and self.p <= ALPHA

    def to_dict(self) -> dict[str, Any]:
        """Return the difference as plain values, as `--json` writes it."""
        counts = {"newly_failing": self.newly_failing, "newly_passing": self.newly_passing}
        return {"value": self.value, "interval": self.interval, "p": self.p, **counts}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any] | None) -> "PairedDifference | None":
        """Read what `to_dict` wrote."""
        if values is None:
            return None
        interval = _read_bounds(values["interval"])
        return cls(values["value"], interval, values["p"], values["newly_failing"], values["newly_passing"])


@dataclass(frozen=True)
class SweepScore:
    """This says how one model did under one condition."""

    metrics: Mapping[str, float | None]
    """All the task's metrics, with the main one first."""
    interval: Bounds
    change: PairedDifference | None
    """The main metric minus its clean value."""
    changed_predictions: int | None
    """The number of inputs that are predicted otherwise than when clean. It is None without distinct predictions."""
    mean_prediction: float | None
    """The share of inputs that get the second of two classes, or the mean of a regressor's one output."""

    @property
    def value(self) -> float | None:
        """The main metric."""
        return next(iter(self.metrics.values()))

    def to_dict(self) -> dict[str, Any]:
        """Return the score as plain values, as `--json` writes it."""
        return {
            "value": self.value,
            "interval": self.interval,
            "metrics": dict(self.metrics),
            "change": self.change and self.change.to_dict(),
            "changed_predictions": self.changed_predictions,
            "mean_prediction": self.mean_prediction,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SweepScore":
        """Read what `to_dict` wrote."""
        return cls(
            dict(values["metrics"]),
            _read_bounds(values["interval"]),
            PairedDifference.from_dict(values["change"]),
            values["changed_predictions"],
            values["mean_prediction"],
        )


@dataclass(frozen=True)
class SweepPoint:
    """This holds the scores under one condition: a mutator at a strength, a value of a column, or the clean inputs."""

    mutator: str
    column: str | None
    """The column of a table that was changed. Several have commas between them."""
    strength: float | None
    category: str | None
    """The value that the column was set to. It is None for each row's worst combination of values."""
    changed_inputs: int
    """The number of inputs that differ from their originals. The others count with their clean outcome."""
    fingerprint: str
    """A hash of the changed inputs, which is equal in two sweeps that used the same ones."""
    score: SweepScore
    against: SweepScore | None = None
    """The score of the second model."""
    difference: PairedDifference | None = None
    """The main metric of the model minus that of the second model."""

    @property
    def is_worst_combination(self) -> bool:
        return self.column is not None and self.strength is None and self.category is None

    @property
    def series(self) -> str:
        """The name that the conditions of one mutator, or of one column, share."""
        return name_series(self.mutator, self.column, self.is_worst_combination)

    def to_dict(self) -> dict[str, Any]:
        """Return the point as plain values, as `--json` writes it."""
        return {
            "mutator": self.mutator,
            "column": self.column,
            "strength": self.strength,
            "category": self.category,
            "changed_inputs": self.changed_inputs,
            "fingerprint": self.fingerprint,
            **self.score.to_dict(),
            "against": self.against and self.against.to_dict(),
            "difference": self.difference and self.difference.to_dict(),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SweepPoint":
        """Read what `to_dict` wrote."""
        return cls(
            str(values["mutator"]),
            values["column"],
            values["strength"],
            values["category"],
            int(values["changed_inputs"]),
            str(values["fingerprint"]),
            SweepScore.from_dict(values),
            None if values["against"] is None else SweepScore.from_dict(values["against"]),
            PairedDifference.from_dict(values["difference"]),
        )


def name_series(mutator: str, column: str | None, takes_worst: bool) -> str:
    """Name a series, as in "fog", "step in age" or "any category in race, sex"."""
    if column is None:
        return mutator
    return f"any {mutator} in {column}" if takes_worst else f"{mutator} in {column}"


@dataclass(frozen=True, eq=False)
class SweepExample:
    """This is one input under one mutator, for the report. Each list starts with the clean input."""

    series: str
    source: int
    """The input's index in the suite."""
    inputs: Sequence[Any]
    """The images or clips as arrays, or the records."""
    changes: Sequence[str]
    predictions: Sequence[str]
    failed: Sequence[bool]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(BaseResult):
    """A sweep holds the task's metric under each mutator and strength, beside its clean value.

    Example:
        sweep = nncov.fuzz(model, (images, labels), sweep=True)
        sweep.to_frame().pivot(index="mutator", columns="strength", values="value")
    """

    metric_kinds: tuple[Metric, ...]
    inputs: int
    scored_inputs: int
    """The number of inputs that the metrics are over: those with a label, or without labels with a prediction."""
    clean: SweepPoint
    points: tuple[SweepPoint, ...]
    settings: Mapping[str, Any]
    gates: tuple[Gate, ...] = ()
    warnings: tuple[str, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    examples: tuple[SweepExample, ...] = ()
    """The inputs that the report shows. They are not stored."""

    @property
    def metric(self) -> Metric:
        """The main metric, which has the intervals."""
        return self.metric_kinds[0]

    @property
    def passed(self) -> bool:
        """Whether all gates passed."""
        return all(gate.passed for gate in self.gates)

    @property
    def series(self) -> dict[str, list[SweepPoint]]:
        """The points of each mutator, or of each column of a table."""
        grouped: dict[str, list[SweepPoint]] = {}
        for point in self.points:
            grouped.setdefault(point.series, []).append(point)
        return grouped

    def __repr__(self) -> str:
        return f"<Sweep of {self.metric.name} under {len(self.points):,} conditions on {self.inputs:,} inputs>"

    def to_dict(self) -> dict[str, Any]:
        """Return the sweep as plain values, as `--json` and sweep.json hold it."""
        kinds = [
            {"name": kind.name, "higher_is_better": kind.higher_is_better, "is_fraction": kind.is_fraction}
            for kind in self.metric_kinds
        ]
        return to_json_dict(
            {
                "format": FORMATS["sweep"],
                "version": __version__,
                "metric": self.metric.name,
                "metric_kinds": kinds,
                "inputs": self.inputs,
                "scored_inputs": self.scored_inputs,
                "clean": self.clean.to_dict(),
                "sweep": [point.to_dict() for point in self.points],
                "gates": [gate.to_dict() for gate in self.gates],
                "passed": self.passed,
                "settings": self.settings,
                **warnings_to_json(self.warnings),
                **assumptions_to_json(self.assumptions),
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for the clean inputs, and one for each condition."""
        frame = data_frame([_frame_row(point) for point in (self.clean, *self.points)])
        return frame.dropna(axis="columns", how="all")

    @classmethod
    def load(cls, path: PathLike) -> "Sweep":
        """Read the folder that a sweep wrote, or its JSON file. This needs no model."""
        file = Path(path, SWEEP_FILE) if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise NncovError(f"There is no sweep at {path}. Name the {option('out')} folder of one, or its JSON file.")
        with report_damage("sweep", file):
            values = json.loads(read_text(file))
            check_format(values, file, "sweep")
            kinds = [
                Metric(kind["name"], kind["higher_is_better"], kind["is_fraction"]) for kind in values["metric_kinds"]
            ]
            return cls(
                tuple(kinds),
                int(values["inputs"]),
                int(values["scored_inputs"]),
                SweepPoint.from_dict(values["clean"]),
                tuple(map(SweepPoint.from_dict, values["sweep"])),
                dict(values["settings"]),
                tuple(map(_read_gate, values["gates"])),
                warnings_from_json(values),
                assumptions_from_json(values),
            )


def _read_bounds(values: Sequence[float] | None) -> Bounds:
    if values is None:
        return None
    low, high = values
    return float(low), float(high)


def _read_gate(values: Mapping[str, Any]) -> Gate:
    switches = values.get("higher_is_better", True), values.get("relative", False)
    return Gate(values["name"], values["rule"], values["kind"], values["limit"], values["value"], *switches)


def _frame_row(point: SweepPoint) -> dict[str, Any]:
    score = point.score
    row = {"mutator": point.mutator, "column": point.column, "strength": point.strength, "category": point.category}
    row |= _interval_columns(("value", "low", "high"), score.value, score.interval)
    row |= _difference_columns("change", score.change)
    counts = {
        "newly_failing": score.change and score.change.newly_failing,
        "newly_passing": score.change and score.change.newly_passing,
        "changed_inputs": point.changed_inputs,
        "changed_predictions": score.changed_predictions,
        "mean_prediction": score.mean_prediction,
    }
    second: dict[str, Any] = {}
    if point.against is not None:
        names = ("against", "against_low", "against_high")
        second = _interval_columns(names, point.against.value, point.against.interval)
        second |= _difference_columns("difference", point.difference)
    # A user's metric may have the name of another column, which then stays.
    return {**row, **counts, **second} | {name: value for name, value in score.metrics.items() if name not in row}


def _interval_columns(names: Sequence[str], value: float | None, interval: Bounds) -> dict[str, Any]:
    return dict(zip(names, (value, *(interval or (None, None))), strict=True))


def _difference_columns(name: str, difference: PairedDifference | None) -> dict[str, Any]:
    difference = difference or PairedDifference(None, None, None, None, None)
    columns = _interval_columns((name, f"{name}_low", f"{name}_high"), difference.value, difference.interval)
    return columns | {f"{name}_p": difference.p}
