"""Small batches suit the model and large ones suit the criteria, so batches are gathered into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nncov.activations import Activations
from nncov.data.batch import Batch, content_hashes

BLOCK_INPUTS = 1024
BLOCK_VALUES = 2**22
THUMBNAIL_SIDE = 64


@dataclass(frozen=True, eq=False)
class Block:
    activations: Activations
    indices: Tensor
    labels: Tensor
    hashes: np.ndarray
    names: list[str | None]
    thumbnails: list[np.ndarray | None]

    def __len__(self) -> int:
        return len(self.indices)

    @classmethod
    def of(cls, batch: Batch, activations: Activations, thumbnails: Tensor | None, named: bool) -> "Block":
        nothing = [None] * len(batch)
        labels = torch.full_like(batch.indices, -1) if activations.labels is None else activations.labels.cpu()
        names = batch.names if named and batch.names else nothing
        small = nothing if thumbnails is None else thumbnails.numpy()
        numbered = replace(activations, indices=batch.indices.to(activations.device))
        return cls(numbered, batch.indices, labels, content_hashes(batch), [*names], [*small])


class Gatherer:
    def __init__(self) -> None:
        self._parts: list[Block] = []
        self._inputs = 0

    def add(self, part: Block) -> Iterator[Block]:
        """The blocks that are complete now."""
        if self._parts and not self._parts[0].activations.fits(part.activations):
            yield from self.flush()
        self._parts.append(part)
        self._inputs += len(part)
        if self._inputs >= BLOCK_INPUTS or self._inputs * sum(part.activations.widths.values()) >= BLOCK_VALUES:
            yield from self.flush()

    def flush(self) -> Iterator[Block]:
        parts, self._parts, self._inputs = self._parts, [], 0
        if parts:
            yield Block(
                Activations.join([part.activations for part in parts]),
                torch.cat([part.indices for part in parts]),
                torch.cat([part.labels for part in parts]),
                np.concatenate([part.hashes for part in parts]),
                [name for part in parts for name in part.names],
                [picture for part in parts for picture in part.thumbnails],
            )


def thumbnails_of(pictures: Tensor, bounds: tuple[float, float] | None) -> Tensor:
    """8-bit (inputs, height, width, colours), at most 64 pixels a side."""
    shrink = THUMBNAIL_SIDE / max(pictures.shape[2:])
    pixels = pictures.dtype == torch.uint8
    small = pictures.detach().cpu() if pixels else pictures.detach().float().cpu().nan_to_num(0, 0, 0)
    if shrink < 1:
        size = [max(1, round(side * shrink)) for side in pictures.shape[2:]]
        small = F.interpolate(small, size, mode="bilinear", antialias=True)
    if not pixels:
        # A picture outside the declared range was normalised, and is stretched back to be seen at all.
        low, high = bounds or (0.0, 1.0)
        least = small.amin((1, 2, 3), keepdim=True).clamp(max=low)
        most = small.amax((1, 2, 3), keepdim=True).clamp(min=high)
        small = ((small - least) * (255 / (most - least))).round().to(torch.uint8)
    return small.movedim(1, -1).clone(memory_format=torch.contiguous_format)
