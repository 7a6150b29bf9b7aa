"""Numbers and names as every report spells them."""

import json
from collections.abc import Mapping
from typing import Any

from nncov.config.specs import format_value
from nncov.criteria.defaults import BY_EVIDENCE, DEFAULTS, DEFAULTS_WITHOUT_REFERENCE
from nncov.criteria.result import Result, ValueKind
from nncov.errors import format_count
from nncov.runs.gates import Gate
from nncov.runs.origin import format_setting
from nncov.runs.run import Run

RULING_FRACTION = 0.5
NORM_NAMES = {"1": "L1", "2": "L2", "inf": "L∞"}


def percent(share: float, digits: int = 1) -> str:
    """Never 0% or 100% unless it is exactly that."""
    step = 10.0**-digits
    if 0 < share < 1 and not step <= 100 * share <= 100 - step:
        return f"<{step:g}%" if share < 0.5 else f">{100 - step:g}%"
    return f"{100 * share:.{digits}f}%"


def share_text(share: float | None) -> str:
    return amount(share, "share")


def number(value: float | None, undefined: str = "undefined") -> str:
    return undefined if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def amount(value: float | None, kind: ValueKind) -> str:
    if value is None:
        return "undefined"
    if kind == "share":
        return percent(value)
    return f"{value:,.0f}" if kind == "count" or abs(value) >= 1e5 else f"{value:.5g}"


def in_order(run: Run) -> list[Result]:
    """Criteria in the order asked for, or else the most trustworthy first."""
    if tuple(result.label for result in run.criteria) not in (DEFAULTS, DEFAULTS_WITHOUT_REFERENCE):
        return list(run.criteria)
    return sorted(run.criteria, key=lambda result: BY_EVIDENCE.index(result.name))


def remark(result: Result) -> str:
    """What to know when reading the value, in a few words."""
    if result.value is None:
        return result.reason or ""
    details, parts = result.details, []
    if result.total is not None:
        parts.append(f"{result.covered:,} of {result.total:,}")
    if "expected" in details:
        parts.append(f"as many training inputs would reach {percent(details['expected'])}")
    if outside := details.get("below", 0) + details.get("above", 0):
        parts.append(f"{format_count(outside, 'input')} out of bounds")
    if "increase" in details:
        parts.append(f"{details['increase']:+.5g} on the reference")
    for name, layer in result.layers.items():
        if (layer.fraction or 0) > RULING_FRACTION and len(result.layers) > 1:
            parts.append(f"{percent(layer.fraction or 0, 0)} of it from {name}")
    return "; ".join(parts)


def parameters(result: Result) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in result.params.items())


def setting_text(value: Any) -> str:
    if isinstance(value, Mapping):
        inner = (
            f"{k} ({setting_text(v)})" if isinstance(v, Mapping) else f"{k}={format_value(v)}" for k, v in value.items()
        )
        return ", ".join(inner).replace(" ()", "")
    return format_setting(value)


def headline(run: Run) -> str:
    parts = [
        format_count(run.inputs, "input"),
        f"{format_count(run.neurons, 'neuron')} in {format_count(len(run.layers), 'layer')}",
    ]
    if run.accuracy is not None:
        parts.append(f"accuracy {percent(run.accuracy, 2)}")
    if run.origin.reference:
        parts.append(f"reference of {run.origin.reference['inputs']:,}")
    return ", ".join(parts)


def notes(run: Run) -> list[str]:
    """The run's notes and those of its criteria, each said once."""
    shared: dict[str, list[str]] = {}
    for result in run.criteria:
        for note in result.notes:
            shared.setdefault(note, []).append(result.label)
    return [*run.notes, *(f"{', '.join(labels)}: {note}" for note, labels in shared.items())]


def json_text(values: Mapping[str, Any]) -> str:
    return json.dumps(values, indent=2, allow_nan=False) + "\n"


def difference(change: float | None, kind: ValueKind) -> str:
    if change is None:
        return "undefined"
    if change == 0:
        return "0"
    if kind == "share":
        points = 100 * change
        return f"{points:+.1f} points" if abs(points) >= 0.1 else f"{points:+.1g} points"
    return f"{change:+,.0f}" if kind == "count" else f"{change:+.4g}"


def gate_text(gate: Gate) -> str:
    if gate.value is None:
        return f"{gate.name} is undefined, so it cannot meet its limit"
    scale, unit = (100, "%" if gate.rule == "fail-under" else " points") if gate.kind == "share" else (1, "")
    limit = f"{gate.limit * scale:.12g}"
    # As many digits as it takes for the value not to look like the limit.
    spellings = (f"{abs(gate.value) * scale:.{digits}g}" for digits in range(4, 13))
    value = next((text for text in spellings if text != limit and "e+" not in text), limit)
    if gate.rule == "fail-under":
        return f"{gate.name} is {value}{unit}, {'at least' if gate.passed else 'below'} the required {limit}{unit}"
    if gate.rule == "max-new-failures":
        return f"{format_count(int(gate.value), 'input')} newly failing, {limit} allowed"
    moved = "did not change" if gate.value == 0 else f"{'fell' if gate.value > 0 else 'rose'} by {value}{unit}"
    return f"{gate.name} {moved}; it may fall by {limit}{unit}".replace(" 1 points", " 1 point")


def class_label(run: Run, index: int) -> str:
    return f"{run.class_names[index]} ({index})" if index in run.class_names else f"class {index}"


def gap_title(run: Run, gap: Mapping[str, Any]) -> str:
    """The classes that make up most of a gap."""
    empty = gap["anchors"] - gap["covered"]
    main = [entry for entry in gap["classes"][:3] if entry["anchors"] >= empty / 10]
    mixed = sum(entry["anchors"] for entry in main) < 0.8 * empty
    names = ", ".join(
        "part of " * (entry["anchors"] < 0.7 * entry["of"]) + class_label(run, entry["class"]) for entry in main
    )
    return (f"{names} and others" if mixed else names) if names else "many classes" if gap["classes"] else "one group"


def gap_text(gap: Mapping[str, Any]) -> str:
    expected = f"{gap['expected']:,.0f}" if gap["expected"] >= 10 else f"{gap['expected']:.1f}"
    return f"{gap['covered']:,} of {gap['anchors']:,} training inputs have a test near them; {expected} would be usual"


def gaps_verdict(region: Result) -> str:
    count = region.details["gap_count"]
    if count:
        return f"{format_count(count, 'large gap')}: training data that the suite covers far less than chance explains."
    if smallest := region.details["smallest_detectable"]:
        size = percent(smallest / (region.total or 1))
        return f"No large gaps. At this suite size, one under {size} of the training data would not show."
    return "The suite is too small to tell a gap from chance."


def region_of(run: Run) -> Result | None:
    return next((result for result in run.criteria if result.name == "region" and "gaps" in result.details), None)
