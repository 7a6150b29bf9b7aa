"""Keeps the neuron values of every input, because MC/DC pairs each new input with all earlier ones."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from nncov.capture.activations import Activations

LayerPair = tuple[str, str]
"""The names of a condition layer, and of the decision layer that ran next."""

Chunk = dict[str, Any]
"""One batch's `indices` and the values of its `layers`, as CPU tensors that criteria share and never change."""


def make_chunk(batch: Activations, first_index: int) -> Chunk:
    """Copy a batch to the CPU. If its inputs have no indices, they are numbered from `first_index`."""
    layers = batch.memo("layers on the cpu", lambda: {name: values.cpu() for name, values in batch.layers.items()})
    if batch.indices is None:
        indices = torch.arange(first_index, first_index + len(batch), device="cpu")
    else:
        indices = batch.indices.cpu()
    return {"indices": indices, "layers": layers}


class NeuronValueStore:
    """A list of chunks, with running totals.

    Attributes:
        chunks: The chunks, in the order in which they were added.
        num_inputs: The number of inputs in all chunks.
        num_values: The number of neuron values in all chunks.
        shapes: The widths of each pair of layers that ran in turn.
    """

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self.chunks: list[Chunk] = []
        self.num_inputs = 0
        self.num_values = 0
        self.shapes: dict[LayerPair, tuple[int, int]] = {}
        self.extend(chunks)

    def extend(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            layers = chunk["layers"]
            self.chunks.append(chunk)
            self.num_inputs += len(chunk["indices"])
            self.num_values += sum(values.numel() for values in layers.values())
            for condition, decision in itertools.pairwise(layers):
                self.shapes[condition, decision] = (layers[condition].shape[1], layers[decision].shape[1])

    def arrays(self, pair: LayerPair) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices, conditions and decisions of the inputs for which the two layers ran in turn."""
        return join_chunks(self.chunks, pair)


def select_chunks(chunks: Iterable[Chunk], pair: LayerPair) -> list[Chunk]:
    """Return the chunks in which the two layers ran in turn. Where a model branches, that is not all of them."""
    return [chunk for chunk in chunks if pair in itertools.pairwise(chunk["layers"])]


def join_chunks(chunks: Iterable[Chunk], pair: LayerPair) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Concatenate the indices, conditions and decisions of the chunks in which the two layers ran in turn."""
    chunks = select_chunks(chunks, pair)
    if not chunks:
        return np.zeros(0, np.int64), np.zeros((0, 1), np.float32), np.zeros((0, 1), np.float32)
    condition, decision = pair
    return (
        np.concatenate([chunk["indices"].numpy() for chunk in chunks]),
        np.concatenate([chunk["layers"][condition].numpy() for chunk in chunks]),
        np.concatenate([chunk["layers"][decision].numpy() for chunk in chunks]),
    )
