"""Two suites on one model, or two versions of a model on one suite."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nncov.criteria.result import Result, ValueKind
from nncov.errors import NncovError, UsageError, format_list
from nncov.results import to_json_dict
from nncov.runs.gates import ACCURACY, Gate, Limits, fail_under_gates, parse_limits, resolve_limit
from nncov.runs.per_class import by_class
from nncov.runs.run import Run

# These belong to a version of the model. The other settings decide what a neuron is.
_PREPROCESSING = ("--mean", "--std", "--image-size")


@dataclass(frozen=True)
class Change:
    """One value in the first run, `a`, and in the second, `b`."""

    label: str
    kind: ValueKind
    a: float | None
    b: float | None
    only_a: int | None = None
    """Cells or patterns that only `a` covers; None where they cannot be matched."""
    only_b: int | None = None
    layers: Mapping[str, tuple[int, int]] = field(default_factory=dict, repr=False)
    """`only_a` and `only_b` by layer."""

    @property
    def change(self) -> float | None:
        return None if self.a is None or self.b is None else self.b - self.a

    def to_dict(self) -> dict[str, Any]:
        layers = [{"name": name, "only_a": a, "only_b": b} for name, (a, b) in self.layers.items()]
        return {**vars(self), "name": self.label.partition(":")[0], "change": self.change, "layers": layers}


@dataclass(frozen=True, eq=False)
class Diff:
    """What `diff` returns. `a` is the baseline."""

    a: Run = field(repr=False)
    b: Run = field(repr=False)
    compares: Literal["suites", "models"]
    criteria: tuple[Change, ...]
    newly_failing: tuple[int, ...] = field(repr=False)
    """Indices of the inputs that `a` gets right and `b` does not. Empty when suites are compared."""
    newly_passing: tuple[int, ...] = field(repr=False)
    lost_anchors: tuple[int, ...] = field(repr=False)
    """Indices of the reference inputs that have a test near them only in `a`."""
    gained_anchors: tuple[int, ...] = field(repr=False)
    warnings: tuple[str, ...]
    gates: tuple[Gate, ...] = ()

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    def _repr_html_(self) -> str:
        from nncov.reports.notebook import diff_html

        return diff_html(self)

    @property
    def accuracy(self) -> Change:
        return Change(ACCURACY, "share", self.a.accuracy, self.b.accuracy)

    @property
    def classes(self) -> list[dict[str, Any]]:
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
        lists = ("newly_failing", "newly_passing", "lost_anchors", "gained_anchors", "classes", "warnings")
        return to_json_dict(
            {
                "format": 1,
                "compares": self.compares,
                "inputs": {"a": self.a.inputs, "b": self.b.inputs},
                "accuracy": {key: getattr(self.accuracy, key) for key in ("a", "b", "change")},
                "criteria": [change.to_dict() for change in self.criteria],
                **{key: getattr(self, key) for key in lists},
                "gates": [gate.to_dict() for gate in self.gates],
                "passed": self.passed,
            }
        )


def compare(a: Run, b: Run, names: str) -> Diff:
    differences = a.origin.differences(b.origin)
    of_model = [text for text in differences if text.startswith(("the weights", *_PREPROCESSING))]
    fatal = [text for text in differences if text not in of_model]
    if of_model and a.table.fingerprint != b.table.fingerprint:
        fatal += [*of_model, f"the suite ({a.inputs:,} and {b.inputs:,} inputs, not the same ones)"]
    elif of_model and not np.array_equal(a.table.label, b.table.label):
        fatal += [*of_model, "the labels"]
    pairs = [(result, b[result.label]) for result in a.criteria if result.label in {r.label for r in b.criteria}]
    if not pairs:
        fatal.append("their criteria (they share none)")
    if fatal:
        raise NncovError(
            f"{names} differ in {'; '.join(fatal)}. "
            "Compare two suites on one model, or two models on one suite, measured alike."
        )
    warnings = [f"{name}: {text}" for name, run in (("A", a), ("B", b)) for text in run.warnings]
    if odd := {r.label for r in a.criteria} ^ {r.label for r in b.criteria}:
        warnings.append(f"Not compared, because only one run has them: {format_list(sorted(odd), 12)}.")
    if rebounded := [first.label for first, second in pairs if first.params != second.params]:
        warnings.append(
            f"The bounds of {format_list(rebounded)} differ between the runs. Give lower and upper to compare."
        )
    if a.neurons != b.neurons:
        warnings.append(
            f"The runs have {a.neurons:,} and {b.neurons:,} neurons, so their shares are of different wholes."
        )
    lost = gained = np.zeros(0, int)
    region = next((first.label for first, _ in pairs if first.name == "region"), None)
    if not of_model and region and (state := a._state(region)) and (other := b._state(region)):
        (mine,), (theirs,) = state["counts"].values(), other["counts"].values()
        indices = state["anchors"]["indices"]
        lost, gained = indices[(mine > 0) & (theirs == 0)], indices[(mine == 0) & (theirs > 0)]
    failing = passing = np.zeros(0, int)
    if of_model:
        failing, passing = (b.table.index[x.table.correct & y.table.failed] for x, y in ((a, b), (b, a)))
    return Diff(
        a,
        b,
        "models" if of_model else "suites",
        tuple(_change(first, second, None if of_model else (a, b)) for first, second in pairs),
        newly_failing=tuple(failing.tolist()),
        newly_passing=tuple(passing.tolist()),
        lost_anchors=tuple(np.sort(lost).tolist()),
        gained_anchors=tuple(np.sort(gained).tolist()),
        warnings=tuple(warnings),
    )


def _change(first: Result, second: Result, runs: tuple[Run, Run] | None) -> Change:
    """Two models' neurons do not correspond, so cells are matched only between `runs` of one model."""
    totals = first.label, first.kind, first.value, second.value
    mine, theirs = (run._state(first.label) for run in runs) if runs else (None, None)
    if mine is None or theirs is None or first.params != second.params:
        return Change(*totals)
    if first.name == "tknp":
        common = len(np.intersect1d(mine["patterns"][0], theirs["patterns"][0]))
        return Change(*totals, len(mine["patterns"][0]) - common, len(theirs["patterns"][0]) - common)
    if first.kind != "share" or "counts" not in mine:
        return Change(*totals)
    layers = {}
    for name in {**mine["counts"], **theirs["counts"]}:
        in_a, in_b = (np.asarray(state["counts"].get(name, 0)) > 0 for state in (mine, theirs))
        layers[name] = int((in_a & ~in_b).sum()), int((in_b & ~in_a).sum())
    return Change(*totals, sum(x for x, _ in layers.values()), sum(y for _, y in layers.values()), layers)


def drop_gates(diff: Diff, fail_under: Limits, max_drop: Limits, max_new_failures: int | None) -> tuple[Gate, ...]:
    changes = {change.label: change for change in (*diff.criteria, diff.accuracy)}
    shared = [result for result in diff.b.criteria if result.label in changes]
    asked = parse_limits(max_drop, "max_drop")
    # A bare number applies to every share that the first run has on the same scale. A named limit takes its place.
    rebounded = {result.label for result in shared if result.params != diff.a[result.label].params}
    shares = [c.label for c in changes.values() if c.kind == "share" and c.a is not None and c.label not in rebounded]
    named = [(label, limit) for name, limit in asked if not name for label in shares]
    if not shares and any(not name for name, _ in asked):
        raise UsageError("--max-drop without a name applies to shares, and these runs have none. Name a criterion.")
    drops = {}
    for name, limit in [*named, *((name, limit) for name, limit in asked if name)]:
        label, kind = resolve_limit(name, limit, shared, "max_drop")
        change = changes[label].change
        drops[label] = Gate(label, "max-drop", kind, limit, None if change is None else 0.0 - change)
    gates = [*fail_under_gates(diff.b, fail_under), *drops.values()]
    if max_new_failures is not None:
        if diff.a.table.fingerprint != diff.b.table.fingerprint or diff.b.accuracy is None:
            raise UsageError("--max-new-failures needs two runs on the same labelled suite.")
        gates.append(Gate("new failures", "max-new-failures", "count", max_new_failures, len(diff.newly_failing)))
    return tuple(gates)
