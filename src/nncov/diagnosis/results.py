"""Defines `Diagnosis`, the run with findings that `check` returns. Reading one needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nncov.diagnosis.findings import (
    ClassFigures,
    DataName,
    Duplicates,
    Example,
    Gap,
    Headline,
    Interval,
    Leak,
    NewData,
    Slice,
    SuspectLabel,
    UserGroup,
)
from nncov.errors import ResultWarning, UsageError, format_count, suggest_choice
from nncov.io.files import PathLike, write_text
from nncov.io.spreadsheet import format_csv
from nncov.results import data_frame, to_json_dict
from nncov.runs.input_set import DiagnosisData, InputSet
from nncov.runs.per_class import by_class
from nncov.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

    # It imports SciPy, which the reports of other runs do not need.
INPUT_LISTS = ("slices", "gaps", "leaks", "duplicates", "suspect_labels")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Diagnosis(Run):
    """`check` returns a diagnosis. It is a run with findings, and each list has the most important first.

    Example:
        diagnosis = nncov.check(model, test, train=train, new=new)
        [headline.sentence for headline in diagnosis.headlines]
        diagnosis.slices[0].inputs
        diagnosis.to_frame("suspect_labels")
    """

    headlines: tuple[Headline, ...] = ()
    """At most five findings, in order of importance."""
    limits: tuple[str, ...] = ()
    """Sentences on what was looked for and not found, with what could have been found, and on what was skipped."""
    accuracy_interval: Interval | None = None
    slices: tuple[Slice, ...] = ()
    gaps: tuple[Gap, ...] = ()
    groups: tuple[UserGroup, ...] = ()
    leaks: tuple[Leak, ...] = ()
    accuracy_without_leaks: float | None = None
    duplicates: tuple[Duplicates, ...] = ()
    suspect_labels: tuple[SuspectLabel, ...] = ()
    class_figures: tuple[ClassFigures, ...] = ()
    confusions: tuple[tuple[int, int, int], ...] = ()
    """The cells of the confusion matrix that are not 0, as (label, predicted, inputs), largest first."""
    new: NewData | None = None
    searched: frozenset[str] = frozenset()
    """Which of "slices", "gaps", "leaks" and "shift" could be looked for."""
    _diagnosis_warnings: tuple[ResultWarning, ...] = ()

    @cached_property
    def data(self) -> DiagnosisData:
        """The stored features, properties and tables of the suite, the training data and the new data."""
        return self._diagnosis_data or DiagnosisData(InputSet.without_features(self.table))

    @property
    def warnings(self) -> tuple[ResultWarning, ...]:
        """The warnings of the run, and those of its diagnosis."""
        return (*super().warnings, *self._diagnosis_warnings)

    def __repr__(self) -> str:
        counts = [
            format_count(len(self.slices), "slice"),
            format_count(len(self.gaps), "gap"),
            format_count(len(self.leaks), "leak"),
        ]
        return f"<Diagnosis of {self.inputs:,} inputs: {', '.join(counts)}>"

    def example(self, index: int, source: DataName = "test") -> Example:
        """Return what can be shown of an input. Only some inputs have a thumbnail."""
        table = self.data.input_sets[source].table
        row = int(np.searchsorted(table.index, index))
        name = table.names[row] if table.names else None
        thumbnail = self.thumbnails(source).get(index)
        classes = int(table.label[row]), int(table.predicted[row])
        return Example(
            source, index, *classes, name, thumbnail, *self._describe_row(row, table), bool(table.failed[row])
        )

    def thumbnails(self, source: DataName = "test") -> Mapping[int, bytes]:
        """Return the JPEG files that the run holds of a data set's inputs, by index."""
        return self._thumbnails[source]

    @cached_property
    def _thumbnails(self) -> dict[str, dict[int, bytes]]:
        thumbnails = {name: dict(input_set.thumbnails) for name, input_set in self.data.input_sets.items()}
        for name, samples in (("test", self._samples), ("train", self._reference_samples)):
            files = {index: sample.thumbnail for index, sample in samples.items() if sample.thumbnail}
            thumbnails[name] = files | thumbnails.get(name, {})
        return thumbnails

    def to_frame(self, table: str = "headlines") -> "pd.DataFrame":
        """Return one of the diagnosis's tables as a DataFrame.

        Args:
            table: "headlines", "groups", "classes" or "criteria", or a list with a row for each input: "slices",
                "gaps", "leaks", "duplicates" or "suspect_labels".

        Example:
            diagnosis.to_frame("slices").query("slice == 0").name
        """
        if table == "criteria":
            return super().to_frame()
        if table == "headlines":
            rows = [(headline.kind, headline.sentence, headline.next_step) for headline in self.headlines]
            return data_frame(rows, ["kind", "sentence", "next_step"])
        if table == "groups":
            return data_frame([group.to_dict() for group in self.groups])
        if table == "classes":
            return data_frame(self._class_rows())
        return data_frame(self.input_rows(table))

    def to_csv(self, table: str) -> str:
        """Return one of `INPUT_LISTS` as CSV text that is safe to open in a spreadsheet. No rows give no text."""
        rows = self.input_rows(table)
        return format_csv(rows) if rows else ""

    def save_csv(self, table: str, path: PathLike) -> None:
        """Write "slices", "gaps", "leaks", "duplicates" or "suspect_labels" as CSV, with the inputs' file names."""
        write_text(path, self.to_csv(table))

    def input_rows(self, table: str) -> list[dict[str, Any]]:
        """Return a row for each input of one of `INPUT_LISTS`."""
        rows = []
        if table == "slices":
            for number, failure_slice in enumerate(self.slices):
                shared = {"slice": number, "description": failure_slice.description}
                rows += [shared | self._input_row(index) for index in failure_slice.inputs.tolist()]
        elif table == "gaps":
            for number, gap in enumerate(self.gaps):
                shared = {"gap": number, "description": gap.description, "source": gap.source}
                rows += [shared | self._input_row(index, gap.source) for index in gap.inputs.tolist()]
        elif table == "leaks":
            for leak in self.leaks:
                original = {"train_index": leak.train, "train_name": self.example(leak.train, "train").name}
                rows.append(self._input_row(leak.test) | original | {"exact": leak.exact})
        elif table == "duplicates":
            for number, copies in enumerate(self.duplicates):
                shared = {"set": number, "labels_conflict": copies.labels_conflict}
                rows += [shared | self._input_row(index) for index in copies.inputs]
        elif table == "suspect_labels":
            for suspect in self.suspect_labels:
                proposal = {"proposed": self.class_name(suspect.proposed), "score": suspect.score}
                rows.append(self._input_row(suspect.index) | proposal)
        else:
            raise UsageError(f"A diagnosis has no list of inputs '{table}'. {suggest_choice(table, INPUT_LISTS)}")
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return the diagnosis as plain values, as `--json` writes it."""
        conflicts = [copies.inputs for copies in self.duplicates if copies.labels_conflict]
        findings = {
            "accuracy_interval": self.accuracy_interval,
            **({"error_name": self._error_name} if self._error_name else {}),
            "headlines": _to_dicts(self.headlines),
            "limits": self.limits,
            "searched": sorted(self.searched),
            "slices": _to_dicts(self.slices),
            "gaps": _to_dicts(self.gaps),
            "groups": _to_dicts(self.groups),
            "leaks": _to_dicts(self.leaks),
            "accuracy_without_leaks": self.accuracy_without_leaks,
            "duplicates": [copies.inputs for copies in self.duplicates],
            "conflicting_duplicates": conflicts,
            "suspect_labels": _to_dicts(self.suspect_labels),
            "new": self.new.to_dict() if self.new else None,
            "classes": self._class_rows(),
            "confusions": self.confusions,
            "gates": _to_dicts(self.gates),
            "passed": self.passed,
        }
        return super().to_dict() | to_json_dict(findings)

    def _input_row(self, index: int, source: DataName = "test") -> dict[str, Any]:
        example = self.example(index, source)
        return {
            "index": index,
            "name": example.name,
            "label": example.label_text,
            "predicted": example.predicted_text,
        }

    def _class_rows(self) -> list[dict[str, Any]]:
        rows = [row.to_dict() for row in by_class(self)]
        for figures in self.class_figures:
            rows[figures.index] |= {
                "recall": figures.recall,
                "interval": figures.interval,
                "precision": figures.precision,
                "too_small": figures.too_small,
            }
        return rows


def _to_dicts(items: Sequence[Any]) -> list[dict[str, Any]]:
    return [item.to_dict() for item in items]
