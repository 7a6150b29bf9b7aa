"""Holds the thumbnails of the inputs that are, so far, worth keeping."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nncov.capture.blocks import ActivationBlock
from nncov.data.thumbnails import jpegs
from nncov.runs.samples import Sample, Samples


class ThumbnailStore:
    def __init__(self) -> None:
        self._kept: dict[int, tuple[int, str | None, np.ndarray | None]] = {}

    def keep(self, indices: Iterable[int], block: ActivationBlock) -> None:
        """From now on, only the inputs at `indices`: those held already, and those in `block`."""
        rows = {index: row for row, index in enumerate(block.indices.tolist())}
        labels, kept = block.labels.tolist(), {}
        for index in indices:
            if index in self._kept:
                kept[index] = self._kept[index]
            elif (row := rows.get(index)) is not None:
                picture = block.thumbnails[row]
                if picture is not None or block.names[row]:
                    # A copy, or one thumbnail would hold on to its whole batch.
                    kept[index] = labels[row], block.names[row], None if picture is None else picture.copy()
        self._kept = kept

    def state(self) -> list[list[Any]]:
        return [[index, *kept] for index, kept in self._kept.items()]

    def load_state(self, state: Iterable[list[Any]]) -> None:
        self._kept = {index: (label, name, picture) for index, label, name, picture in state}

    def samples(self) -> Samples:
        kept = sorted(self._kept.items())
        files = jpegs([picture for _, (_, _, picture) in kept])
        return {index: Sample(label, name, file) for (index, (label, name, _)), file in zip(kept, files, strict=True)}
