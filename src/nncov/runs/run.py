"""The result of a measurement, and its file."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nncov.capture.layer_list import SkippedLayer
from nncov.criteria.lookup import NotMeasured, find_criterion
from nncov.criteria.result import Result
from nncov.io.files import PathLike
from nncov.io.storage import read_tree, report_damage, write_tree
from nncov.results import data_frame, to_json_dict
from nncov.runs.activity import LayerActivity
from nncov.runs.checks import run_warnings
from nncov.runs.gates import Gate
from nncov.runs.origin import Origin
from nncov.runs.samples import Samples, samples_from_tree, samples_to_tree
from nncov.runs.soundness import check_run
from nncov.runs.table import InputTable
from nncov.version import __version__

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`run["kmnc"]` or `run["kmnc:k=10"]` gives a criterion's `Result`."""

    criteria: tuple[Result, ...]
    layers: tuple[LayerActivity, ...]
    skipped: tuple[SkippedLayer, ...]
    table: InputTable
    origin: Origin
    sources: tuple[str, ...]
    shards: tuple[tuple[int, int], ...]
    """The parts (i, n) of a suite that this run holds. Empty if the suite was not sharded."""
    classes: int | None
    class_names: Mapping[int, str]
    trace: str | None
    notes: tuple[str, ...]
    _warnings: tuple[str, ...]
    _samples: Samples
    _reference_samples: Samples
    _states: tuple[Mapping[str, Any] | None, ...] = field(repr=False)
    """For each criterion that is defined, the `params` it was asked with and its `state`."""
    _file: str | None = None
    """Where it was loaded from."""
    gates: tuple[Gate, ...] = ()
    """The limits that the run was checked against. They are not stored in its file."""

    @property
    def passed(self) -> bool:
        """Whether every gate passed. A run without gates passes."""
        return all(gate.passed for gate in self.gates)

    @property
    def inputs(self) -> int:
        return len(self.table)

    @property
    def neurons(self) -> int:
        return sum(layer.neurons for layer in self.layers)

    @property
    def accuracy(self) -> float | None:
        """Over the labelled inputs. One that gave NaN or infinity counts as wrong."""
        labelled = int((self.table.label >= 0).sum())
        return int(self.table.correct.sum()) / labelled if labelled else None

    @property
    def warnings(self) -> tuple[str, ...]:
        """Everything that may make the numbers mislead, that of single criteria included."""
        return (*self._warnings, *run_warnings(self))

    def __getitem__(self, spec: str) -> Result:
        return find_criterion(spec, self.criteria)

    def __contains__(self, spec: str) -> bool:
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
        return True

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each criterion."""
        rows = [(r.label, r.name, r.kind, r.value, r.covered, r.total, r.reason) for r in self.criteria]
        frame = data_frame(rows, ["label", "name", "kind", "value", "covered", "total", "reason"])
        return frame.astype({"value": "float64", "covered": "Int64", "total": "Int64"})

    def __repr__(self) -> str:
        values = ", ".join(
            f"{r.label}={'undefined' if r.value is None else format(r.value, '.6g')}" for r in self.criteria
        )
        return f"<Run of {self.inputs:,} inputs: {values}>"

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import run_html

        return run_html(self)

    def _state(self, label: str) -> Mapping[str, Any] | None:
        stored = self._states[[result.label for result in self.criteria].index(label)]
        return None if stored is None else dict(stored["state"])

    def class_name(self, index: int) -> str:
        return self.class_names.get(index, str(index))

    def to_dict(self) -> dict[str, Any]:
        """The run as plain values, as `--json` writes it; a `Report` adds classes and gates."""
        table, origin = self.table, self.origin
        layers = [
            {key: getattr(layer, key) for key in ("name", "type", "neurons", "inputs", "never_active", "missed")}
            for layer in self.layers
        ]
        return to_json_dict(
            {
                "format": 1,
                "version": __version__,
                "model": origin.model,
                "inputs": self.inputs,
                "neurons": self.neurons,
                "accuracy": self.accuracy,
                "labelled": (table.label >= 0).sum(),
                "correct": table.correct.sum(),
                "non_finite": table.index[~table.finite],
                "criteria": [result.to_dict() for result in self.criteria],
                "layers": layers,
                "skipped": [asdict(layer) for layer in self.skipped],
                "trace": self.trace,
                "settings": origin.settings,
                "fingerprints": {**origin.fingerprints, "suite": table.fingerprint},
                "reference_inputs": origin.reference and origin.reference["inputs"],
                "warnings": self.warnings,
                "notes": self.notes,
            }
        )

    def save(self, path: PathLike) -> None:
        """Write the run file, atomically."""
        tree = {
            **{key: getattr(self, key) for key in ("sources", "shards", "classes", "trace", "notes")},
            "criteria": [result.to_tree() for result in self.criteria],
            "layers": [vars(layer) for layer in self.layers],
            "skipped": [vars(layer) for layer in self.skipped],
            "table": vars(self.table),
            "origin": vars(self.origin),
            "class_names": list(self.class_names.items()),
            "warnings": self._warnings,
            "samples": samples_to_tree(self._samples),
            "reference_samples": samples_to_tree(self._reference_samples),
            "states": self._states,
        }
        write_tree(path, "run", tree)

    @classmethod
    def load(cls, path: PathLike) -> "Run":
        """Read a run file. No code is run, and no model is needed."""
        tree = read_tree(path, "run")
        with report_damage("run", path):
            run = cls(
                criteria=tuple(map(Result.from_tree, tree["criteria"])),
                layers=tuple(LayerActivity(**layer) for layer in tree["layers"]),
                skipped=tuple(SkippedLayer(**layer) for layer in tree["skipped"]),
                table=InputTable(**tree["table"]),
                origin=Origin(**tree["origin"]),
                sources=tuple(tree["sources"]),
                shards=tuple((index, count) for index, count in tree["shards"]),
                classes=tree["classes"],
                class_names=dict(tree["class_names"]),
                trace=tree["trace"],
                notes=tuple(tree["notes"]),
                _warnings=tuple(tree["warnings"]),
                _samples=samples_from_tree(tree["samples"]),
                _reference_samples=samples_from_tree(tree["reference_samples"]),
                _states=tuple(tree["states"]),
                _file=str(path),
            )
            check_run(run)
        return run


def as_run(given: Run | PathLike, samples: bool = True) -> Run:
    """Without `samples` it has no pixels, text or file names."""
    run = given if isinstance(given, Run) else Run.load(given)
    return run if samples else replace(run, table=replace(run.table, names=None), _samples={}, _reference_samples={})
