"""Chooses and holds the few inputs of which a run or a profile keeps a thumbnail and a name."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nncov.io.formats import Tree
from nncov.io.schemas import StoredSamples
from nncov.runs.table import InputTable

if TYPE_CHECKING:
    from nncov.capture.blocks import ActivationBlock

REFERENCE_SAMPLES = 2000
FAILURE_SAMPLES = 1000
SAMPLES_PER_SCORE = 32
# The highest values of these scores are ordinary inputs, or much the same inputs as those of gini.
_SCORES_WITHOUT_SAMPLES = ("confidence", "margin", "entropy")


@dataclass(frozen=True)
class Sample:
    """This is what a report can show of one input."""

    label: int
    name: str | None
    thumbnail: bytes | None
    """A JPEG file of at most 64 pixels a side, or an MP3 file of the start of a clip."""


Samples = Mapping[int, Sample]
"""Samples are looked up by the index of their input."""


def choose_sample_rows(table: InputTable) -> np.ndarray:
    """Return the rows of the most confident failures, the highest of each score, and some that were not finite."""
    failures = np.flatnonzero(table.failed)
    if "confidence" in table.scores:
        failures = failures[top_indices(table.scores["confidence"][failures], FAILURE_SAMPLES)]
    rows = [failures[:FAILURE_SAMPLES], np.flatnonzero(~table.finite)[:SAMPLES_PER_SCORE]]
    for name, scores in table.scores.items():
        if name not in _SCORES_WITHOUT_SAMPLES:
            rows.append(top_indices(scores, SAMPLES_PER_SCORE))
    return np.unique(np.concatenate(rows))


def top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` highest values, highest first. Ties keep their order; NaN is left out."""
    order = np.argsort(-values, kind="stable")[:count]
    return np.asarray(order[~np.isnan(values[order])])


def samples_to_tree(samples: Samples) -> Tree:
    """Return the values of a `StoredSamples`."""
    files = [sample.thumbnail or b"" for sample in samples.values()]
    return {
        "indices": list(samples),
        "labels": [sample.label for sample in samples.values()],
        "names": [sample.name for sample in samples.values()],
        "sizes": [len(file) for file in files],
        "thumbnails": np.frombuffer(b"".join(files), np.uint8),
    }


def samples_from_stored(stored: StoredSamples) -> Samples:
    """Rebuild samples from a file."""
    files = io.BytesIO(stored.thumbnails.tobytes())
    rows = zip(stored.indices, stored.labels, stored.names, stored.sizes, strict=True)
    return {index: Sample(label, name, files.read(size) or None) for index, label, name, size in rows}


class _PendingSample(NamedTuple):
    label: int
    name: str | None
    pixels: np.ndarray | None


class ThumbnailStore:
    """Holds the candidates for samples while data is measured. Only those that remain at the end are compressed."""

    def __init__(self) -> None:
        self._candidates: dict[int, _PendingSample] = {}

    def keep(self, indices: Iterable[int], block: "ActivationBlock") -> None:
        """Keep the thumbnails of `indices` and drop the rest. Those that are not held yet are taken from `block`."""
        rows = {index: row for row, index in enumerate(block.indices.tolist())}
        labels = block.labels.tolist()
        kept = {}
        for index in indices:
            if index in self._candidates:
                kept[index] = self._candidates[index]
            elif index in rows:
                row = rows[index]
                pixels = block.thumbnails[row]
                if pixels is not None:
                    # Without a copy, one thumbnail would keep its whole batch in memory.
                    kept[index] = _PendingSample(labels[row], block.names[row], pixels.copy())
                elif block.names[row]:
                    kept[index] = _PendingSample(labels[row], block.names[row], None)
        self._candidates = kept

    def samples(self) -> Samples:
        """Return the inputs that are held, with their thumbnails as JPEG files."""
        from nncov.data.image_ops import encode_thumbnails  # It imports torch, which reading a stored run must not.

        candidates = sorted(self._candidates.items())
        files = encode_thumbnails([candidate.pixels for _, candidate in candidates])
        return {
            index: Sample(candidate.label, candidate.name, file)
            for (index, candidate), file in zip(candidates, files, strict=True)
        }

    def state(self) -> list[list[Any]]:
        """Return what is held, for a checkpoint."""
        return [[index, label, name, pixels] for index, (label, name, pixels) in self._candidates.items()]

    def load_state(self, state: Iterable[list[Any]]) -> None:
        """Restore what `state` returned."""
        self._candidates = {index: _PendingSample(label, name, pixels) for index, label, name, pixels in state}
