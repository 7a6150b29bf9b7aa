"""Small batches suit the model and large ones suit the criteria, so batches are gathered into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nncov.capture.activations import Activations
from nncov.data.batch import Batch, content_hashes

BLOCK_INPUTS = 1024
BLOCK_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class ActivationBlock:
    activations: Activations
    indices: Tensor
    labels: Tensor
    hashes: np.ndarray
    names: list[str | None]
    thumbnails: list[np.ndarray | None]

    def __len__(self) -> int:
        return len(self.indices)

    @classmethod
    def of(cls, batch: Batch, activations: Activations, thumbnails: Tensor | None, named: bool) -> "ActivationBlock":
        nothing = [None] * len(batch)
        labels = torch.full_like(batch.indices, -1) if activations.labels is None else activations.labels.cpu()
        names = batch.names if named and batch.names else nothing
        small = nothing if thumbnails is None else thumbnails.numpy()
        numbered = replace(activations, indices=batch.indices.to(activations.device))
        return cls(numbered, batch.indices, labels, content_hashes(batch), [*names], [*small])


class BlockBuffer:
    def __init__(self) -> None:
        self._parts: list[ActivationBlock] = []
        self._inputs = 0

    def add(self, part: ActivationBlock) -> Iterator[ActivationBlock]:
        """The blocks that are complete now."""
        if self._parts and not self._parts[0].activations.fits(part.activations):
            yield from self.flush()
        self._parts.append(part)
        self._inputs += len(part)
        if self._inputs >= BLOCK_INPUTS or self._inputs * sum(part.activations.widths.values()) >= BLOCK_VALUES:
            yield from self.flush()

    def flush(self) -> Iterator[ActivationBlock]:
        parts, self._parts, self._inputs = self._parts, [], 0
        if parts:
            yield ActivationBlock(
                Activations.join([part.activations for part in parts]),
                torch.cat([part.indices for part in parts]),
                torch.cat([part.labels for part in parts]),
                np.concatenate([part.hashes for part in parts]),
                [name for part in parts for name in part.names],
                [picture for part in parts for picture in part.thumbnails],
            )
