"""The layer-by-criterion table, and the neuron data behind its rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.criteria.result import ValueKind
from nncov.reports.text import amount
from nncov.runs.activity import LayerActivity
from nncov.runs.run import Run

# These keep a page small, whatever the model.
MAX_LAYERS = 1500
MAX_NEURON_MARKS = 1_000_000
MAX_NEURONS_PER_LAYER = 8192


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None
    heat: float = 0.0

    @classmethod
    def of(cls, value: float | None, kind: ValueKind, largest: float = 1.0) -> "Cell":
        return cls("", None) if value is None else cls(amount(value, kind), value, round(value / (largest or 1), 3))


def heat_map(run: Run) -> dict[str, Any]:
    """Surprise and region are of the trace alone, so they have no column."""
    layers, names = run.layers[:MAX_LAYERS], {layer.name for layer in run.layers}
    columns = [r for r in run.criteria if r.layers.keys() & names and r.name not in ("lsc", "dsc", "mdsc", "region")]
    largest = [1.0 if r.kind == "share" else max(layer.value or 0 for layer in r.layers.values()) for r in columns]
    rows = [
        {
            "layer": layer,
            "cells": [
                Cell.of(r.layers[layer.name].value if layer.name in r.layers else None, r.kind, most)
                for r, most in zip(columns, largest, strict=True)
            ],
        }
        for layer in layers
    ]
    detailed = [r for r in columns if any(layer.neurons is not None for layer in r.layers.values())]
    each = min(MAX_NEURONS_PER_LAYER, MAX_NEURON_MARKS // (len(detailed) + 1) // max(1, len(layers)))
    if sum(layer.neurons for layer in layers) * (len(detailed) + 1) <= MAX_NEURON_MARKS:
        each = MAX_NEURONS_PER_LAYER
    neurons = [
        {
            "count": layer.neurons,
            "states": _states(layer)[:each],
            "shares": [_marks(r.layers[layer.name].neurons, each) if layer.name in r.layers else "" for r in detailed],
        }
        for layer in layers
    ]
    data = {"criteria": [r.label for r in detailed], "layers": neurons, "reference": run.origin.reference is not None}
    return {"columns": columns, "rows": rows, "data": data, "left_out": len(run.layers) - len(layers)}


def _states(layer: LayerActivity) -> str:
    """A letter for each neuron: active, missed by the suite, or never active."""
    letters = np.full(layer.neurons, b"a")
    letters[layer.missed], letters[layer.never_active] = b"m", b"n"
    return letters.tobytes().decode()


def _marks(shares: np.ndarray | None, most: int) -> str:
    """A letter for each neuron, from a (nothing covered) to u (all of it) in steps of 5%."""
    if shares is None:
        return ""
    steps = np.where((shares > 0) & (shares < 1), np.round(shares * 20).clip(1, 19), shares * 20)[:most]
    return bytes(steps.astype(np.uint8) + ord("a")).decode()
