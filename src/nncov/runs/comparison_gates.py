"""Checks a comparison of two runs against limits on its drops, its new failures and its agreement."""

from dataclasses import replace

from nncov.criteria.names import MISSING_FROM_FORMAT_1
from nncov.errors import UsageError, option
from nncov.runs.comparison import Diff, ValueChange, have_same_neurons
from nncov.runs.gates import (
    AGREEMENT,
    Gate,
    Limits,
    Percentage,
    fail_under_gates,
    find_metric,
    parse_limits,
    resolve_limit,
)


def comparison_gates(
    diff: Diff, fail_under: Limits, max_drop: Limits, max_new_failures: int | None, min_agreement: float | None = None
) -> tuple[Gate, ...]:
    """Return all the gates of a comparison. `fail_under` applies to its second run."""
    gates = [*fail_under_gates(diff.b, fail_under), *_max_drop_gates(diff, max_drop)]
    if max_new_failures is not None:
        if not _have_same_inputs(diff) or not diff.b.table.labelled.any():
            raise UsageError(f"{option('max_new_failures')} needs two runs on the same labelled suite.")
        if not diff.b.has_failures:
            raise UsageError(f"No input of these runs can fail. Measure them with {option('tolerance')}.")
        gates.append(Gate("new failures", "max-new-failures", "count", max_new_failures, len(diff.newly_failing)))
    if min_agreement is not None:
        gates.append(_agreement_gate(diff, min_agreement))
    return tuple(gates)


def _agreement_gate(diff: Diff, limit: float) -> Gate:
    """Return the gate on the share of inputs that both runs predict alike."""
    if not 0 <= limit <= 1:
        raise UsageError(f"{option('min_agreement')} is a share from 0 to 1, not {limit:g}.")
    # A model that has not changed counts as two suites, and must be able to pass.
    agreement = replace(diff, compares="models").agreement if _have_same_inputs(diff) else None
    if agreement is None:
        raise UsageError(f"{option('min_agreement')} needs two runs with predictions on the same suite.")
    return Gate(AGREEMENT, "fail-under", "share", limit, agreement)


def _have_same_inputs(diff: Diff) -> bool:
    return diff.compares == "models" or diff.a.table.fingerprint == diff.b.table.fingerprint


def _is_missing_from_baseline(diff: Diff, label: str) -> bool:
    return any(result.label == label for result in diff.b) and all(result.label != label for result in diff.a)


def _max_drop_gates(diff: Diff, max_drop: Limits) -> list[Gate]:
    """Return a gate for each limit on a drop.

    A limit without a name applies to every share that the baseline has on the same scale. A named one overrides it.
    Between models with different neurons it applies to the metrics, or without labels to the agreement.
    A metric that is no share, such as a mean error, may worsen by a percentage of the baseline's value.
    """
    changes = {change.label: change for change in (*diff.criteria, diff.accuracy, *diff.metrics)}
    metrics = diff.b.metric_kinds
    shared_results = [result for result in diff.b if result.label in changes]
    with_other_bounds = {result.label for result in shared_results if result.params != diff.a[result.label].params}
    shares = [
        label
        for label, change in changes.items()
        if change.kind == "share" and change.a is not None and label not in with_other_bounds
    ]
    # A run that was combined or resumed from files of format 1 has no value for it, which is not a drop.
    shares = [label for label in shares if label != MISSING_FROM_FORMAT_1 or changes[label].b is not None]
    only_predictions = diff.compares == "models" and not have_same_neurons(diff.a, diff.b)
    if only_predictions:
        shares = [label for label in shares if find_metric(label, metrics)]
    shares += [main.name for main in metrics[:1] if not main.is_fraction and changes[main.name].a is not None]
    gates = {}
    general_limits = []
    named_limits = []
    for name, limit in parse_limits(max_drop, "max_drop"):
        if name == MISSING_FROM_FORMAT_1 and _is_missing_from_baseline(diff, name):
            continue  # The warning `criteria-not-compared` says so.
        if name:
            named_limits.append((name, limit))
        elif shares:
            general_limits += [
                (label, limit if changes[label].kind == "share" else Percentage(limit)) for label in shares
            ]
        elif only_predictions and diff.agreement is not None:
            gates[AGREEMENT] = Gate(AGREEMENT, "max-drop", "share", limit, 1 - diff.agreement)
        else:
            raise UsageError(
                f"{option('max_drop')} without a name applies to shares, and these runs have none to compare. "
                "Name a criterion."
            )
    for name, limit in [*general_limits, *named_limits]:
        metric = find_metric(name, metrics)
        is_relative = metric is not None and not metric.is_fraction and isinstance(limit, Percentage)
        label, kind = resolve_limit(name, float(limit) if is_relative else limit, shared_results, "max_drop", metrics)
        higher_is_better = metric is None or metric.higher_is_better
        drop = _measure_drop(changes[label], higher_is_better, is_relative)
        gates[label] = Gate(
            label, "max-drop", "share" if is_relative else kind, limit, drop, higher_is_better, is_relative
        )
    return list(gates.values())


def _measure_drop(change: ValueChange, higher_is_better: bool, is_relative: bool) -> float | None:
    """Return by how much a value has worsened. A relative change from 0 is undefined."""
    if change.change is None:
        return None
    drop = 0.0 - change.change if higher_is_better else change.change  # Negation would turn 0.0 into -0.0.
    if not is_relative or not drop:
        return drop
    return drop / abs(change.a) if change.a else None
