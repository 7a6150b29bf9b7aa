"""Numbers and names as every report spells them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nncov.errors import counted
from nncov.results import Kind, Result
from nncov.runs.run import Run

# Control characters, text-direction overrides, and halves of characters from undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
RULING_FRACTION = 0.5


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def percent(share: float, digits: int = 1) -> str:
    """Never 0% or 100% unless it is exactly that."""
    step = 10.0**-digits
    if 0 < share < 1 and not step <= 100 * share <= 100 - step:
        return f"<{step:g}%" if share < 0.5 else f">{100 - step:g}%"
    return f"{100 * share:.{digits}f}%"


def amount(value: float | None, kind: Kind) -> str:
    if value is None:
        return "undefined"
    if kind == "share":
        return percent(value)
    return f"{value:,.0f}" if kind == "count" or abs(value) >= 1e5 else f"{value:.5g}"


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
        parts.append(f"{counted(outside, 'input')} out of bounds")
    if "increase" in details:
        parts.append(f"{details['increase']:+.5g} on the reference")
    for name, layer in result.layers.items():
        if (layer.fraction or 0) > RULING_FRACTION and len(result.layers) > 1:
            parts.append(f"{percent(layer.fraction or 0, 0)} of it from {name}")
    return "; ".join(parts)


def headline(run: Run) -> str:
    parts = [
        counted(run.inputs, "input"),
        f"{counted(run.neurons, 'neuron')} in {counted(len(run.layers), 'layer')}",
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
