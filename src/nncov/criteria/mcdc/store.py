"""The neuron values that MC/DC has to keep."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nncov.capture.activations import Activations

LayerPair = tuple[str, str]
"""A condition layer, and the decision layer that ran next."""
Chunk = dict[str, Any]
"""`indices`, and the values of the `layers`, as tensors on the CPU that nobody changes. Criteria share them."""


def chunk_of(batch: Activations, first_index: int) -> Chunk:
    layers = batch.memo("on the cpu", lambda: {name: values.cpu() for name, values in batch.layers.items()})
    numbered = torch.arange(first_index, first_index + len(batch), device="cpu")
    return {"indices": numbered if batch.indices is None else batch.indices.cpu(), "layers": layers}


@dataclass
class Store:
    chunks: list[Chunk] = field(default_factory=list)
    inputs: int = 0
    values: int = 0
    shapes: dict[LayerPair, tuple[int, int]] = field(default_factory=dict)

    def extend(self, chunks: Iterable[Chunk]) -> "Store":
        for chunk in chunks:
            layers = chunk["layers"]
            self.chunks.append(chunk)
            self.inputs += len(chunk["indices"])
            self.values += sum(values.numel() for values in layers.values())
            self.shapes |= {(a, b): (layers[a].shape[1], layers[b].shape[1]) for a, b in itertools.pairwise(layers)}
        return self

    def arrays(self, pair: LayerPair) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The indices, conditions and decisions of the inputs for which the two layers ran in turn."""
        chunks = [chunk for chunk in self.chunks if pair in itertools.pairwise(chunk["layers"])]
        indices = np.concatenate([np.zeros(0, np.int64), *(chunk["indices"].numpy() for chunk in chunks)])
        conditions, decisions = (
            np.concatenate([chunk["layers"][name].numpy() for chunk in chunks] or [np.zeros((0, 1), np.float32)])
            for name in pair
        )
        return indices, conditions, decisions
