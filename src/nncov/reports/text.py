"""Formats the numbers, names and sentences that several reports share."""

import json
from collections.abc import Mapping
from typing import Any

from nncov.config.specs import format_value
from nncov.criteria.names import BY_EVIDENCE, DEFAULTS, DEFAULTS_OF_FORMAT_1, DEFAULTS_WITHOUT_REFERENCE
from nncov.criteria.result import Result, ValueKind
from nncov.errors import format_count
from nncov.runs.gates import Gate
from nncov.runs.origin import format_setting
from nncov.runs.run import Run

DOMINANT_LAYER_FRACTION = 0.5
NORM_NAMES = {"1": "L1", "2": "L2", "inf": "L∞"}

# What each gate of `fail_on` counts, in the singular and the plural.
_FINDING_NOUNS = {
    "slices": ("group on which the model fails more often", "groups on which the model fails more often"),
    "gaps": ("kind of input that the test set lacks", "kinds of input that the test set lacks"),
    "leaks": ("test input that is in the training data", "test inputs that are in the training data"),
}


def format_percent(share: float, digits: int = 1) -> str:
    """Write a share as a percentage, which is 0% or 100% only if the share is exactly that."""
    step = 10.0**-digits
    if 0 < share < 1 and not step <= 100 * share <= 100 - step:
        return f"<{step:g}%" if share < 0.5 else f">{100 - step:g}%"
    return f"{100 * share:.{digits}f}%"


def format_share(share: float | None) -> str:
    """Write a share that may be undefined as a percentage."""
    return format_measurement(share, "share")


def format_number(value: float | None, undefined: str = "undefined") -> str:
    """Write a number with three significant digits, or in full if it is in the thousands or millions."""
    if value is None:
        return undefined
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def format_measurement(value: float | None, kind: ValueKind) -> str:
    """Write a criterion's value as a percentage, a count or a score."""
    if value is None:
        return "undefined"
    if kind == "share":
        return format_percent(value)
    if kind == "count" or abs(value) >= 1e5:
        return f"{value:,.0f}"
    return f"{value:.5g}"


def format_change(change: float | None, kind: ValueKind) -> str:
    """Write the change in a value with its sign. A share changes by percentage points."""
    if change is None:
        return "undefined"
    if change == 0:
        return "0"
    if kind == "share":
        points = 100 * change
        return f"{points:+.1f} points" if abs(points) >= 0.1 else f"{points:+.1g} points"
    return f"{change:+,.0f}" if kind == "count" else f"{change:+.4g}"


def format_parameters(result: Result) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in result.params.items())


def format_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Write the settings of a campaign or an attack as the terms and descriptions of a list."""
    return {
        key.replace("_", " "): _format_mapping(value) if isinstance(value, Mapping) else format_setting(value)
        for key, value in settings.items()
    }


def _format_mapping(mapping: Mapping[str, Any]) -> str:
    parts = []
    for key, value in mapping.items():
        if not isinstance(value, Mapping):
            parts.append(f"{key}={format_value(value)}")
        elif value:
            parts.append(f"{key} ({_format_mapping(value)})")
        else:
            parts.append(key)
    return ", ".join(parts)


def format_class(run: Run, index: int) -> str:
    """Name a class, with its index."""
    return f"{run.class_names[index]} ({index})" if index in run.class_names else f"class {index}"


def format_json(values: Mapping[str, Any]) -> str:
    """Write values as the text of a strict JSON file."""
    return json.dumps(values, indent=2, allow_nan=False) + "\n"


def order_criteria(run: Run) -> list[Result]:
    """Return a run's criteria in the order asked for. The default set comes with the most trustworthy first."""
    labels = tuple(result.label for result in run.criteria)
    if labels not in (DEFAULTS, DEFAULTS_OF_FORMAT_1, DEFAULTS_WITHOUT_REFERENCE):
        return list(run.criteria)
    return sorted(run.criteria, key=lambda result: BY_EVIDENCE.index(result.name))


def describe_value(result: Result) -> str:
    """Say in a few words what a reader must know to interpret a criterion's value."""
    if result.value is None:
        return result.reason or ""
    details = result.details
    parts = []
    if result.total is not None:
        parts.append(f"{result.covered:,} of {result.total:,}")
    if "expected" in details:
        parts.append(f"as many training inputs would reach {format_percent(details['expected'])}")
    out_of_bounds = details.get("below", 0) + details.get("above", 0)
    if out_of_bounds:
        parts.append(f"{format_count(out_of_bounds, 'input')} out of bounds")
    if "increase" in details:
        parts.append(f"{details['increase']:+.5g} on the reference")
    for name, layer in result.layers.items():
        fraction = layer.fraction or 0
        if fraction > DOMINANT_LAYER_FRACTION and len(result.layers) > 1:
            parts.append(f"{format_percent(fraction, 0)} of it from {name}")
    return "; ".join(parts)


def describe_metrics(run: Run, digits: int = 2) -> list[str]:
    """Give each of a run's metrics that is defined with its name, as in "accuracy 98.20%"."""
    values = [(metric, run.metrics.get(metric.name)) for metric in run.metric_kinds]
    return [
        f"{metric.name} {format_percent(value, digits) if metric.is_fraction else format_measurement(value, 'score')}"
        for metric, value in values
        if value is not None
    ]


def describe_run(run: Run) -> str:
    """Give a run's size and metrics in one line."""
    parts = [
        format_count(run.inputs, "input"),
        f"{format_count(run.neurons, 'neuron')} in {format_count(len(run.layers), 'layer')}",
    ]
    parts += describe_metrics(run)
    if run.origin.reference:
        parts.append(f"reference of {run.origin.reference['inputs']:,}")
    return ", ".join(parts)


def collect_notes(run: Run) -> list[str]:
    """Return the notes of a run and of its criteria. A note that several criteria share is given once."""
    labels_by_note: dict[str, list[str]] = {}
    for result in run.criteria:
        for note in result.notes:
            labels_by_note.setdefault(note, []).append(result.label)
    return [*run.notes, *(f"{', '.join(labels)}: {note}" for note, labels in labels_by_note.items())]


def describe_gate(gate: Gate) -> str:
    """Say how a gate's value compares with its limit."""
    if gate.rule == "fail-on":
        return _describe_finding_gate(gate)
    if gate.value is None:
        return f"{gate.name} is undefined, so it cannot meet its limit"
    scale = 100 if gate.kind == "share" else 1
    limit = f"{gate.limit * scale:.12g}"
    value = _format_unlike(abs(gate.value) * scale, limit)
    if gate.rule == "max-new-failures":
        return f"{format_count(int(gate.value), 'input')} newly failing, {limit} allowed"
    if gate.rule == "fail-under":
        unit = "%" if gate.kind == "share" else ""
        comparison = "at least" if gate.passed else "below"
        value = f"-{value}" if gate.value < 0 else value
        if not gate.higher_is_better:
            return f"{gate.name} is {value}{unit}, {'within' if gate.passed else 'above'} the allowed {limit}{unit}"
        return f"{gate.name} is {value}{unit}, {comparison} the required {limit}{unit}"
    if gate.is_relative:
        value += "% of its value"
        limit += "%"
    elif gate.kind == "share":
        value += " point" if value == "1" else " points"
        limit += " point" if limit == "1" else " points"
    allowance = f"it may {'fall' if gate.higher_is_better else 'rise'} by {limit}"
    if gate.value == 0:
        return f"{gate.name} did not change; {allowance}"
    direction = "fell" if (gate.value > 0) == gate.higher_is_better else "rose"
    return f"{gate.name} {direction} by {value}; {allowance}"


def _describe_finding_gate(gate: Gate) -> str:
    """Say whether `check` found the kind of problem that a gate of `fail_on` forbids."""
    if gate.value is None:
        return f"{gate.name} could not be looked for in this data, so the gate cannot pass"
    if gate.name == "shift":
        return "the new data differs from the test set (shift)" if gate.value else "no shift was found in the new data"
    singular, plural = _FINDING_NOUNS[gate.name]
    if not gate.value:
        return f"found no {plural} ({gate.name})"
    return f"found {format_count(int(gate.value), singular, plural)} ({gate.name})"


def _format_unlike(value: float, limit: str) -> str:
    """Write a value with as many digits as it takes not to look like the limit."""
    for digits in range(4, 13):
        text = f"{value:.{digits}g}"
        if text != limit and "e+" not in text:
            return text
    return limit


def find_region_result(run: Run) -> Result | None:
    """Return the result of region coverage, which holds the gaps, if it was measured and is defined."""
    return next((result for result in run.criteria if result.name == "region" and "gaps" in result.details), None)


def name_gap(run: Run, gap: Mapping[str, Any]) -> str:
    """Name a gap by the classes that make up most of it."""
    if not gap["classes"]:
        return "one group"
    uncovered = gap["anchors"] - gap["covered"]
    main_classes = [entry for entry in gap["classes"][:3] if entry["anchors"] >= uncovered / 10]
    if not main_classes:
        return "many classes"
    names = []
    for entry in main_classes:
        name = format_class(run, entry["class"])
        names.append(f"part of {name}" if entry["anchors"] < 0.7 * entry["of"] else name)
    if sum(entry["anchors"] for entry in main_classes) < 0.8 * uncovered:
        return f"{', '.join(names)} and others"
    return ", ".join(names)


def describe_gap(gap: Mapping[str, Any]) -> str:
    """Compare the coverage of a gap with what chance would give."""
    expected = f"{gap['expected']:,.0f}" if gap["expected"] >= 10 else f"{gap['expected']:.1f}"
    return f"{gap['covered']:,} of {gap['anchors']:,} training inputs have a test near them; {expected} would be usual"


def describe_gaps(region: Result) -> str:
    """Say how many gaps there are, or else how large a gap could have gone unnoticed."""
    count = region.details["gap_count"]
    if count:
        return f"{format_count(count, 'large gap')}: training data that the suite covers far less than chance explains."
    smallest = region.details["smallest_detectable"]
    if smallest:
        size = format_percent(smallest / (region.total or 1))
        return f"No large gaps. At this suite size, one under {size} of the training data would not show."
    return "The suite is too small to tell a gap from chance."
