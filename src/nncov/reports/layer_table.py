"""Builds the run report's table of layers against criteria, and the data on single neurons behind its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.criteria.result import Result, ValueKind
from nncov.reports.text import format_measurement
from nncov.runs.activity import LayerActivity
from nncov.runs.run import Run

# These keep a page small, whatever the model.
MAX_LAYERS = 1500
MAX_NEURON_MARKS = 1_000_000
MAX_NEURONS_PER_LAYER = 8192

# These criteria read the activation trace or several layers at once, so they get no column.
_WITHOUT_COLUMN = ("lsc", "dsc", "mdsc", "region", "lrc")


@dataclass(frozen=True)
class ShadedCell:
    """A table cell whose background is the stronger, the larger its value."""

    text: str
    value: float | None
    shade: float = 0.0
    """The strength of the background, from 0 to 1."""


def shade_cell(value: float | None, kind: ValueKind = "share", largest: float = 1.0) -> ShadedCell:
    """Make the cell for a value. `largest` is the value that gets the strongest background."""
    if value is None:
        return ShadedCell("", None)
    return ShadedCell(format_measurement(value, kind), value, round(value / (largest or 1), 3))


@dataclass(frozen=True)
class LayerTable:
    """A row for each layer, with a cell for each criterion."""

    columns: Sequence[Result]
    rows: Sequence[tuple[LayerActivity, Sequence[ShadedCell]]]
    neurons: dict[str, Any]
    """What page.js reads, as JSON, when a layer is opened."""
    layers_left_out: int


def build_layer_table(run: Run) -> LayerTable:
    """Tabulate the criteria that have a value for each layer."""
    layers = run.layers[:MAX_LAYERS]
    names = {layer.name for layer in run.layers}
    columns = [result for result in run.criteria if result.layers.keys() & names and result.name not in _WITHOUT_COLUMN]
    cells = [_build_column(result, layers) for result in columns]
    rows = [(layer, [column[row] for column in cells]) for row, layer in enumerate(layers)]
    neurons = _encode_neurons(layers, columns) | {"reference": run.origin.reference is not None}
    return LayerTable(columns, rows, neurons, len(run.layers) - len(layers))


def _build_column(result: Result, layers: Sequence[LayerActivity]) -> list[ShadedCell]:
    values = {name: layer.value for name, layer in result.layers.items()}
    largest = 1.0 if result.kind == "share" else max(value or 0 for value in values.values())
    return [shade_cell(values.get(layer.name), result.kind, largest) for layer in layers]


def _encode_neurons(layers: Sequence[LayerActivity], columns: Sequence[Result]) -> dict[str, Any]:
    """Encode each neuron's activity, and its coverage under each criterion that has any, as one letter each."""
    results = [result for result in columns if any(layer.neurons is not None for layer in result.layers.values())]
    marks_per_neuron = len(results) + 1
    limit = MAX_NEURONS_PER_LAYER
    if sum(layer.neurons for layer in layers) * marks_per_neuron > MAX_NEURON_MARKS:
        limit = min(limit, MAX_NEURON_MARKS // marks_per_neuron // len(layers))
    encoded_layers = [
        {
            "count": layer.neurons,
            "states": _encode_activity(layer)[:limit],
            "shares": [_encode_coverage(result, layer.name, limit) for result in results],
        }
        for layer in layers
    ]
    return {"criteria": [result.label for result in results], "layers": encoded_layers}


def _encode_activity(layer: LayerActivity) -> str:
    """Write a letter for each neuron: a for active, m for missed by the suite, and n for never active."""
    letters = np.full(layer.neurons, b"a")
    letters[layer.missed] = b"m"
    letters[layer.never_active] = b"n"
    return letters.tobytes().decode()


def _encode_coverage(result: Result, layer_name: str, limit: int) -> str:
    """Write a letter for each of the first neurons, from a (not covered) to u (fully covered) in steps of 5%."""
    shares = result.layers[layer_name].neurons if layer_name in result.layers else None
    if shares is None:
        return ""
    # Partial coverage never rounds to none or to all.
    steps = np.where((shares > 0) & (shares < 1), np.round(shares * 20).clip(1, 19), shares * 20)[:limit]
    return bytes(steps.astype(np.uint8) + ord("a")).decode()
