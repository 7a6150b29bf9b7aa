"""A run is the result of a measurement. Reading and reporting one needs neither the model nor torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, cast

from nncov.capture.layer_list import SkippedLayer
from nncov.criteria.names import NotMeasured, find_criterion
from nncov.criteria.result import LayerResult, Result, ValueKind
from nncov.errors import ResultWarning
from nncov.io.files import PathLike
from nncov.io.formats import Tree
from nncov.io.schemas import StoredResult, StoredRun
from nncov.io.storage import read_tree, report_damage, write_tree
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_from_json,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_from_json,
    warnings_to_json,
)
from nncov.runs import run_warnings
from nncov.runs.activity import LayerActivity
from nncov.runs.gates import Gate
from nncov.runs.input_set import DiagnosisData
from nncov.runs.origin import Origin
from nncov.runs.samples import Samples, samples_from_stored, samples_to_tree
from nncov.runs.table import InputTable
from nncov.runs.task_record import TaskRecord
from nncov.tasks.outcomes import Metric, MetricTable
from nncov.version import __version__

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Run(BaseResult):
    """A run holds the `Result` of each criterion, and what was recorded of each layer and each input.

    Example:
        run = nncov.measure(model, test, train=train, criteria=["nlc", "kmnc:k=10"])
        run["kmnc"].value
        {result.label: result.value for result in run}
        run.save("run.nncov")
    """

    criteria: tuple[Result, ...]
    layers: tuple[LayerActivity, ...]
    skipped: tuple[SkippedLayer, ...]
    table: InputTable
    origin: Origin
    sources: tuple[str, ...]
    """The names of the suite's files or other sources."""
    shards: tuple[tuple[int, int], ...]
    """The parts (i, n) of a suite that this run holds. It is empty if the suite was not sharded."""
    task: str
    """The name of the task, such as "classification"."""
    metrics: Mapping[str, float | None]
    """The task's metrics by name, such as "accuracy". A metric is None where it is undefined."""
    classes: int | None
    class_names: Mapping[int, str]
    trace: str | None
    """The layer at which the surprise and region criteria compare inputs."""
    notes: tuple[str, ...]
    _warnings: tuple[str, ...]
    """The warnings that arose while measuring. The others follow from the run's content."""
    _samples: Samples
    _reference_samples: Samples
    _states: tuple[Mapping[str, Any] | None, ...]
    """For each criterion, the `params` that it was asked with and its `state`, or None if it is undefined."""
    _file: str | None = None
    """The file that the run was loaded from, for error messages."""
    gates: tuple[Gate, ...] = ()
    """The limits that the run was checked against. They are not stored in its file."""
    assumptions: tuple[Assumption, ...] = field(default=(), kw_only=True)
    """What nncov had to guess about the model and the data."""
    _diagnosis_data: DiagnosisData | None = field(default=None, kw_only=True)
    """What `check` needs of each input. `measure` does not gather it."""
    _task_record: TaskRecord | None = field(default=None, kw_only=True)
    """It is None for classification, and for a model whose outputs are not interpreted."""
    _is_compact: bool = field(default=False, kw_only=True)
    """Whether the states hold only what `diff` reads, so that no criterion can be rebuilt from them."""

    @property
    def metric_kinds(self) -> tuple[Metric, ...]:
        """How each of `metrics` is read, with the main one first."""
        return tuple(map(Metric, self.metrics)) if self._task_record is None else self._task_record.metric_kinds

    @property
    def has_failures(self) -> bool:
        """Whether a labelled input can fail. It cannot where there is only an error, and no tolerance for it."""
        return self.classes is not None if self._task_record is None else self._task_record.has_failures

    @property
    def _has_predictions(self) -> bool:
        return self.classes is not None or self.table.outcomes is not None

    @property
    def _error_name(self) -> str | None:
        """The name of the error by which groups of inputs are compared, or None if their failures are counted."""
        record = self._task_record
        return record.error_name if record is not None and record.slices_test_error else None

    @property
    def metric_tables(self) -> tuple[MetricTable, ...]:
        """The task's metrics broken down, for example by class."""
        return () if self._task_record is None else self._task_record.tables

    @property
    def inputs(self) -> int:
        """The number of inputs that were measured."""
        return len(self.table)

    @property
    def neurons(self) -> int:
        """The number of neurons in all measured layers."""
        return sum(layer.neurons for layer in self.layers)

    @property
    def accuracy(self) -> float | None:
        """The accuracy on the labelled inputs, if there are any. One that gave NaN or infinity counts as wrong."""
        return self.metrics.get("accuracy")

    @property
    def passed(self) -> bool:
        """Whether every gate passed. A run without gates passes."""
        return all(gate.passed for gate in self.gates)

    @property
    def warnings(self) -> tuple[ResultWarning, ...]:
        """Everything that may make the numbers mislead, including the warnings of single criteria."""
        warnings = [ResultWarning.of(warning) for warning in self._warnings]
        warnings += run_warnings.input_warnings(self.table)
        if self.classes is not None and self.accuracy is not None:
            warnings += run_warnings.label_warnings(self.table.label, self.classes, self.accuracy)
        warnings += run_warnings.layer_warnings(self.layers, self.skipped, self.table)
        warnings += run_warnings.shard_warnings(self.shards)
        warnings += run_warnings.criterion_warnings(self.criteria)
        return tuple(warnings)

    def __getitem__(self, spec: str) -> Result:
        """Return the result of a criterion such as "kmnc" or "kmnc:k=10"."""
        return find_criterion(spec, self.criteria)

    def __contains__(self, spec: str) -> bool:
        """Return whether a criterion of this name was measured, or `run[spec]` would find a result."""
        if any(result.name == spec for result in self.criteria):
            return True
        try:
            self[spec]
        except NotMeasured:
            return False
        return True

    def __iter__(self) -> Iterator[Result]:
        return iter(self.criteria)

    def __len__(self) -> int:
        return len(self.criteria)

    def __bool__(self) -> bool:
        return True  # Otherwise `__len__` would make a run without criteria false.

    def __repr__(self) -> str:
        values = []
        for result in self.criteria:
            value = "undefined" if result.value is None else f"{result.value:.6g}"
            values.append(f"{result.label}={value}")
        return f"<Run of {self.inputs:,} inputs: {', '.join(values)}>"

    def class_name(self, index: int) -> str:
        """Return the name of a class, or its index as text if it has none."""
        return self.class_names.get(index, str(index))

    def _describe_row(self, row: int, table: InputTable | None = None) -> tuple[str | None, str | None]:
        """Put the label and the prediction in a row of the run's table, or of another, into words if they are known."""
        table = self.table if table is None else table
        outcomes = table.outcomes
        if outcomes is None:
            label, predicted = int(table.label[row]), int(table.predicted[row])
            return self.class_name(label) if label >= 0 else None, self.class_name(
                predicted
            ) if predicted >= 0 else None
        if outcomes.expected_texts is None or outcomes.predicted_texts is None:
            return None, None
        return outcomes.expected_texts[row] if outcomes.labelled[row] else None, outcomes.predicted_texts[row]

    def _format_error(self, error: float) -> str:
        """Write an input's or a group's error, as a percentage if the task's main metric is a share."""
        return (
            f"{error:.1%}" if self.metric_kinds[0].is_fraction else f"{error:,.4g}" if error < 1e4 else f"{error:,.0f}"
        )

    def _stored_criterion(self, label: str) -> Mapping[str, Any] | None:
        """Return the `params` and `state` of the criterion with exactly this label, or None if it is undefined."""
        labels = [result.label for result in self.criteria]
        return self._states[labels.index(label)]

    def _state(self, label: str) -> Mapping[str, Any] | None:
        """Return the state of the criterion with exactly this label, or None if it is undefined."""
        stored = self._stored_criterion(label)
        return None if stored is None else dict(stored["state"])

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each criterion. `run.table.to_frame()` has one for each input."""
        rows = [
            (result.label, result.name, result.kind, result.value, result.covered, result.total, result.reason)
            for result in self.criteria
        ]
        frame = data_frame(rows, ["label", "name", "kind", "value", "covered", "total", "reason"])
        return frame.astype({"value": "float64", "covered": "Int64", "total": "Int64"})

    def to_dict(self) -> dict[str, Any]:
        """Return the run as plain values, as `--json` writes it. A `Report` adds the classes and the gates."""
        layers = [
            {
                "name": layer.name,
                "type": layer.type,
                "neurons": layer.neurons,
                "inputs": layer.inputs,
                "never_active": layer.never_active,
                "missed": layer.missed,
            }
            for layer in self.layers
        ]
        return to_json_dict(
            {
                "format": JSON_FORMAT,
                "version": __version__,
                "model": self.origin.model,
                "task": self.task,
                "inputs": self.inputs,
                "neurons": self.neurons,
                "accuracy": self.accuracy,
                "metrics": self.metrics,
                **({"metric_tables": [table.to_dict() for table in self.metric_tables]} if self._task_record else {}),
                "labelled": self.table.labelled.sum(),
                "correct": self.table.correct.sum(),
                "non_finite": self.table.index[~self.table.finite],
                "criteria": [result.to_dict() for result in self.criteria],
                "layers": layers,
                "skipped": [layer.to_dict() for layer in self.skipped],
                "trace": self.trace,
                "settings": self.origin.settings,
                "fingerprints": {**self.origin.fingerprints, "suite": self.table.fingerprint},
                "reference_inputs": self.origin.reference["inputs"] if self.origin.reference else None,
                **warnings_to_json(self.warnings),
                **assumptions_to_json(self.assumptions),
                "notes": self.notes,
            }
        )

    def save(self, path: PathLike) -> None:
        """Write the run file, atomically. `StoredRun` is its schema."""
        tree = {
            "origin": self.origin.to_tree(),
            "sources": self.sources,
            "shards": self.shards,
            "task": self.task,
            "metrics": self.metrics,
            "classes": self.classes,
            "class_names": list(self.class_names.items()),
            "criteria": [_result_to_tree(result) for result in self.criteria],
            "states": self._states,
            "layers": [layer.to_tree() for layer in self.layers],
            "skipped": [layer.to_dict() for layer in self.skipped],
            "trace": self.trace,
            "table": self.table.to_tree(),
            "samples": samples_to_tree(self._samples),
            "reference_samples": samples_to_tree(self._reference_samples),
            "notes": self.notes,
            **warnings_to_json(self._warnings),
            **assumptions_to_json(self.assumptions),
        }
        if self._diagnosis_data is not None:
            tree["diagnosis"] = self._diagnosis_data.to_tree()
        if self._task_record is not None:
            tree["task_record"] = self._task_record.to_tree()
        if self._is_compact:
            tree["compact"] = True
        write_tree(path, "run", tree)

    @classmethod
    def load(cls, path: PathLike) -> "Run":
        """Read a run file of this or any earlier release. No code is run, and no model is needed."""
        tree = read_tree(path, "run")
        with report_damage("run", path):
            stored = StoredRun.parse(tree)
            table = InputTable.from_stored(stored.table)
            return Run(
                criteria=tuple(_result_from_stored(result) for result in stored.criteria),
                layers=tuple(LayerActivity.from_stored(layer) for layer in stored.layers),
                skipped=tuple(
                    SkippedLayer(layer.name, layer.type, layer.reason, layer.code) for layer in stored.skipped
                ),
                table=table,
                origin=Origin.from_stored(stored.origin),
                sources=tuple(stored.sources),
                shards=tuple(stored.shards),
                task=stored.task,
                metrics=stored.metrics,
                classes=stored.classes,
                class_names=dict(stored.class_names),
                trace=stored.trace,
                notes=tuple(stored.notes),
                _warnings=warnings_from_json(dict(stored)),
                _samples=samples_from_stored(stored.samples),
                _reference_samples=samples_from_stored(stored.reference_samples),
                _states=tuple(None if state is None else dict(state) for state in stored.states),
                _file=str(path),
                assumptions=assumptions_from_json(dict(stored)),
                _diagnosis_data=DiagnosisData.from_stored(stored.diagnosis, table) if stored.diagnosis else None,
                _task_record=TaskRecord.from_stored(stored.task_record) if stored.task_record else None,
                _is_compact=stored.compact,
            )


def as_run(source: Run | PathLike, samples: bool = True) -> Run:
    """Return a run, loading it if it is given as a path. Without `samples` it has no pixels, text or file names."""
    run = source if isinstance(source, Run) else Run.load(source)
    if type(run) is not Run:  # The findings of a diagnosis would not hold for a run that is changed or combined.
        run = Run(**run_fields(run))
    if samples:
        return run
    data = None if run._diagnosis_data is None else run._diagnosis_data.without_samples()
    record = None if run._task_record is None else replace(run._task_record, drawings={})
    table = run.table.without_samples()
    return replace(run, table=table, _samples={}, _reference_samples={}, _diagnosis_data=data, _task_record=record)


def run_fields(run: Run) -> dict[str, Any]:
    """Return the values of the fields that `Run` declares, by name."""
    return {run_field.name: getattr(run, run_field.name) for run_field in fields(Run)}


def _result_to_tree(result: Result) -> Tree:
    """Return the values of a `StoredResult`."""
    layers = {
        name: {
            "value": layer.value,
            "covered": layer.covered,
            "total": layer.total,
            "fraction": layer.fraction,
            "neurons": layer.neurons,
        }
        for name, layer in result.layers.items()
    }
    return {
        "name": result.name,
        "label": result.label,
        "params": result.params,
        "kind": result.kind,
        "value": result.value,
        "covered": result.covered,
        "total": result.total,
        "layers": layers,
        "details": result.details,
        "notes": result.notes,
        **warnings_to_json(result.warnings),
        "reason": result.reason,
        "title": result.title,
        "means": result.means,
        "caveat": result.caveat,
    }


def _result_from_stored(stored: StoredResult) -> Result:
    layers = {
        name: LayerResult(layer.value, layer.covered, layer.total, layer.fraction, layer.neurons)
        for name, layer in stored.layers.items()
    }
    return Result(
        name=stored.name,
        label=stored.label,
        params=stored.params,
        kind=cast(ValueKind, stored.kind),
        value=stored.value,
        covered=stored.covered,
        total=stored.total,
        layers=layers,
        details=stored.details,
        notes=tuple(stored.notes),
        warnings=warnings_from_json(dict(stored)),
        reason=stored.reason,
        title=stored.title,
        means=stored.means,
        caveat=stored.caveat,
    )
