"""Compares two suites on one model, or two versions of a model on one suite."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nncov.criteria.result import Result, ValueKind
from nncov.errors import NncovError, ResultWarning, format_count, format_list, option
from nncov.results import (
    JSON_FORMAT,
    Assumption,
    BaseResult,
    assumptions_to_json,
    data_frame,
    to_json_dict,
    warnings_to_json,
)
from nncov.runs.gates import ACCURACY, Gate, kind_of
from nncov.runs.paired_test import PairedChange, SuitePart, compare_overall, compare_parts, split_by_class
from nncov.runs.per_class import by_class
from nncov.runs.run import Run
from nncov.runs.task_record import setting_differences

if TYPE_CHECKING:
    import pandas as pd

# Two versions of a model may differ in these. The other settings decide what a neuron is.
_MODEL_VERSION_KEYS = ("weights", "mean", "std", "image_size", "preprocessing", "encode", "output", "scores")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


@dataclass(frozen=True)
class ValueChange:
    """This holds one value in the first run, `a`, and in the second, `b`."""

    label: str
    kind: ValueKind
    a: float | None
    b: float | None
    only_a: int | None = None
    """The number of cells or patterns that only `a` covers, or None if they cannot be matched."""
    only_b: int | None = None
    layers: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)
    """`only_a` and `only_b` for each layer."""

    @property
    def change(self) -> float | None:
        """`b` minus `a`, or None if either is undefined."""
        return None if self.a is None or self.b is None else self.b - self.a

    def to_dict(self) -> dict[str, Any]:
        """Return the change as plain values, as `--json` writes it."""
        return {
            "name": self.label.partition(":")[0],
            "label": self.label,
            "kind": self.kind,
            "a": self.a,
            "b": self.b,
            "change": self.change,
            "only_a": self.only_a,
            "only_b": self.only_b,
            "layers": [{"name": name, "only_a": a, "only_b": b} for name, (a, b) in self.layers.items()],
        }


@dataclass(frozen=True, eq=False)
class Diff(BaseResult):
    """`diff` returns this comparison of the run `b` with the baseline `a`.

    Example:
        comparison = nncov.diff("before.nncov", "after.nncov", max_new_failures=0)
        comparison.passed, comparison.newly_failing
        [change.name for change in comparison.parts if change.verdict == "worse"]
    """

    a: Run = field(repr=False)
    b: Run = field(repr=False)
    compares: Literal["suites", "models"]
    criteria: tuple[ValueChange, ...]
    newly_failing: tuple[int, ...] = field(default=(), repr=False)
    """The indices of the inputs that `a` gets right and `b` does not. It is empty when suites are compared."""
    newly_passing: tuple[int, ...] = field(default=(), repr=False)
    lost_anchors: tuple[int, ...] = field(default=(), repr=False)
    """The indices of the reference inputs that have a test near them only in `a`."""
    gained_anchors: tuple[int, ...] = field(default=(), repr=False)
    warnings: tuple[str, ...] = ()
    gates: tuple[Gate, ...] = ()
    _suite_parts: tuple[SuitePart, ...] = field(default=(), repr=False)
    """The slices and the user's groups of two runs that `check` wrote."""

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return all(gate.passed for gate in self.gates)

    @property
    def accuracy(self) -> ValueChange:
        """The accuracy of both runs."""
        return ValueChange(ACCURACY, "share", self.a.accuracy, self.b.accuracy)

    @property
    def metrics(self) -> tuple[ValueChange, ...]:
        """The task's metrics in both runs, with the main one first."""
        return tuple(
            ValueChange(metric.name, kind_of(metric), self.a.metrics.get(metric.name), self.b.metrics.get(metric.name))
            for metric in self.b.metric_kinds
        )

    @property
    def changed(self) -> tuple[int, ...]:
        """The indices of the inputs that two models predict differently. It is empty when suites are compared."""
        if self.compares == "suites" or not (self.a._has_predictions and self.b._has_predictions):
            return ()
        return tuple(self.b.table.index[self.a.table.prediction_keys != self.b.table.prediction_keys].tolist())

    @property
    def agreement(self) -> float | None:
        """The share of inputs that two models predict alike, or None for two suites or without predictions."""
        if self.compares == "suites" or not (self.a._has_predictions and self.b._has_predictions and self.b.inputs):
            return None
        return 1 - len(self.changed) / self.b.inputs

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        """The assumptions of both runs. One that only a single run made starts with that run's letter."""
        assumptions = [assumption for assumption in self.a.assumptions if assumption in self.b.assumptions]
        for letter, run, other in (("A", self.a, self.b), ("B", self.b, self.a)):
            unshared = [assumption for assumption in run.assumptions if assumption not in other.assumptions]
            assumptions += [replace(assumption, message=f"{letter}: {assumption.message}") for assumption in unshared]
        return tuple(assumptions)

    @cached_property
    def overall(self) -> PairedChange | None:
        """The paired test of two models' accuracy on all inputs, or None when suites are compared."""
        return compare_overall(self.a, self.b) if self.compares == "models" else None

    @cached_property
    def parts(self) -> tuple[PairedChange, ...]:
        """The paired tests of two models in each class, slice and group. It is empty when suites are compared."""
        if self.compares == "suites":
            return ()
        return compare_parts(self.a, self.b, [*split_by_class(self.a, self.b), *self._suite_parts])

    @property
    def classes(self) -> list[dict[str, Any]]:
        """The number of inputs and the accuracy of each class in both runs, and for two models the paired test."""
        tests = {test["index"]: test for test in self._parts_to_json("class")}
        return [
            {
                **tests.get(a.index, {}),
                "index": a.index,
                "name": b.name,
                "inputs_a": a.inputs,
                "inputs_b": b.inputs,
                "a": a.accuracy,
                "b": b.accuracy,
            }
            for a, b in zip(by_class(self.a), by_class(self.b), strict=False)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as plain values, as `--json` writes it."""
        return to_json_dict(
            {
                "format": JSON_FORMAT,
                "compares": self.compares,
                "inputs": {"a": self.a.inputs, "b": self.b.inputs},
                "accuracy": {"a": self.accuracy.a, "b": self.accuracy.b, "change": self.accuracy.change},
                "metrics": {each.label: {"a": each.a, "b": each.b, "change": each.change} for each in self.metrics},
                "criteria": [change.to_dict() for change in self.criteria],
                "newly_failing": self.newly_failing,
                "newly_passing": self.newly_passing,
                "agreement": self.agreement,
                "changed": self.changed,
                "lost_anchors": self.lost_anchors,
                "gained_anchors": self.gained_anchors,
                "overall": self.overall.to_dict() if self.overall else None,
                "classes": self.classes,
                "slices": self._parts_to_json("slice"),
                "groups": self._parts_to_json("group"),
                **warnings_to_json(self.warnings),
                **assumptions_to_json(self.assumptions),
                "gates": [gate.to_dict() for gate in self.gates],
                "passed": self.passed,
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each criterion that both runs have."""
        rows = [change.to_dict() for change in self.criteria]
        frame = data_frame(rows, ["label", "name", "kind", "a", "b", "change", "only_a", "only_b"])
        return frame.astype({"a": "float64", "b": "float64", "change": "float64", "only_a": "Int64", "only_b": "Int64"})

    def _parts_to_json(self, kind: str) -> list[dict[str, Any]]:
        return [change.to_dict() for change in self.parts if change.part.kind == kind]


def compare(a: Run, b: Run, names: str) -> Diff:
    """Compare `b` with the baseline `a`, without gates. Error messages call the two runs `names`."""
    results_of_b = {result.label: result for result in b}
    pairs = [(result, results_of_b[result.label]) for result in a if result.label in results_of_b]
    compares = _decide_comparison(a, b, names, share_criteria=bool(pairs))
    warnings = tuple(_comparison_warnings(a, b, pairs))
    changes = [ValueChange(first.label, first.kind, first.value, second.value) for first, second in pairs]
    if compares == "models":
        # The neurons of two models do not correspond, so their cells are not matched.
        return Diff(
            a,
            b,
            compares,
            tuple(changes),
            newly_failing=tuple(b.table.index[a.table.correct & b.table.failed].tolist()),
            newly_passing=tuple(b.table.index[b.table.correct & a.table.failed].tolist()),
            warnings=(*warnings, *_model_warnings(a, b)),
        )
    for position, (first, second) in enumerate(pairs):
        if first.params == second.params:
            changes[position] = _match_cells(changes[position], first.name, a, b)
    region = next((first.label for first, _ in pairs if first.name == "region"), None)
    return Diff(
        a,
        b,
        compares,
        tuple(changes),
        lost_anchors=_anchors_only_in(a, b, region) if region else (),
        gained_anchors=_anchors_only_in(b, a, region) if region else (),
        warnings=warnings,
    )


def _decide_comparison(a: Run, b: Run, names: str, share_criteria: bool) -> Literal["suites", "models"]:
    """Return whether the runs are of two suites or of two models. Raise an error if they are neither."""
    differences = a.origin.differences(b.origin)
    of_model = [difference for difference in differences if difference.key in _MODEL_VERSION_KEYS]
    allowed_keys = list(_MODEL_VERSION_KEYS)
    if of_model and _read_same_image_files(a, b) and _read_same_reference_files(a, b):
        allowed_keys.append("reference")
    obstacles: list[str] = [difference for difference in differences if difference.key not in allowed_keys]
    if of_model and a.table.fingerprint != b.table.fingerprint and not _read_same_image_files(a, b):
        obstacles += [*of_model, f"the suite ({a.inputs:,} and {b.inputs:,} inputs, not the same ones)"]
    elif of_model and not np.array_equal(a.table.label, b.table.label):
        obstacles += [*of_model, "the labels"]
    if a.task != b.task and a._task_record and b._task_record:
        obstacles.append(f"{option('task')} ({a.task} and {b.task})")
    else:
        obstacles += setting_differences(a._task_record, b._task_record)
    if of_model and a.table.outcomes and b.table.outcomes and not np.array_equal(a.table.labelled, b.table.labelled):
        obstacles.append("which inputs have labels")
    if not share_criteria:
        obstacles.append("their criteria (they share none)")
    if obstacles:
        raise NncovError(
            f"{names} differ in {'; '.join(obstacles)}. "
            "Compare two suites on one model, or two models on one suite, measured alike."
        )
    return "models" if of_model else "suites"


def _read_same_image_files(a: Run, b: Run) -> bool:
    """Return whether two runs read the same image files, and got other pixels because each model resized them."""
    names = a.table.names
    if not names or a.table.fingerprint == b.table.fingerprint or list(names) != list(b.table.names or ()):
        return False
    are_images = all(name and name.lower().endswith(_IMAGE_SUFFIXES) for name in names)
    return are_images and _same_paths(a.sources, b.sources)


def _read_same_reference_files(a: Run, b: Run) -> bool:
    first = a.origin.reference
    second = b.origin.reference
    if first is None or second is None:
        return False
    are_alike = first["inputs"] == second["inputs"] and first["seed"] == second["seed"]
    return are_alike and _same_paths(first["sources"], second["sources"])


def _same_paths(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two lists name the same paths, of which one may be relative and the other absolute."""
    if len(first) != len(second):
        return False
    for path, other in zip(first, second, strict=True):
        # A Windows path understands both kinds of slash.
        ends = zip(reversed(PureWindowsPath(path).parts), reversed(PureWindowsPath(other).parts), strict=False)
        if any(part != other_part for part, other_part in ends):
            return False
    return True


def have_same_neurons(a: Run, b: Run) -> bool:
    """Return whether two runs measured the same layers. Folding a batch norm into a layer makes it another one."""

    def describe(run: Run) -> tuple[set[tuple[str, str, int]], set[str]]:
        layers = {(layer.name, layer.type, layer.neurons) for layer in run.layers}
        return layers, {layer.name for layer in run.skipped if layer.code == "normalisation"}

    return describe(a) == describe(b)


def _model_warnings(a: Run, b: Run) -> Iterator[ResultWarning]:
    """Warn if two models have different neurons, or were given different pixels."""
    if not have_same_neurons(a, b):
        yield ResultWarning(
            "neurons-differ",
            "The models have different neurons, as after an export that folds batch norms, so their coverage cannot "
            f"be compared. {option('max_drop')} without a name applies to the predictions only.",
        )
    first = a.table.outcomes
    second = b.table.outcomes
    if first and second and a.table.fingerprint == b.table.fingerprint:
        relabelled = int((first.label_keys != second.label_keys).sum())
        if relabelled:
            yield ResultWarning(
                "labels-differ",
                f"The labels of {format_count(relabelled, 'input')} differ between the runs, or are stored in another "
                "way, so a change may not be the model's.",
            )
    if a.table.fingerprint != b.table.fingerprint:
        yield ResultWarning(
            "inputs-matched-by-file",
            "Inputs are matched by file name, because the models were given different pixels. Unless the files "
            f"changed, the models resize them differently: give one the other's way with {option('preprocessing')}.",
        )


def _comparison_warnings(a: Run, b: Run, pairs: Sequence[tuple[Result, Result]]) -> Iterator[ResultWarning]:
    yield from (warning.prefixed("A: ") for warning in a.warnings)
    yield from (warning.prefixed("B: ") for warning in b.warnings)
    unshared = {result.label for result in a} ^ {result.label for result in b}
    if unshared:
        yield ResultWarning(
            "criteria-not-compared",
            f"Not compared, because only one run has them: {format_list(sorted(unshared), 12)}.",
        )
    with_other_bounds = [first.label for first, second in pairs if first.params != second.params]
    if with_other_bounds:
        yield ResultWarning(
            "bounds-differ",
            f"The bounds of {format_list(with_other_bounds)} differ between the runs. Give lower and upper to compare.",
        )
    if (a.table.outcomes is None) != (b.table.outcomes is None) and a.inputs and b.inputs:
        yield ResultWarning(
            "metrics-not-compared",
            f"Only {'A' if a.table.outcomes else 'B'} holds predictions, so the metrics are not compared. "
            f"Measure the other again with {option('task', a.task if a.table.outcomes else b.task)}.",
        )
    if a.neurons != b.neurons:
        yield ResultWarning(
            "neuron-counts-differ",
            f"The runs have {a.neurons:,} and {b.neurons:,} neurons, so their shares are of different totals.",
        )


def _match_cells(change: ValueChange, criterion_name: str, a: Run, b: Run) -> ValueChange:
    """Add to a change how many cells or patterns only one run covers, if the criterion has any."""
    state_a = a._state(change.label)
    state_b = b._state(change.label)
    if state_a is None or state_b is None:
        return change
    if criterion_name == "tknp":
        patterns_a = state_a["patterns"][0]
        patterns_b = state_b["patterns"][0]
        shared = len(np.intersect1d(patterns_a, patterns_b))
        return replace(change, only_a=len(patterns_a) - shared, only_b=len(patterns_b) - shared)
    if change.kind != "share" or "counts" not in state_a:
        return change
    order_a: np.ndarray | slice = slice(None)
    order_b: np.ndarray | slice = slice(None)
    if criterion_name in ("region", "lrc") and state_a["anchors"] and state_b["anchors"]:
        # A profile of format 1 has its anchors in another order, and may have sampled others.
        anchors_a, order_a = np.unique(state_a["anchors"]["indices"], return_index=True)
        anchors_b, order_b = np.unique(state_b["anchors"]["indices"], return_index=True)
        if not np.array_equal(anchors_a, anchors_b):
            return change
    layers = {}
    for name in {**state_a["counts"], **state_b["counts"]}:
        in_a = np.atleast_1d(state_a["counts"].get(name, 0))[order_a] > 0
        in_b = np.atleast_1d(state_b["counts"].get(name, 0))[order_b] > 0
        layers[name] = (int((in_a & ~in_b).sum()), int((in_b & ~in_a).sum()))
    only_a = sum(count for count, _ in layers.values())
    only_b = sum(count for _, count in layers.values())
    return replace(change, only_a=only_a, only_b=only_b, layers=layers)


def _anchors_only_in(run: Run, other: Run, label: str) -> tuple[int, ...]:
    """Return the reference indices of the anchors of region coverage that `run` covers and `other` does not."""
    state = run._state(label)
    other_state = other._state(label)
    if not state or not other_state:
        return ()
    (counts,) = state["counts"].values()
    (other_counts,) = other_state["counts"].values()
    # The anchors of a run of format 1 are in another order.
    covered = state["anchors"]["indices"][counts > 0].tolist()
    missed_by_other = other_state["anchors"]["indices"][other_counts == 0].tolist()
    return tuple(sorted(set(covered) & set(missed_by_other)))
