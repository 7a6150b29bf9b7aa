"""Whether the parts of a stored run agree. A checksum shows only that a file is as it was written.

Each check raises TypeError, KeyError or ValueError.
"""

import json
from typing import TYPE_CHECKING

from nncov.io.schema import check_fields
from nncov.runs.origin import Origin
from nncov.runs.table import COLUMNS, InputTable

if TYPE_CHECKING:
    from nncov.runs.run import Run

# Reports have a row for each class and a mark for each neuron, so these numbers are demands for memory.
MAX_CLASSES, MAX_UNREACHED_NEURONS = 2**22, 2**24


def check_run(run: "Run") -> None:
    check_fields(run)
    check_origin(run.origin)
    _check_table(run.table)
    if run.classes is not None:
        expect(type(run.classes) is int and 0 < run.classes <= MAX_CLASSES, f"classes, up to {MAX_CLASSES:,},")
        expect(run.table.predicted.max(initial=0) < run.classes, "predictions")
    unreached = 0
    for layer in run.layers:
        ranges = [values for values in (layer.range, layer.reference_range) if values is not None]
        expect(type(layer.neurons) is int and layer.neurons >= 0, "layers")
        expect(all(values.shape == (2, layer.neurons) for values in ranges), "layers")
        unreached += 0 if ranges else layer.neurons
    expect(unreached <= MAX_UNREACHED_NEURONS, f"unreached neurons, up to {MAX_UNREACHED_NEURONS:,},")
    expect(all(type(index) is type(count) is int and 0 <= index < count for index, count in run.shards), "shards")
    expect(len(run._states) == len(run.criteria), "criteria")
    expect(all(type(s["params"]) is type(s["state"]) is dict for s in run._states if s is not None), "criteria")


def check_origin(origin: Origin) -> None:
    json.dumps([origin.settings, origin.reference])
    if (reference := origin.reference) is not None:
        kinds = {"fingerprint": str, "inputs": int, "sources": list}
        expect(all(type(reference[key]) is kind for key, kind in kinds.items()), "reference data")


def expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} cannot be as it states")


def _check_table(table: InputTable) -> None:
    shape = (table.index.size,)
    expect(all(getattr(table, k).shape == shape and getattr(table, k).dtype == t for k, t in COLUMNS.items()), "inputs")
    expect(all(values.shape == shape and values.dtype.kind == "f" for values in table.scores.values()), "scores")
    expect(not table.names or len(table.names) == len(table), "file names")
    expect(table.index.min(initial=0) >= 0 and (table.index[1:] >= table.index[:-1]).all(), "indices")
