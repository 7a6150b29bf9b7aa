"""Compares two suites on one model, or two versions of a model on one suite."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nncov.criteria.result import Result, ValueKind
from nncov.errors import NncovError, ResultWarning, UsageError, format_list, option
from nncov.results import JSON_FORMAT, BaseResult, data_frame, to_json_dict, warnings_to_json
from nncov.runs.gates import ACCURACY, Gate, Limits, fail_under_gates, parse_limits, resolve_limit
from nncov.runs.per_class import by_class
from nncov.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

# Two versions of a model may differ in these. The other settings decide what a neuron is.
_MODEL_VERSION_KEYS = ("weights", "mean", "std", "image_size")


@dataclass(frozen=True)
class Change:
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
    """

    a: Run = field(repr=False)
    b: Run = field(repr=False)
    compares: Literal["suites", "models"]
    criteria: tuple[Change, ...]
    newly_failing: tuple[int, ...] = field(default=(), repr=False)
    """The indices of the inputs that `a` gets right and `b` does not. It is empty when suites are compared."""
    newly_passing: tuple[int, ...] = field(default=(), repr=False)
    lost_anchors: tuple[int, ...] = field(default=(), repr=False)
    """The indices of the reference inputs that have a test near them only in `a`."""
    gained_anchors: tuple[int, ...] = field(default=(), repr=False)
    warnings: tuple[str, ...] = ()
    gates: tuple[Gate, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return all(gate.passed for gate in self.gates)

    @property
    def accuracy(self) -> Change:
        """The accuracy of both runs."""
        return Change(ACCURACY, "share", self.a.accuracy, self.b.accuracy)

    @property
    def classes(self) -> list[dict[str, Any]]:
        """The number of inputs and the accuracy of each class in both runs."""
        return [
            {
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
                "criteria": [change.to_dict() for change in self.criteria],
                "newly_failing": self.newly_failing,
                "newly_passing": self.newly_passing,
                "lost_anchors": self.lost_anchors,
                "gained_anchors": self.gained_anchors,
                "classes": self.classes,
                **warnings_to_json(self.warnings),
                "gates": [gate.to_dict() for gate in self.gates],
                "passed": self.passed,
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each criterion that both runs have."""
        rows = [change.to_dict() for change in self.criteria]
        frame = data_frame(rows, ["label", "name", "kind", "a", "b", "change", "only_a", "only_b"])
        return frame.astype({"a": "float64", "b": "float64", "change": "float64", "only_a": "Int64", "only_b": "Int64"})


def compare(a: Run, b: Run, names: str) -> Diff:
    """Compare `b` with the baseline `a`, without gates. Error messages call the two runs `names`."""
    results_of_b = {result.label: result for result in b}
    pairs = [(result, results_of_b[result.label]) for result in a if result.label in results_of_b]
    compares = _decide_comparison(a, b, names, share_criteria=bool(pairs))
    warnings = tuple(_comparison_warnings(a, b, pairs))
    changes = [Change(first.label, first.kind, first.value, second.value) for first, second in pairs]
    if compares == "models":
        # The neurons of two models do not correspond, so their cells are not matched.
        return Diff(
            a,
            b,
            compares,
            tuple(changes),
            newly_failing=tuple(b.table.index[a.table.correct & b.table.failed].tolist()),
            newly_passing=tuple(b.table.index[b.table.correct & a.table.failed].tolist()),
            warnings=warnings,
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
    obstacles: list[str] = [difference for difference in differences if difference.key not in _MODEL_VERSION_KEYS]
    if of_model and a.table.fingerprint != b.table.fingerprint:
        obstacles += [*of_model, f"the suite ({a.inputs:,} and {b.inputs:,} inputs, not the same ones)"]
    elif of_model and not np.array_equal(a.table.label, b.table.label):
        obstacles += [*of_model, "the labels"]
    if not share_criteria:
        obstacles.append("their criteria (they share none)")
    if obstacles:
        raise NncovError(
            f"{names} differ in {'; '.join(obstacles)}. "
            "Compare two suites on one model, or two models on one suite, measured alike."
        )
    return "models" if of_model else "suites"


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
    if a.neurons != b.neurons:
        yield ResultWarning(
            "neuron-counts-differ",
            f"The runs have {a.neurons:,} and {b.neurons:,} neurons, so their shares are of different totals.",
        )


def _match_cells(change: Change, criterion_name: str, a: Run, b: Run) -> Change:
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
    layers = {}
    for name in {**state_a["counts"], **state_b["counts"]}:
        in_a = np.asarray(state_a["counts"].get(name, 0)) > 0
        in_b = np.asarray(state_b["counts"].get(name, 0)) > 0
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
    return tuple(sorted(state["anchors"]["indices"][(counts > 0) & (other_counts == 0)].tolist()))


def comparison_gates(
    diff: Diff, fail_under: Limits, max_drop: Limits, max_new_failures: int | None
) -> tuple[Gate, ...]:
    """Return all the gates of a comparison. `fail_under` applies to its second run."""
    gates = [*fail_under_gates(diff.b, fail_under), *_max_drop_gates(diff, max_drop)]
    if max_new_failures is not None:
        if diff.a.table.fingerprint != diff.b.table.fingerprint or diff.b.accuracy is None:
            raise UsageError(f"{option('max_new_failures')} needs two runs on the same labelled suite.")
        gates.append(Gate("new failures", "max-new-failures", "count", max_new_failures, len(diff.newly_failing)))
    return tuple(gates)


def _max_drop_gates(diff: Diff, max_drop: Limits) -> list[Gate]:
    """Return a gate for each limit on a drop.

    A limit without a name applies to every share that the baseline has on the same scale. A named one overrides it.
    """
    changes = {change.label: change for change in (*diff.criteria, diff.accuracy)}
    shared_results = [result for result in diff.b if result.label in changes]
    with_other_bounds = {result.label for result in shared_results if result.params != diff.a[result.label].params}
    shares = [
        label
        for label, change in changes.items()
        if change.kind == "share" and change.a is not None and label not in with_other_bounds
    ]
    general_limits = []
    named_limits = []
    for name, limit in parse_limits(max_drop, "max_drop"):
        if name:
            named_limits.append((name, limit))
        elif shares:
            general_limits += [(label, limit) for label in shares]
        else:
            raise UsageError(
                f"{option('max_drop')} without a name applies to shares, and these runs have none. Name a criterion."
            )
    gates = {}
    for name, limit in [*general_limits, *named_limits]:
        label, kind = resolve_limit(name, limit, shared_results, "max_drop")
        change = changes[label].change
        drop = None if change is None else 0.0 - change  # Negation would turn 0.0 into -0.0.
        gates[label] = Gate(label, "max-drop", kind, limit, drop)
    return list(gates.values())
