"""The few inputs that a run or a profile keeps a picture of."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncov.runs.table import InputTable

REFERENCE_SAMPLES = 2000
FAILURES = 1000
PER_SCORE = 32
_NOT_SURPRISE = ("confidence", "margin", "entropy")


@dataclass(frozen=True)
class Sample:
    label: int
    name: str | None
    picture: bytes | None
    """A JPEG of at most 64 pixels a side."""


Samples = Mapping[int, Sample]
"""By input index."""


def worth_keeping(table: InputTable) -> np.ndarray:
    """Rows: the most confident failures, the highest of each score, and some that were not finite."""
    failures = np.flatnonzero(table.failed)
    if "confidence" in table.scores:
        failures = failures[top_indices(table.scores["confidence"][failures], FAILURES)]
    surprising = [top_indices(values, PER_SCORE) for key, values in table.scores.items() if key not in _NOT_SURPRISE]
    return np.unique(np.concatenate([failures[:FAILURES], np.flatnonzero(~table.finite)[:PER_SCORE], *surprising]))


def top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Positions, highest value first. Ties go to the earlier, and NaN is left out."""
    order = np.argsort(-values, kind="stable")[:count]
    return np.asarray(order[~np.isnan(values[order])])


def samples_to_tree(samples: Samples) -> dict[str, Any]:
    pictures = [sample.picture or b"" for sample in samples.values()]
    return {
        "indices": list(samples),
        "labels": [sample.label for sample in samples.values()],
        "names": [sample.name for sample in samples.values()],
        "sizes": [len(picture) for picture in pictures],
        "pictures": np.frombuffer(b"".join(pictures), np.uint8),
    }


def samples_from_tree(tree: Mapping[str, Any]) -> Samples:
    pictures = io.BytesIO(tree["pictures"].tobytes())
    rows = zip(tree["indices"], tree["labels"], tree["names"], tree["sizes"], strict=True)
    return {index: Sample(label, name, pictures.read(size) or None) for index, label, name, size in rows}
